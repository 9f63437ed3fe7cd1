"""Dots and convolutions that skip their products with zero, against the interpreter."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.native import agrees, whole_numbers

from thunkwright.backends.cpu.matmul import banded, phases
from thunkwright.ir import dtypes, ops

check = functools.partial(agrees, threads=3, guard_pages=True)


def hlo_shape(dims):
    return f"f32[{','.join(map(str, dims))}]"


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_over_dilated_inputs(seed, monkeypatch):
    monkeypatch.setattr(phases, "_PRODUCTS_WORTH_SPLITTING", 1)
    random = np.random.default_rng(seed)
    rank = random.choice([1, 2])
    extents, taps, gaps = (random.integers(low, high, rank) for low, high in [(3, 16), (1, 10), (2, 6)])
    strides, dilations = (random.choice([1, 1, 1, 2, 3], rank) for _ in range(2))
    lows = random.integers(-2, 9, rank)
    highs = (taps - 1) * dilations + random.integers(0, 4, rank)
    feature_groups, batch_groups = [(1, 1), (1, 1), (3, 1), (1, 2)][random.integers(4)]
    features = random.choice([1, 3, 32]) * feature_groups * batch_groups
    outputs = ((extents - 1) * gaps + lows + highs - (taps - 1) * dilations) // strides + 1

    def laid_out(letters, sizes):
        order = random.permutation(rank + 2)
        return "".join((letters + "01")[d] for d in order), [int(sizes[d]) for d in order]

    x_labels, x_dims = laid_out("bf", [2 * batch_groups, 4 * feature_groups, *extents])
    kernel_labels, kernel_dims = laid_out("oi", [features, 4, *taps])
    labels, dims = laid_out("bf", [2, features, *outputs])
    fields = {"size": taps, "stride": strides, "lhs_dilate": gaps, "rhs_dilate": dilations}
    fields |= {"pad": map("{}_{}".format, lows, highs), "rhs_reversal": random.integers(0, 2, rank)}
    window = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items())
    text = f"""ENTRY e {{ x = {hlo_shape(x_dims)} parameter(0)  k = {hlo_shape(kernel_dims)} parameter(1)
      ROOT y = {hlo_shape(dims)} convolution(x, k), window={{{window}}},
        dim_labels={x_labels}_{kernel_labels}->{labels},
        feature_group_count={feature_groups}, batch_group_count={batch_groups} }}"""
    x, kernel = whole_numbers(*x_dims), whole_numbers(*kernel_dims)
    if seed % 3:
        (x, kernel)[seed % 3 - 1].flat[random.integers(4)] = np.inf
    check(text, x, kernel)


def holds(executable, op):
    return any(isinstance(instr.op, op) for instr in executable.module.instructions())


def with_special_values(x):
    """Two of them share a column, whichever dimension that is."""
    x = x.copy()
    x[..., 0, 1], x[..., 0, 2], x[..., 3, 1], x[..., 4, 4], x[..., 5, 5] = np.inf, -np.inf, np.inf, np.nan, np.inf
    return x


@pytest.mark.parametrize("spec", ["blv,bvn->bln", "blv,nv->nbl", "blv,bln->vn", "blv,bnl->bnv"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_a_dot_with_a_one_hot_is_a_gather_or_a_scatter(spec, dtype):
    extents = {"b": 2, "l": 150, "v": 40, "n": 7}
    labels = np.random.default_rng(0).integers(-2, 43, (2, 150), np.int32)
    other = whole_numbers(*(extents[letter] for letter in spec[4 : spec.index("-")]), dtype=dtype)
    other = other if dtype is np.int8 else with_special_values(other)
    executable = check(lambda k, x: jnp.einsum(spec, jax.nn.one_hot(k, 40, dtype=dtype), x), labels, other)
    assert not holds(executable, ops.Dot)


def test_a_dot_with_the_identity_keeps_nan_and_drops_the_sign_of_zero():
    x = with_special_values(-whole_numbers(40, 40))
    executable = check(lambda x: (jnp.eye(40) @ x, x @ jnp.eye(40, 50)), x)
    assert not holds(executable, ops.Dot)
    assert not any(np.signbit(y[y == 0]).any() for y in executable(x))


def test_a_long_sum_by_label_stays_accurate():
    labels, x = np.zeros(100_000, np.int32), np.full((100_000, 2), 0.1, np.float32)
    check(lambda k, x: jax.nn.one_hot(k, 32).T @ x, labels, x, tolerance=1e-6)


GROUP_SIZES = [[30, 0, 1, 70], [0, 0, 0, 101], [5, 5, 5, 5], [90, 90, 3, 3], [60, -40, 50, 9], [0, 0, 0, 0]]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("special", [None, 0, 1])
def test_the_masked_dots_that_jax_writes_for_a_ragged_one_skip_other_groups(special, batched):
    def with_gradients(x, w, y, sizes):
        result, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return result, pull_back(y)

    operands = [whole_numbers(6, 101, 24), whole_numbers(6, 4, 24, 33), whole_numbers(6, 101, 33)]
    if special is not None:
        operands[special][:, 2, 3] = np.inf
    every = jax.vmap(with_gradients) if batched else lambda *xs: lax.map(lambda one: with_gradients(*one), xs)
    executable = check(every, *operands, np.array(GROUP_SIZES, np.int32), threads=1)  # more would add loops over parts
    assert sum(isinstance(instr.op, ops.While) for instr in executable.module.instructions()) == 3 + (not batched)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("dtype", ["f32", "f64", "s32"])
def test_ragged_dots(backend, dtype):
    text = """ENTRY e { x = T[6,101,24] parameter(0)  w = T[4,6,24,9] parameter(1)  g = s32[6,4] parameter(2)
      rows = T[6,101,9] ragged-dot(x, w, g), lhs_contracting_dims={2}, rhs_contracting_dims={2}, lhs_ragged_dims={1},
        rhs_group_dims={0}, lhs_batch_dims={0}, rhs_batch_dims={1}
      depth = T[4,6,24,9] ragged-dot(x, rows, g), lhs_contracting_dims={1}, rhs_contracting_dims={1},
        lhs_ragged_dims={1}, lhs_batch_dims={0}, rhs_batch_dims={0}
      ROOT both = (T[6,101,9], T[4,6,24,9]) tuple(rows, depth) }""".replace("T[", f"{dtype}[")
    numpy_type = dtypes.BY_NAME[dtype].numpy
    x, w = whole_numbers(6, 101, 24, dtype=numpy_type), whole_numbers(4, 6, 24, 9, dtype=numpy_type)
    if dtype != "s32":
        x[:, 7, 3] = w[1, :, 2, 3] = np.inf
    agrees(text, x, w, np.array(GROUP_SIZES, np.int32), backend=backend)


def band_matrix(outputs, depth):
    distance = np.arange(depth) - np.arange(outputs)[:, None] * depth // outputs
    return np.where(abs(distance) <= 2, whole_numbers(outputs, depth), 0).astype(np.float32)


@pytest.mark.parametrize("finite", [True, False])
@pytest.mark.parametrize(
    ("spec", "outputs"), [("nk,akb->nab", 96), ("nk,akb->anb", 101), ("kn,abk->abn", 101), ("kn,kab->bna", 250)]
)
def test_a_dot_with_a_banded_matrix(spec, outputs, finite):
    matrix = band_matrix(outputs, 130) if spec[0] == "n" else band_matrix(outputs, 130).T
    x = whole_numbers(*({"a": 33, "k": 130, "b": 7}[letter] for letter in spec[3:6]))
    x[1, 2, 3] = 1 if finite else np.inf
    assert holds(check(lambda x: jnp.einsum(spec, matrix, x), x), ops.Conditional)


def test_a_band_that_the_program_does_not_keep_to_is_not_trusted(monkeypatch):
    monkeypatch.setattr(banded, "_value", lambda _: band_matrix(96, 130))
    assert holds(check(jnp.matmul, whole_numbers(96, 130), whole_numbers(130, 200)), ops.Conditional)


def test_resizing_an_image_and_its_gradient():
    def both(x):
        y, pull_back = jax.vjp(lambda x: jax.image.resize(x, (150, 64, 3), "cubic"), x)
        return y, pull_back(y)

    assert holds(check(both, whole_numbers(100, 200, 3), tolerance=1e-4), ops.Conditional)


@pytest.mark.parametrize(
    "matrix",
    [
        lambda k, w: jnp.diag(w),
        lambda k, w: jax.nn.one_hot(k, 40) * w[:, None],
        lambda k, w: jnp.where(k[:, None] == np.arange(40), w[:, None], 0),
        lambda k, w: jax.nn.one_hot(k.reshape(5, 8), 40).reshape(40, 40),
    ],
)
@pytest.mark.parametrize("finite", [True, False])
def test_one_hots_that_are_weighted_or_reshaped(matrix, finite):
    labels, weights, x = (np.arange(40, dtype=np.int32) * 7) % 43, whole_numbers(40), whole_numbers(40, 9)
    if not finite:
        weights[3], x = np.inf, with_special_values(x)
    for transposed in (False, True):
        spec = "vl,vn->ln" if transposed else "lv,vn->ln"
        executable = check(lambda k, w, x, spec=spec: jnp.einsum(spec, matrix(k, w), x), labels, weights, x)
        assert not holds(executable, ops.Dot)


def test_bytes_as_labels_of_all_their_classes():
    labels = np.arange(256, dtype=np.uint8)[::-1]
    assert not holds(check(lambda k, x: jax.nn.one_hot(k, 256) @ x, labels, whole_numbers(256, 3)), ops.Dot)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int8])
@pytest.mark.parametrize("first", [0, 1, -3])
def test_a_sum_over_equal_labels_is_a_scatter(dtype, first):
    def totals(labels, x):
        classes = jnp.arange(200) + first if first else jnp.arange(200)
        plain = jnp.where(labels[:, None, :] == classes[:, None], x[:, None, :, 0], 0).sum(-1, dtype=dtype)
        return plain, jnp.where((labels[0, :, None] == classes)[..., None], x[0, :, None], 0).sum(0, dtype=dtype)

    labels = np.random.default_rng(0).integers(-5, 210, (3, 150), np.int32)
    x = whole_numbers(3, 150, 4, dtype=dtype)
    x[0, 7] = np.inf if dtype is np.float32 else 100
    assert sum(y.op.opcode == "scatter" for y in agrees(totals, labels, x).module.instructions()) == 2
