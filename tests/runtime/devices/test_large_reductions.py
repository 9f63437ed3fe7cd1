"""Reductions of large arrays, and among many devices. Each way gives the bits that the interpreter does."""

import numpy as np
import pytest
from support.devices import branching, program, reducer

import thunkwright as tw
from thunkwright.ir import dtypes, ops

SIZE = 3 * 23_459  # no multiple of a vector


def noise(devices, *dims, dtype="f32"):
    numbers = np.random.default_rng(0).standard_normal((devices, *dims)) * 20
    if dtypes.BY_NAME[dtype].is_float:
        numbers.flat[::1001] = np.nan
    return numbers.astype(dtypes.BY_NAME[dtype].numpy)


def check(text, *arrays, **options):
    arguments = list(zip(*arrays, strict=True))
    executable = tw.compile(text, **options)
    np.testing.assert_equal(
        as_floats(executable.run_replicated(arguments)),
        as_floats(tw.compile(text, "interpreter").run_replicated(arguments)),
    )
    return executable


def as_floats(value):
    return list(map(as_floats, value)) if isinstance(value, list | tuple) else value.astype(np.float64)


def reduces_in_place(executable):
    plain = (getattr(x.op, "wrapped", x.op) for x in executable.module.instructions())
    return any(isinstance(op, ops.AllReduce | ops.ReduceScatter) for op in plain)


@pytest.mark.parametrize(
    ("dtype", "combine"),
    [("f32", "add"), ("bf16", "add"), ("f16", "multiply"), ("f64", "maximum"), ("s8", "add"), ("f8e5m2", "minimum")],
)
def test_threads_reduce_in_place(dtype, combine):
    text = program(
        f"x = {dtype}[{SIZE}] parameter(0)",
        f"all = {dtype}[{SIZE}] all-reduce(x), replica_groups={{{{2,0,1}}}}, to_apply=combine",
        f"own = {dtype}[{SIZE // 3}] reduce-scatter(x), dimensions={{0}}, to_apply=combine",
        "ROOT both = tuple(all, own)",
        replicas=3,
        before=reducer(dtype, f"ROOT r = {combine}(a, b)"),
    )
    assert reduces_in_place(check(text, noise(3, SIZE, dtype=dtype)))


@pytest.mark.parametrize(
    "options", [{}, {"latency_hiding": False}, {"guard_pages": True}, {"donate": [0]}, {"shared_memory": False}]
)
def test_several_operands_in_unequal_groups_beside_other_messages(options):
    text = program(
        f"x = f32[{SIZE}] parameter(0)",
        "y = f32[3] parameter(1)",
        "empty = f32[0] slice(y), slice={[0:0]}",
        f"moved = f32[{SIZE}] collective-permute(x), source_target_pairs={{{{0,1}},{{1,2}},{{2,3}},{{3,0}}}}",
        f"sums = (f32[{SIZE}], f32[3], f32[0]) all-reduce(x, y, empty), to_apply=combine,",
        "replica_groups={{3,0,1},{2}}",
        "one = s32[] constant(1)",
        "changed = dynamic-update-slice(x, y, one)",
        "ROOT all = tuple(sums, moved, changed)",
        replicas=4,
    )
    executable = check(text, noise(4, SIZE), noise(4, 3), **options)
    assert reduces_in_place(executable) == options.get("shared_memory", True)


def test_devices_in_different_reductions():
    lines = (f"{name} = f32[4] all-reduce(v), to_apply=combine" for name in ("this", "that"))
    executable = tw.compile(branching(*lines).replace("f32[4]", f"f32[{SIZE}]"))
    with pytest.raises(tw.Error, match=r"device \d is in all-reduce th.., but device \d is in all-reduce th"):
        executable.run_replicated(list(zip([True, False], noise(2, SIZE), strict=True)))


def total(devices, size):
    return program(f"x = f32[{size}] parameter(0)", "ROOT y = all-reduce(x), to_apply=combine", replicas=devices)


@pytest.mark.parametrize("size", [5, 9000])
def test_many_devices_add_in_their_order(size):
    check(total(33, size), noise(33, size))


def test_the_program_does_not_grow_with_the_devices():
    few, many = (tw.compile(total(devices, 1 << 16), shared_memory=False) for devices in (64, 4096))
    assert len(str(many.thunks).splitlines()) <= 2 * len(str(few.thunks).splitlines())
    assert many.temp_bytes <= 2 * few.temp_bytes
