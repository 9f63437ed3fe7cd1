"""Programs for the tests of the profiler and the debugging passes."""

import numpy as np

LEVELS = np.float32([50, 37.5, 60])  # the second goes below zero in turn 37


def entry(*lines, before=""):
    return before + "ENTRY main {\n" + "\n".join(lines) + "\n}\n"


def at(line):
    return f'metadata={{source_file="model.py" source_line={line}}}'


def loop(name, state, turns, *body):
    """Computations for a `while` over (s32[], *state). The body has `i` and `x0`, `x1`..., and makes `y0`, `y1`..."""
    shape = f"(s32[], {', '.join(state)})"
    start = f"s = {shape} parameter(0)\ni = s32[] get-tuple-element(s), index=0\n"
    reads = [f"x{n} = {leaf} get-tuple-element(s), index={n + 1}" for n, leaf in enumerate(state)]
    root = f"ROOT t = {shape} tuple(next, {', '.join(f'y{n}' for n in range(len(state)))})"
    step = "\n".join([*reads, *body, "one = s32[] constant(1)", "next = s32[] add(i, one)", root])
    test = f"n = s32[] constant({turns})\nROOT more = pred[] compare(i, n), direction=LT"
    return f"{name}_body {{\n{start}{step}\n}}\n{name}_test {{\n{start}{test}\n}}\n"


def looping(name, state, *initial, line=0):
    """The lines that run a `loop` as `name`."""
    shape = f"(s32[], {', '.join(state)})"
    return (
        f"{name}_zero = s32[] constant(0)\n{name}_start = {shape} tuple({name}_zero, {', '.join(initial)})\n"
        f"{name} = {shape} while({name}_start), condition={name}_test, body={name}_body, {at(line)}"
    )


def draining(width=3, turns=100):
    """A scan that takes 1 from each level in each turn, and stacks the square roots."""
    row, stack = f"f32[{width}]", f"f32[{turns},{width}]"
    body = loop(
        "scan",
        [row, stack],
        turns,
        f"c = f32[] constant(1)\nones = {row} broadcast(c), dimensions={{}}",
        f"y0 = {row} subtract(x0, ones), {at(2)}",
        f"root = {row} sqrt(y0), {at(3)}",
        f"flat = f32[1,{width}] reshape(root)\nfirst = s32[] constant(0)",
        f"y1 = {stack} dynamic-update-slice(x1, flat, i, first)",
    )
    return entry(
        f"x = {row} parameter(0)\nz = f32[] constant(0)\nzeros = {stack} broadcast(z), dimensions={{}}",
        looping("scan", [row, stack], "x", "zeros", line=7),
        f"ROOT roots = {stack} get-tuple-element(scan), index=2",
        before=body,
    )


def halving():
    """A loop that halves 8 numbers until the first is tiny, so that only the data says how many turns it takes."""
    computations = f"""body {{
      v = f32[8] parameter(0)  half = f32[] constant(0.5)  halves = f32[8] broadcast(half), dimensions={{}}
      ROOT less = f32[8] multiply(v, halves), {at(2)}
    }}
    test {{
      u = f32[8] parameter(0)  first = f32[1] slice(u), slice={{[0:1]}}  lead = f32[] reshape(first)
      tiny = f32[] constant(1e-30)  ROOT more = pred[] compare(lead, tiny), direction=GT
    }}
    """
    lines = "x = f32[8] parameter(0)", f"ROOT w = f32[8] while(x), condition=test, body=body, {at(1)}"
    return entry(*lines, before=computations)


def tall_product():
    """The sum of a product, which on two threads takes one kernel for the parts and one to join them."""
    return entry(
        "x = f32[4096,64] parameter(0)\nw = f32[64,64] parameter(1)\nzero = f32[] constant(0)",
        "d = f32[4096,64] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}\nt = f32[4096,64] tanh(d)",
        "ROOT y = f32[] reduce(t, zero), dimensions={0,1}, to_apply=add",
        before="add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }\n",
    )


def dense(rows=64, depth=48, columns=70, dtype="f32"):
    """A product, with a packed operand whose last panel is padded, and a logarithm."""
    return entry(
        f"x = {dtype}[{rows},{depth}] parameter(0)\nw = {dtype}[{depth},{columns}] parameter(1)",
        f"d = {dtype}[{rows},{columns}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, {at(1)}",
        f"ROOT y = {dtype}[{rows},{columns}] log(d), {at(2)}",
    )
