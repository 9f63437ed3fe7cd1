"""Calls, branches and loops within each other, far deeper than Python's usual stack allows."""

import subprocess
import sys

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.text import limits

_STEPS = {
    "call": "ROOT r = s32[] call(y), to_apply=level{inner}",
    "conditional": """p = pred[] compare(y, one), direction=GE
      ROOT r = s32[] conditional(p, y, y), true_computation=level{inner}, false_computation=level0""",
    "while": "ROOT r = s32[] while(y), condition=unfinished, body=level{inner}",
}


def nested_hlo(kind, depth):
    """Each level adds one and enters the next. Loops run until the value passes the depth."""
    lines = [
        f"unfinished {{ x = s32[] parameter(0)  n = s32[] constant({depth})  p = pred[] compare(x, n), direction=LT }}",
        "level0 { ROOT x = s32[] parameter(0) }",
    ]
    for level in range(1, depth + 1):
        head = "x = s32[] parameter(0)  one = s32[] constant(1)  y = s32[] add(x, one)"
        lines.append(f"level{level} {{ {head}\n {_STEPS[kind].format(inner=level - 1)} }}")
    return "\n".join(lines)


def nested_regions(depth):
    scalar = "tensor<i32>"
    lines = [f"func.func @main(%x0: {scalar}) -> {scalar} {{", f"%one = stablehlo.constant dense<1> : {scalar}"]
    for level in range(1, depth + 1):
        lines.append(f"%x{level} = stablehlo.add %x{level - 1}, %one : {scalar}")
        lines.append(f"%p{level} = stablehlo.compare GE, %x{level}, %one : ({scalar}, {scalar}) -> tensor<i1>")
        lines.append(f'%r{level} = "stablehlo.if"(%p{level}) ({{')
    returned = f"%x{depth}"
    for level in range(depth, 0, -1):
        lines.append(f"stablehlo.return {returned} : {scalar} }}, {{ stablehlo.return %x{level} : {scalar} }})")
        lines.append(f": (tensor<i1>) -> {scalar}")
        returned = f"%r{level}"
    return "\n".join([*lines, f"return {returned} : {scalar} }}"])


def nested_pairs(depth):
    """Conditionals with two results, both of which come from the next level."""
    pair = "(s32[], s32[100])"
    lines = [f"level0 {{ ROOT t = {pair} parameter(0) }}"]
    for level in range(1, depth + 1):
        lines.append(f"""level{level} {{ t = {pair} parameter(0)  one = s32[] constant(1)  y = add(t#0, one)
          next = tuple(y, negate(t#1))  p = compare(y, one), direction=GE
          ROOT r = conditional(p, next, next), true_computation=level{level - 1}, false_computation=level0 }}""")
    lines.append(f"""ENTRY e {{ x = s32[] parameter(0)  v = s32[100] broadcast(x)
      r = {pair} call(tuple(x, v)), to_apply=level{depth}
      first = slice(r#1), slice={{[0:1]}}
      ROOT sum = add(r#0, s32[] reshape(first)) }}""")
    return "\n".join(lines)


def program(kind, depth):
    return (
        nested_hlo(kind, depth) if kind in _STEPS else {"regions": nested_regions, "pairs": nested_pairs}[kind](depth)
    )


@pytest.fixture(autouse=True)
def usual_stack():
    """So that no test lives on the room that an earlier one made."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "cuda-sim"])
@pytest.mark.parametrize("kind", [*_STEPS, "regions", "pairs"])
def test_a_deep_program_runs(kind, backend):
    executable = tw.compile(program(kind, 150), backend)
    assert executable(np.int32(0)) == 150
    if kind != "while":  # whose innermost loop ends only if the start is 0 or more
        assert executable(np.int32(-5)) == {"call": 145, "pairs": 1}.get(kind, -4)
    assert tw.parse(str(executable.module)).entry.root.shape == executable.module.entry.root.shape


@pytest.mark.parametrize("kind", ["call", "regions"])
def test_the_deepest_program_runs_from_the_command_line(kind, tmp_path):
    depth = limits.CALL_DEPTH - 1
    np.save(tmp_path / "x.npy", np.int32(0))
    command = [sys.executable, "-m", "thunkwright", "run", "-", "--check", "--input", tmp_path / "x.npy"]
    done = subprocess.run(command, input=program(kind, depth), capture_output=True, text=True, check=True)
    assert f"s32[]\n{depth}\n" in done.stdout


@pytest.mark.parametrize("kind", ["call", "regions"])
def test_one_level_more_is_over_the_limit(kind):
    with pytest.raises(tw.Error, match=r"error\[limit\]"):
        tw.parse(program(kind, limits.CALL_DEPTH))


def test_a_shallow_program_leaves_the_recursion_limit_alone():
    assert tw.compile(program("conditional", 10))(np.int32(0)) == 10
    assert sys.getrecursionlimit() == 1000
