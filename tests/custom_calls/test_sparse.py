"""`cpu_csr_sparse_dense_ffi`, against products with the dense matrix."""

import numpy as np
import pytest
from support.library import X86, target_for

import thunkwright as tw
from thunkwright.ir import dtypes

TYPES = [np.int32, np.int64, np.float32, np.float64, np.complex64, np.complex128]


def program(*operands, result=""):
    shapes = [f"{dtypes.from_numpy(x.dtype).name}{list(x.shape)}" for x in operands]
    starts, dense = operands[1], operands[-1]
    result = result or f"{dtypes.from_numpy(dense.dtype).name}{[len(starts) - 1, *dense.shape[1:]]}"
    parameters = " ".join(f"p{number} = {shape} parameter({number})" for number, shape in enumerate(shapes))
    names = ", ".join(f"p{number}" for number in range(len(shapes)))
    return (
        f'ENTRY e {{ {parameters} y = {result} custom-call({names}), custom_call_target="cpu_csr_sparse_dense_ffi" }}'
    )


def whole_numbers(rng, dims, dtype):
    """Their sums are exact in any order."""
    real, imaginary = rng.integers(-9, 10, (2, *dims))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def random_operands(lengths, dense_dims, dtype=np.float32, index_type=np.int32):
    rng, starts = np.random.default_rng(0), np.cumsum([0, *lengths]).astype(index_type)
    columns = rng.integers(0, max(dense_dims[0], 1), starts[-1]).astype(index_type)
    return whole_numbers(rng, columns.shape, dtype), starts, columns, whole_numbers(rng, dense_dims, dtype)


def expected(values, starts, columns, dense):
    matrix = np.zeros((len(starts) - 1, len(dense)), values.dtype)
    for row in range(len(matrix)):
        for entry in range(max(starts[row], 0), min(starts[row + 1], len(values))):
            if 0 <= columns[entry] < len(dense):
                matrix[row, columns[entry]] += values[entry]
    return matrix @ dense


def check(operands, **options):
    for backend_options in {"backend": "interpreter"}, {"guard_pages": True, **options}:
        executable = tw.compile(program(*operands), **backend_options)
        for _ in range(2):  # each end of the buffers is guarded once
            np.testing.assert_array_equal(executable(*operands), expected(*operands), strict=True)


@pytest.mark.parametrize("cpu", X86)
@pytest.mark.parametrize("dtype", TYPES)
def test_types_and_widths(dtype, cpu):
    lengths = [0, 1, 7, 16, 17, 0, 128, 129, 1025, 2500, 3]
    for width, index_type in ((), np.int32), ((1,), np.int64), ((3,), np.int64), ((151,), np.int32):
        check(random_operands(lengths, (37, *width), dtype, index_type), cpu=target_for(cpu).cpu)


@pytest.mark.parametrize(("lengths", "dense_dims"), [([], (3, 2)), ([0, 0], (3, 2)), ([2], (0, 2)), ([2], (3, 0))])
def test_empty_arrays(lengths, dense_dims):
    check(random_operands(lengths, dense_dims))


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("dense_dims", [(50,), (9000, 70)])
def test_indices_out_of_range_touch_nothing(dense_dims, index_type):
    values, starts, columns, dense = random_operands([500] * 100, dense_dims, index_type=index_type)
    least, most = np.iinfo(index_type).min, np.iinfo(index_type).max
    columns[::7] = np.resize([-1, len(dense), least, most], columns[::7].shape)
    values[::7] = np.nan
    starts[[0, 20, 50, 70, 100]] = -5, most, least, 100, len(values) + 9
    check((values, starts, columns, dense), threads=3)


@pytest.mark.parametrize("width", [(), (2,)])
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-5), (np.float64, 2e-14)])
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_long_row_stays_accurate(backend, dtype, bound, width):
    count, tenth = 3_000_001, dtype(0.1)
    operands = np.full(count, tenth), np.int32([0, count]), np.zeros(count, np.int32), np.ones((1, *width), dtype)
    product = tw.compile(program(*operands), backend=backend)(*operands)
    np.testing.assert_allclose(product, count * float(tenth), rtol=bound)


def test_the_bits_do_not_depend_on_the_threads():
    values, *others = random_operands(np.arange(600) % 150, (80, 20))
    operands = values / np.float32(7), *others
    alone, shared = (tw.compile(program(*operands), threads=threads) for threads in (1, 4))
    assert str(alone.thunks) != str(shared.thunks)
    np.testing.assert_array_equal(alone(*operands), shared(*operands))


def test_it_compiles_for_arm():
    for dense_dims in (5,), (5, 7):
        assert tw.compile(program(*random_operands([3], dense_dims, np.complex64)), cpu="neoverse-n1").temp_bytes


def test_operands_that_do_not_fit_are_refused():
    values, starts, columns, dense = random_operands([2, 1], (3, 2))
    for text in (
        program(values, starts, dense),
        program(values, starts, columns[1:], dense),
        program(values, starts, np.int64(columns), dense),
        program(np.float16(values), starts, columns, np.float16(dense)),
        program(values, starts, columns, dense, result="f32[3,2]"),
    ):
        with pytest.raises(tw.Error, match="cpu_csr_sparse_dense_ffi cannot make"):
            tw.compile(text)
