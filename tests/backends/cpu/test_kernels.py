"""Each kind of loop against the interpreter, at sizes that leave tails, on each target that this machine runs."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.native import agrees, as_hlo, whole_numbers

from thunkwright import compiler
from thunkwright.target import find_target, runs_here


@pytest.fixture(params=["host", "x86-64-v3"])
def check(request):
    if not runs_here(find_target(request.param)):
        pytest.skip(f"this machine cannot run {request.param}")
    return functools.partial(agrees, cpu=request.param, threads=3, guard_pages=True)


@pytest.mark.parametrize("spec", ["mk,kn->mn", "km,nk->mn", "bmk,bnk->nbm", "jmk,kjnb->mbn"])
@pytest.mark.parametrize("sizes", [(1, 700, 130), (7, 1301, 67), (301, 38, 150), (45, 9, 3), (90, 150, 5)])
def test_dots(check, spec, sizes):
    extents = dict(zip("mkn", sizes, strict=True), b=3, j=2)
    operands = [whole_numbers(*(extents[letter] for letter in side)) for side in spec.split("->")[0].split(",")]
    check(functools.partial(jnp.einsum, spec), *operands)


@pytest.mark.parametrize("depth", [70, 33])
@pytest.mark.parametrize(
    ("dtype", "total"),
    [(ml_dtypes.bfloat16, np.float32), (np.int8, np.int32), (np.float64,) * 2, (np.complex64,) * 2, (np.int64,) * 2],
)
def test_dots_of_each_type(check, dtype, total, depth):
    a, b = whole_numbers(depth, 29, dtype=dtype), whole_numbers(depth, 81, dtype=dtype)
    check(lambda a, b: jnp.matmul(a.T, b, preferred_element_type=total), a, b)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8, np.int16])
@pytest.mark.parametrize(("spec", "rows"), [("mk,nk->mn", 5), ("nk,mk->mn", 11), ("mk,nk->mn", 40), ("km,kn->mn", 40)])
def test_narrow_dots_of_an_odd_depth(check, dtype, spec, rows):
    extents, total = {"m": rows, "k": 301, "n": 45}, np.int32 if np.dtype(dtype).kind == "i" else np.float32
    operands = [whole_numbers(*(extents[letter] for letter in side), dtype=dtype) for side in spec[:5].split(",")]
    check(functools.partial(jnp.einsum, spec, preferred_element_type=total), *operands)


def test_a_dot_with_a_long_depth_is_split_along_it(check):
    check(lambda a, b: a.T @ b, whole_numbers(30_011, 9), whole_numbers(30_011, 20))


@pytest.mark.parametrize("image", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "stride", "groups"),
    [(5, 19, 1, 1), (8, 3, 1, 1), (12, 20, 2, 1), (12, 24, 1, 3), (18, 18, 2, 18)],
)
def test_convolutions_and_their_gradients(check, image, inputs, outputs, stride, groups):
    def both(x, kernel):
        labels = image, "HWIO", image
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding=((1, 2), (0, 1)),
            dimension_numbers=labels,
            feature_group_count=groups,
        )
        y, pull_back = jax.vjp(convolve, x, kernel)
        return y, pull_back(jnp.clip(y, -1, 1))

    x = whole_numbers(*((2, 21, 37, inputs) if image == "NHWC" else (2, inputs, 21, 37)))
    check(both, x, whole_numbers(3, 2, inputs // groups, outputs))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.complex128])
@pytest.mark.parametrize(
    ("dims", "order"), [((131, 77), (1, 0)), ((501, 3), (1, 0)), ((3, 501), (1, 0)), ((9, 35, 18), (2, 0, 1))]
)
def test_transposes(check, dims, order, dtype):
    check(lambda x: x.transpose(order)[..., ::-1], whole_numbers(*dims, dtype=dtype))


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), None])
def test_reductions(check, axis):
    check(lambda x: (x.sum(axis), x.min(axis), (x > 2).any(axis)), whole_numbers(37, 5, 1003))


@pytest.mark.parametrize("dims", [(3, 5001), (700, 19)])
def test_argmax_finds_the_first_nan_or_else_the_first_maximum(check, dims):
    x = whole_numbers(*dims)
    x[1, [7, 11]], x[2] = np.nan, -np.inf
    executable = check(lambda x: (x.argmax(1), x.argmin(1)), x)
    np.testing.assert_array_equal(executable(x)[0], x.argmax(1))


@pytest.mark.parametrize("axis", [0, 1])
def test_running_sums_and_maxima(check, axis):
    check(lambda x: (jnp.cumsum(x, axis), lax.cummax(x, axis, reverse=True)), whole_numbers(67, 101))


def test_pads_concatenations_and_rolls(check):
    def mixed(x):
        joined = jnp.concatenate([x.T.reshape(33, 3, 21).transpose(0, 2, 1).reshape(33, 63), x.T * 2], 1)
        return jnp.roll(joined, (2, -5), (0, 1)) + lax.pad(x, 7.0, ((-30, 0, 0), (20, 41, 1)))

    check(mixed, whole_numbers(63, 33))


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (2, 3)])
def test_the_gradient_of_pooling(check, size, stride):
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), "SAME").sum()

    check(jax.grad(pool), whole_numbers(2, 11, 12, 19))


@pytest.mark.parametrize("combine", ["add", "subtract"])
def test_a_window_takes_its_initial_value_once_and_skips_padding(check, combine):
    text = f"""f {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] {combine}(a, b) }}
    ENTRY main {{
      x = f32[4] parameter(0)  start = f32[] parameter(1)
      ROOT y = f32[4] reduce-window(x, start), window={{size=3 pad=1_1}}, to_apply=f
    }}"""
    x, start = np.array([1, 2, 3, 4], np.float32), np.array(100, np.float32)
    sign = 1 if combine == "add" else -1
    np.testing.assert_array_equal(check(text, x, start)(x, start), 100 + sign * np.array([3, 6, 9, 7]))


def test_a_variadic_scatter_with_an_unused_result(check):
    text = """f {
      a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
      ROOT t = (f32[], s32[]) tuple(b, j)
    }
    ENTRY main {
      x = f32[5] parameter(0)  n = s32[5] iota(), iota_dimension=0  at = s32[2] constant({3, 1})
      u = f32[2] constant({8, 9})
      s = (f32[5], s32[5]) scatter(x, n, at, u, at), update_window_dims={}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=f
      ROOT y = f32[5] get-tuple-element(s), index=0
    }"""
    x = np.zeros(5, np.float32)
    np.testing.assert_array_equal(check(text, x)(x), [0, 9, 0, 8, 0])


@pytest.mark.parametrize("axis", [0, 1])
def test_gathers_and_scatters_out_of_range(check, axis):
    def moved(x, at):
        place = (*[slice(None)] * axis, at)
        return x.at[place].add(x.at[place].get(mode="clip"))

    check(moved, whole_numbers(41, 43), np.random.default_rng(0).integers(-60, 60, 301, np.int32))


def test_code_for_arm_uses_its_vectors():
    x = whole_numbers(70, 90)
    assembly = compiler.emit(as_hlo(lambda x: jax.nn.softmax(x @ x.T), x), "asm", cpu="neoverse-n1")
    assert "fmla" in assembly and ".4s" in assembly


def test_a_running_sum_of_small_reductions(check):
    check(lambda x: lax.cumsum(x.sum(1), reverse=True), whole_numbers(7, 12, dtype=np.int64))


@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("spec", ["bmk,bkn->bmn", "bkm,nk->bmn"])
def test_byte_dots_over_their_whole_range(check, left, spec):
    extents, draw = {"b": 2, "m": 37, "k": 260, "n": 70}, np.random.default_rng(0)
    a, b = (draw.integers(-128, 128, [extents[letter] for letter in side]) for side in spec[:-5].split(","))
    check(functools.partial(jnp.einsum, spec, preferred_element_type=np.int32), a.astype(left), b.astype(np.int8))


@pytest.mark.parametrize(("image", "taps"), [("NHWC", "HWIO"), ("NCHW", "OIHW"), ("CHWN", "IWHO")])
@pytest.mark.parametrize(
    ("left", "right", "channels"),
    [(np.int8, np.int8, 12), (np.uint8, np.int8, 8), (np.int8, np.int8, 6), (ml_dtypes.bfloat16,) * 2 + (10,)],
)
def test_narrow_convolutions_over_their_whole_range(check, image, taps, left, right, channels):
    extents, draw = {"N": 2, "C": channels, "I": channels, "O": 37}, np.random.default_rng(0)
    x = draw.integers(-128, 128, [extents.get(letter, 11) for letter in image]).astype(left)
    kernel = draw.integers(-128, 128, [extents.get(letter, 3) for letter in taps]).astype(right)
    text = as_hlo(
        lambda x, kernel: lax.conv_general_dilated(
            x.astype(right),
            kernel,
            (1, 2),
            ((1, 2), (0, 1)),
            dimension_numbers=(image, taps, image),
            preferred_element_type=np.int32 if right is np.int8 else np.float32,
        ),
        x,
        kernel,
    )
    check(re.sub(r"s8(\S+ convert)", r"u8\1", text), x, kernel)  # JAX has no convolution of mixed types


def test_the_holes_of_a_dilated_input_are_zeros_that_an_infinite_weight_turns_to_nan(check):
    kernel = whole_numbers(3, 3, 16, 16)
    kernel[0, 1, 2, 3] = np.inf
    check(lambda x, kernel: lax.conv_transpose(x, kernel, (2, 2), "SAME"), whole_numbers(1, 20, 20, 16) + 4, kernel)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_a_loop_clamps_the_reads_and_drops_the_writes_that_are_out_of_range(check, dtype):
    def step(table, at):
        read = lax.dynamic_index_in_dim(table, at, keepdims=False, allow_negative_indices=False)
        return table.at[at].add(1.0, wrap_negative_indices=False), read

    limits = np.iinfo(dtype)
    places = np.array([limits.min, -1, 0, 1, 199, 200, 56, limits.max]).astype(dtype)
    check(functools.partial(lax.scan, step), whole_numbers(200), places)


def test_both_sides_of_a_choice_clamp_the_same_index(check):
    def choose(x, side, row):
        halves = [lax.dynamic_slice_in_dim(half, row, 1, allow_negative_indices=False) for half in (x[:2], x[2:])]
        both = jnp.concatenate([jnp.sin(halves[0]), jnp.cos(halves[1])])
        return lax.dynamic_slice_in_dim(both, side, 1, allow_negative_indices=False)

    check(choose, whole_numbers(4, 8), np.int32(1), np.int32(5), tolerance=1e-6)


def test_a_gather_within_rows_fetches_the_next_row_without_reading_past_the_last(check):
    x, picks = whole_numbers(1500, 1001), np.random.default_rng(0).integers(-1001, 1001, 333, np.int32)
    check(lambda x, k: x[:, k], x, picks)
    assert "prefetch" in compiler.emit(as_hlo(lambda x, k: x[:, k], x, picks), "llvm")


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("table", [(3,), (8,), (16,), (2, 3), (50, 2), (50, 3), (50, 4)])
def test_gathers_from_small_tables_and_of_short_rows(check, table, dtype):
    picks = np.random.default_rng(0).integers(-table[0] - 2, table[0] + 2, 5003, np.int32)
    check(lambda x, k: x[k], whole_numbers(*table, dtype=dtype), picks)


def test_gathers_of_the_fields_of_one_row(check):
    picks = np.random.default_rng(0).integers(-52, 52, 5003, np.int32)
    check(lambda x, k: x[k, 0] * x[k, 1] - x[k, 3], whole_numbers(50, 4), picks)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("columns", [11, 23, 50, 79])
def test_rows_that_end_within_a_vector_are_rewritten_in_place(dtype, columns):
    def steps(x, row):
        return lax.fori_loop(0, 30, lambda _, x: jnp.where(x == row, x * row, row), x)

    agrees(steps, (whole_numbers(300, columns) % 2).astype(dtype), (whole_numbers(columns, seed=1) % 2).astype(dtype))
