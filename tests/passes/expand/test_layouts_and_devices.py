import ml_dtypes
import numpy as np
import pytest
from support.expansion import assert_same, expanded, run_expanded

import thunkwright as tw

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }\n"
NEGATE = "negate { a = f32[3] parameter(0)\n ROOT b = f32[3] negate(a) }\n"


def entry(*lines):
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def bitcast(source, result):
    return entry(f"x = {source} parameter(0)", f"ROOT y = {result} bitcast(x)")


@pytest.mark.parametrize(
    ("source", "result", "x", "expected"),
    [
        ("f32[2,3,4]{0,2,1}", "f32[6,4]{0,1}", X, X.transpose(1, 2, 0).reshape(4, 6).T),
        ("f32[2,3,4]", "u8[96]", X, X.view(np.uint8).ravel()),
        ("f32[2,3,4]", "c64[12]", X, X.view(np.complex64).ravel()),
        ("c64[12]", "s64[3,4]", X.view(np.complex64).ravel(), X.view(np.int64).reshape(3, 4)),
        ("pred[2]", "u16[]", np.array([False, True]), np.uint16(256)),
        ("u8[2]", "s4[4]{0:E(4)}", np.uint8([0x21, 0x7F]), np.array([1, 2, -1, 7], ml_dtypes.int4)),
        ("u4[2]{0:E(4)}", "u8[]", np.array([1, 2], ml_dtypes.uint4), np.uint8(0x21)),
        ("s32[2,4]{1,0:T(2,2)}", "s32[8]", np.int32([[0, 1, 2, 3], [4, 5, 6, 7]]), np.int32([0, 1, 4, 5, 2, 3, 6, 7])),
        ("s32[8]", "s32[2,3]{1,0:T(2,2)}", np.arange(8, dtype=np.int32), np.int32([[0, 1, 4], [2, 3, 6]])),
        ("f32[2,3,4]{2,1,0:T(8,128)(2,1)}", "f32[1,2,3,4]{3,2,1,0:T(8,128)(2,1)}", X, X[None]),
        ("f32[2,3,4]{2,1,0:T(*,4,2)}", "f32[6,4]{1,0:T(4,2)}", X, X.reshape(6, 4)),
    ],
)
def test_bitcast_reads_the_same_memory(source, result, x, expected):
    assert_same(run_expanded(bitcast(source, result), x), expected)


def test_a_bitcast_sees_the_layout_of_a_bitcast_or_a_copy_before_it():
    program = entry(
        "x = f32[2,3,4]{2,1,0} parameter(0)",
        "c = f32[2,3,4]{1,2,0} copy(x)",
        "y = f32[4,6]{0,1} bitcast(c)",
        "ROOT z = f32[24]{0} bitcast(y)",
    )
    assert_same(run_expanded(program, X), X.transpose(0, 2, 1).ravel())
    assert not any(instr.shape.layout or instr.op.opcode == "copy" for instr in expanded(program).instructions())


def test_a_bitcast_to_another_size_is_refused():
    with pytest.raises(tw.Error, match="another amount of memory"):
        expanded(bitcast("f32[4]", "f32[5]"))


@pytest.mark.parametrize(
    ("start", "done", "sign"),
    [
        ("((f32[3]), f32[3], u32[]) async-start(x), calls=negate", "async-done", -1),
        ("((f32[3]), f32[3], u32[]) fusion-start(x), kind=kLoop, calls=negate", "fusion-done", -1),
        ("((f32[3]), f32[3], u32[]) slice-start(x), slice={[0:3]}", "slice-done", 1),
        ("(f32[3]{0:S(5)}, f32[3], u32[]) copy-start(x)", "copy-done", 1),
        ("f32[3] all-reduce-start(x), replica_groups={{0}}, to_apply=add", "all-reduce-done", 1),
        ("(f32[3], f32[3]) all-gather-start(x), replica_groups={}, dimensions={0}", "all-gather-done", 1),
        ("(f32[3], f32[3]) collective-permute-start(x), source_target_pairs={{0,0}}", "collective-permute-done", 1),
        ("(f32[3], f32[3]) collective-permute-start(x), source_target_pairs={}", "collective-permute-done", 0),
    ],
)
def test_start_and_done_on_one_device(start, done, sign):
    program = ADD + NEGATE + entry("x = f32[3] parameter(0)", f"s = {start}", f"ROOT d = f32[3] {done}(s)")
    assert run_expanded(program, np.float32([1, 2, 3])).tolist() == [sign, 2 * sign, 3 * sign]


def test_a_group_of_more_devices_than_the_module_has_is_refused():
    line = "ROOT total = f32[3] all-reduce(x), replica_groups={{0,1}}, to_apply=add"
    with pytest.raises(tw.Error, match=r"the module has 1 replicas \(in total\)"):
        expanded(ADD + entry("x = f32[3] parameter(0)", line))


def test_a_pinned_buffer_is_its_array():
    program = entry(
        "x = f32[2,3,4] parameter(0)",
        'pinned = b(f32[2,3,4]) custom-call(x), custom_call_target="Pin"',
        'ROOT y = f32[2,3,4] custom-call(pinned), custom_call_target="Unpin"',
    )
    assert_same(run_expanded(program, X), X)


def test_the_one_device_is_number_zero():
    assert run_expanded(entry("ROOT id = u32[] replica-id()")) == 0


def test_an_elided_constant_is_refused_or_seeded():
    program = entry("ROOT weights = f32[20] constant({...})")
    with pytest.raises(tw.Error, match="constant weights"):
        tw.compile(program, backend="interpreter")
    first, second = (tw.compile(program, backend="interpreter", random_constants=True)() for _ in range(2))
    assert first.std() > 0
    assert_same(first, second)
