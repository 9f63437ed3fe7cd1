import jax.numpy as jnp
import numpy as np
import pytest
from support.library import X86, module_of, run, shape_of, target_for
from support.native import agrees, whole_numbers

from thunkwright import interpreter
from thunkwright.analysis.orders import find_keys
from thunkwright.backends.cpu.algorithms import quicksort
from thunkwright.ir import Shape, define, dtypes, ops

REAL_TYPES = [d for d in dtypes.BY_NAME.values() if d.kind in ("pred", "signed", "unsigned", "float")]


def awkward(dtype, dims, seed=0):
    """Any bits at all, with many ties, zeros of both signs and NaNs."""
    rng = np.random.default_rng(seed)
    width, bits = 1 if dtype is dtypes.PRED else dtype.bits, np.dtype(f"u{dtype.size}")
    top = 1 << width - 1
    common = np.array([0, 1, top, top - 1, 2 * top - 1, 2 * top - 2], bits)
    anything = rng.integers(0, 2 * top, dims, bits)
    return np.where(rng.random(dims) < 0.3, rng.choice(common, dims), anything).view(dtype.numpy)


def canonical(b, x):
    if not x.shape.dtype.is_float:
        return x
    zero, nan = (b.constant(number, x.shape.dtype) for number in (0, np.nan))
    unsigned_zero = b.add(ops.Select(), b.add(ops.Compare("EQ"), x, zero), zero, x)
    return b.add(ops.Select(), b.add(ops.Compare("NE"), x, x), nan, unsigned_zero)


def by_keys(direction="LT", keys=1, key=canonical):
    """A lexicographic comparator, as JAX writes it."""

    def body(b, *parameters):
        result = None
        for n in reversed(range(keys)):
            x, y = key(b, parameters[2 * n]), key(b, parameters[2 * n + 1])
            total = x.shape.dtype.is_float
            before = b.add(ops.Compare(direction, total), x, y)
            tied = result and b.add(ops.And(), b.add(ops.Compare("EQ", total), x, y), result)
            result = b.add(ops.Or(), before, tied) if tied else before
        return result

    return body


def unchanged(b, x):
    return x


def comparator(body, *types):
    return define("compare", [Shape(dtype) for dtype in types for _ in range(2)], body)


def sort_module(body, arrays, axis=-1):
    op = ops.Sort((axis % arrays[0].ndim,), comparator(body, *(shape_of(x).dtype for x in arrays)), True)
    return module_of(lambda b, *operands: b.add(op, *operands), *arrays)


def assert_same_bits(actual, expected):
    for a, e in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), np.asarray(e).view(f"u{a.itemsize}"), strict=True)


def check(module, arrays, target):
    assert_same_bits(run(module, arrays, target), interpreter.evaluate(module.entry, arrays))


def check_sort(body, arrays, target, axis=-1):
    check(sort_module(body, arrays, axis), arrays, target)


def check_top_k(x, k, largest, target):
    check(module_of(lambda b, x: b.add(ops.TopK(k, largest), x), x), [x], target)


@pytest.mark.parametrize("dtype", REAL_TYPES, ids=str)
def test_every_type(dtype):
    x, target = awkward(dtype, (2, 301)), target_for()
    check_sort(by_keys("LT"), [x], target)
    check_sort(by_keys("GT", key=unchanged), [x], target)
    check_sort(by_keys("GT"), [x, awkward(dtypes.S16, x.shape, 1)], target)
    check_top_k(x, 5, dtype.bits != 16, target)


@pytest.mark.parametrize("cpu", [*X86, "x86-64-v2"])
@pytest.mark.parametrize("dtype", [dtypes.F32, dtypes.F64], ids=str)
def test_lengths(dtype, cpu):
    for length in [0, 1, 2, 3, 7, 16, 17, 33, 65, 129, 1000]:
        check_sort(by_keys(), [awkward(dtype, (19, length), length)], target_for(cpu))
    for length, k in [(1, 1), (5, 0), (8, 2), (64, 64), (65, 3), (200, 100), (5001, 40), (5001, 70), (700, 300)]:
        check_top_k(awkward(dtype, (3, length), length), k, True, target_for(cpu))


