"""Small programs for the tests of the GPU's host side."""


def entry(*lines, before=""):
    return f"HloModule m\n{before}\nENTRY main {{\n" + "\n".join(lines) + "\n}\n"


def computation(name, *lines):
    return f"{name} {{\n" + "\n".join(lines) + "\n}\n"


def loop(name, *body, limit="constant(20)", state="f32[8]"):
    """The computations of a loop over (turn, count, value). `body` makes `next`, and `limit` may read `s`."""
    whole = f"(s32[], s32[], {state})"
    start = f"s = {whole} parameter(0)", "i = s32[] get-tuple-element(s), index=0"
    test = computation(f"{name}_test", *start, f"n = s32[] {limit}", "ROOT go = pred[] compare(i, n), direction=LT")
    parts = "n = s32[] get-tuple-element(s), index=1", f"value = {state} get-tuple-element(s), index=2"
    end = "one = s32[] constant(1)", "j = s32[] add(i, one)", f"ROOT t = {whole} tuple(j, n, next)"
    return test + computation(f"{name}_step", *start, *parts, *body, *end)


def run_loop(name, count, value, result, state="f32[8]"):
    """The lines that run a `loop`."""
    return (
        f"{name}_zero = s32[] constant(0)",
        f"{name}_first = tuple({name}_zero, {count}, {value})",
        f"{name}_last = (s32[], s32[], {state}) while({name}_first), condition={name}_test, body={name}_step",
        f"{result} = {state} get-tuple-element({name}_last), index=2",
    )


COUNTED_AT_RUN_TIME = "get-tuple-element(s), index=1"
APART = ("merge_small_thunks",)  # the passes to disable, so that tiny programs keep their thunks