@pytest.mark.parametrize("cpu", X86)
@pytest.mark.parametrize("dtype", [dtypes.F32, dtypes.F16, dtypes.S64, dtypes.PRED], ids=str)
def test_threads_share_long_rows(dtype, cpu):
    x = awkward(dtype, (2, 60001))
    with np.errstate(invalid="ignore"):
        expected = np.take_along_axis(x, np.argsort(x.astype(np.float64) if dtype.is_float else x, stable=True), -1)
    assert_same_bits(run(sort_module(by_keys(), [x]), [x], target_for(cpu, threads=6)), expected)
    check_top_k(awkward(dtype, (700001,)), 9, True, target_for(cpu, threads=3))


@pytest.mark.parametrize("sampled_levels", [48, 0])
def test_patterns(sampled_levels, monkeypatch):
    monkeypatch.setattr(quicksort, "_SAMPLED_LEVELS", sampled_levels)
    routine = quicksort.Routine
    monkeypatch.setattr(quicksort, "Routine", lambda name, *rest: routine(f"{name}_{sampled_levels}", *rest))
    i = np.arange(5000)
    x = np.stack([i, -i, 0 * i, i % 2, abs(i - 2500), i % 625, 1 << i % 63, -1 << i % 64])
    assert_same_bits(run(sort_module(by_keys(), [x]), [x], target_for()), np.sort(x))
    for dtype in (np.int32, np.int64):
        check_top_k(x.astype(dtype), 7, True, target_for())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_top_k_of_the_worst_value(dtype):
    x = np.full((2, 300), np.iinfo(dtype).min, dtype)
    x[1, [3, 250]] = 0
    check_top_k(x, 20, True, target_for())


def test_several_keys_along_any_axis():
    types = [dtypes.PRED, dtypes.S4, dtypes.F64, dtypes.U32]
    arrays = [awkward(dtype, (90, 3, 2), seed) for seed, dtype in enumerate(types)]
    arrays.append(np.arange(540).reshape(90, 3, 2).astype(np.complex64))
    for axis in (0, 1):
        check_sort(by_keys(keys=4), arrays, target_for(), axis)


def test_computed_key():
    check_sort(by_keys(key=lambda b, x: b.add(ops.Abs(), x)), [awkward(dtypes.S8, (500,))], target_for())


@pytest.mark.parametrize("dimension", [0, 1])
def test_iota_operand(dimension):
    def body(b, x):
        op = ops.Sort((1,), comparator(by_keys(keys=2), dtypes.F32, dtypes.S32))
        return b.add(op, x, b.broadcast(b.iota(Shape(dtypes.S32, (40,)), 0), (40, 40), (dimension,)))

    x = awkward(dtypes.F32, (40, 40))
    check(module_of(body, x), [x], target_for())


def by_difference(b, x, y, *_):
    return b.add(ops.Compare("LT"), b.add(ops.Subtract(), x, y), b.constant(0, x.shape.dtype))


def test_keys_are_recognised_by_meaning():
    def keys(body):
        found = find_keys(comparator(body, dtypes.F32, dtypes.F32))
        return found and [(key.value.op.opcode, key.descending, key.total_order) for key in found]

    assert keys(by_keys("GT", 2)) == [("parameter", True, False)] * 2
    assert keys(lambda b, x, y, *_: b.add(ops.Compare("GT", True), y, x)) == [("parameter", False, True)]
    assert keys(lambda b, x, y, z, w: b.add(ops.Compare("LT"), x, w)) is None
    assert keys(lambda b, x, y, *_: b.add(ops.Compare("LT"), x, x)) is None
    assert keys(by_difference) is None


@pytest.mark.parametrize(("dims", "threads"), [((5, 2), 1), ((3, 77), 1), ((900, 33), 4), ((9001,), 5)])
def test_any_comparator_is_stable(dims, threads):
    x = np.random.default_rng(0).integers(0, 50, dims).astype(np.int32)
    arrays = [x, awkward(dtypes.BF16, dims)]
    expected = tuple(np.take_along_axis(array, np.argsort(x, stable=True), -1) for array in arrays)
    assert_same_bits(run(sort_module(by_difference, arrays), arrays, target_for(threads=threads)), expected)


def test_inconsistent_comparator_gives_a_permutation():
    x = awkward(dtypes.S32, (9001,))
    result = run(sort_module(by_difference, [x]), [x], target_for(threads=4))
    np.testing.assert_array_equal(np.sort(result), np.sort(x))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_one_narrow_element_after_the_last_vector_is_stored_at_its_own_size(dtype):
    agrees(jnp.sort, whole_numbers(65, dtype=dtype), guard_pages=True)
