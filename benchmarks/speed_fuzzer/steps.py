"""What a random program is made of. Each step takes a matrix to a matrix of the same type, as a user might write it.

A step's choices must not depend on sizes, so that a program is the same at any scale.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import jax.scipy as jsp
from jax import Array, lax


class Draw(Protocol):
    def pick(self, *choices: Any) -> Any: ...
    def noise(self, like: Array, *dims: int) -> Array: ...
    def indices(self, limit: int, *dims: int) -> Array: ...


Step = Callable[[Draw, Array], Array]
STEPS: list[Step] = []


def step(function: Step) -> Step:
    STEPS.append(function)
    return function


def _wide(x: Array) -> Array:
    """For the functions that JAX has only in f32 and f64."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _tall(x: Array) -> Array:
    return x if x.shape[0] >= x.shape[1] else x.T


def _blocks(x: Array, dims: Sequence[int]) -> Array:
    """As many blocks of `dims` as the elements fill."""
    size = 1
    for extent in dims:
        size *= extent
    flat = jnp.pad(x.ravel(), (0, -x.size % size))
    return flat.reshape(-1, *dims)


@step
def activation(d: Draw, x: Array) -> Array:
    nn = jax.nn
    return d.pick(jnp.tanh, nn.relu, nn.gelu, nn.silu, nn.softplus, nn.elu, nn.sigmoid, nn.hard_swish, nn.mish)(x)


@step
def elementary(d: Draw, x: Array) -> Array:
    of_positive = d.pick(jnp.log, jnp.sqrt, lax.rsqrt, jnp.cbrt, jnp.log1p, jsp.special.gammaln, lambda y: y**1.7)
    of_any = d.pick(jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, jsp.special.erf, jnp.round, lambda y: jnp.exp(-y * y))
    return d.pick(of_any, lambda y: of_positive(jnp.abs(y) + 0.5))(x)


@step
def binary(d: Draw, x: Array) -> Array:
    rows, columns = x.shape
    other = d.noise(x, *d.pick((rows, columns), (rows, 1), (columns,), ()))
    soft_divide, wrap = (lambda a, b: a / (1 + b * b)), (lambda a, b: a % (1 + b * b))
    return d.pick(jnp.add, jnp.multiply, jnp.maximum, jnp.arctan2, jnp.hypot, jnp.logaddexp, soft_divide, wrap)(
        x, other
    )


@step
def mask(d: Draw, x: Array) -> Array:
    return d.pick(jnp.tril, jnp.triu, lambda y: jnp.where(d.noise(y, *y.shape) > 0, y, 0), lambda y: y.clip(-1, 1))(x)


@step
def normalise(d: Draw, x: Array) -> Array:
    return d.pick(jax.nn.softmax, jax.nn.log_softmax, jax.nn.standardize)(x, axis=d.pick(0, 1))


@step
def centre(d: Draw, x: Array) -> Array:
    statistic = d.pick(jnp.mean, jnp.max, jnp.min, jnp.var, jnp.nanmean, jsp.special.logsumexp, jnp.ptp)
    return x - statistic(x, axis=d.pick(0, 1, None), keepdims=True)


@step
def locate(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    places = d.pick(jnp.argmax, jnp.argmin)(d.pick(x, jnp.abs(x)), axis, keepdims=True)
    return x - jnp.take_along_axis(x, places, axis)


@step
def accumulate(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    by_halves = d.pick(lambda y, axis, reverse: lax.associative_scan(jnp.maximum, y, reverse, axis), lax.cumsum)
    return d.pick(lax.cumsum, lax.cummax, by_halves)(x, axis, d.pick(False, True)) / x.shape[axis] ** 0.5


@step
def move(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    moves = [jnp.transpose, lambda y: jnp.flip(y, axis), lambda y: jnp.roll(y, d.pick(1, -3), axis), jnp.rot90]
    return d.pick(*moves, lambda y: y.reshape(y.shape[::-1]), lambda y: y.T.reshape(y.shape))(x)


@step
def regroup(d: Draw, x: Array) -> Array:
    blocks = _blocks(x, d.pick((2, 3), (4, 8), (3, 16), (16, 5), (32, 32)))
    moved = blocks.transpose(d.pick((0, 2, 1), (1, 0, 2), (2, 1, 0), (1, 2, 0)))
    return moved.ravel()[: x.size].reshape(x.shape)


@step
def resize(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    mode = d.pick("constant", "edge", "reflect", "wrap")
    growths = [
        lambda y: jnp.repeat(y, 2, axis),
        lambda y: jnp.concatenate([y, -y], axis),
        lambda y: jnp.pad(y, 1, mode),
    ]
    return d.pick(
        *growths, lambda y: lax.slice_in_dim(y, 0, None, 2, axis), lambda y: jnp.tile(y, (1 + axis, 2 - axis))
    )(x)


@step
def stencil(d: Draw, x: Array) -> Array:
    y = jnp.pad(x, 1, d.pick("constant", "edge", "wrap"))
    return d.pick(0.25 * (y[:-2, 1:-1] + y[2:, 1:-1] + y[1:-1, :-2] + y[1:-1, 2:]), jnp.diff(y[1:, 1:-1], axis=0))


@step
def dense(d: Draw, x: Array) -> Array:
    x, width = _tall(x), d.pick(1, 3, 10, 32, 100)
    weights = d.noise(x, x.shape[1], width) if d.pick(True, False) else d.noise(x, width, x.shape[1]).T
    return x @ weights / x.shape[1] ** 0.5


@step
def gram(d: Draw, x: Array) -> Array:
    x = _tall(x)[:, :64]
    return x @ (x.T @ x / x.size)


@step
def small_products(d: Draw, x: Array) -> Array:
    order = d.pick(2, 3, 4, 7, 16)
    blocks = _blocks(x, (order, order))
    spec = d.pick("bij,bjk->bik", "bij,bkj->bik", "bji,bjk->bki")
    return (jnp.einsum(spec, blocks, d.pick(blocks, d.noise(x, *blocks.shape))) / order).reshape(-1, order * order)


@step
def attention(d: Draw, x: Array) -> Array:
    heads = _blocks(x, (d.pick(8, 30, 64), d.pick(1, 2), d.pick(8, 24)))
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=d.pick(False, True)).reshape(len(heads), -1)


@step
def convolve(d: Draw, x: Array) -> Array:
    channels, spatial = d.pick(1, 3, 16), d.pick((50,), (12, 12))
    images = _blocks(x, (*spatial, channels))
    groups, names = d.pick(1, 1, channels), "HW"[: len(spatial)]
    kernel = d.noise(x, *[d.pick(1, 3, 5)] * len(spatial), channels // groups, channels * d.pick(1, 2))
    strides, layout = [d.pick(1, 1, 2)] * len(spatial), (f"N{names}C", f"{names}IO", f"N{names}C")
    result = lax.conv_general_dilated(images, kernel, strides, "SAME", None, None, layout, groups)
    return result.reshape(len(images), -1) / 3


@step
def pool(d: Draw, x: Array) -> Array:
    window = d.pick((2, 2), (3, 3), (1, 5), (7, 1))
    start, combine = d.pick((0.0, lax.add), (-jnp.inf, lax.max))
    return lax.reduce_window(x, start, combine, window, d.pick((1, 1), window), "SAME")


@step
def look_up(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    if d.pick(True, False):
        return jnp.take(x, d.indices(x.shape[axis], x.shape[axis]), axis)
    return jnp.take_along_axis(x, d.indices(x.shape[axis], *x.shape), axis)


@step
def deposit(d: Draw, x: Array) -> Array:
    (rows, columns), count = x.shape, d.pick(1, 8, len(x))
    index = d.pick(d.indices(rows, count), (d.indices(rows, count), d.indices(columns, count)), (slice(None, None, 2),))
    return getattr(x.at[index], d.pick("add", "add", "max"))(d.noise(x, *jax.eval_shape(lambda: x[index]).shape))


@step
def segments(d: Draw, x: Array) -> Array:
    count = d.pick(3, 40, len(x))
    labels = d.indices(count, len(x))
    return x - jax.ops.segment_sum(x, labels, count)[labels] * (count / len(x))


@step
def quantise(d: Draw, x: Array) -> Array:
    levels = (x.clip(-3, 3) * 20).astype(d.pick(jnp.int8, jnp.int32))
    return x + d.pick(levels // 3, levels % 7, levels ^ (levels >> 2), jnp.abs(levels)).astype(x.dtype) / 20


@step
def rank(d: Draw, x: Array) -> Array:
    axis = d.pick(0, 1)
    sorts = [lambda y: jnp.sort(y, axis), lambda y: y - jnp.median(y, axis, keepdims=True)]
    return d.pick(*sorts, lambda y: y - lax.top_k(y, min(3, y.shape[1]))[0][:, -1:])(x)


@step
def interpolate(d: Draw, x: Array) -> Array:
    knots = d.pick(8, 100, 3000)
    return jnp.interp(_wide(x), jnp.linspace(-3, 3, knots), _wide(d.noise(x, knots))).astype(x.dtype)


@step
def spectrum(d: Draw, x: Array) -> Array:
    length = d.pick(8, 60, 256)
    frames = _wide(_blocks(x, (length,)))
    filtered = jnp.fft.irfft(jnp.fft.rfft(frames) * _wide(d.noise(x, length // 2 + 1)), length)
    return d.pick(filtered, jnp.abs(jnp.fft.fft(frames)) / length**0.5).astype(x.dtype)


@step
def factorise(d: Draw, x: Array) -> Array:
    order = d.pick(2, 3, 6, 12, 40)
    blocks = jnp.tanh(_wide(_blocks(x, (order, order))))
    definite = blocks @ blocks.mT / order + jnp.eye(order, dtype=blocks.dtype)
    solve = d.pick(jnp.linalg.cholesky, jnp.linalg.inv, lambda a: jnp.linalg.solve(a, blocks))
    return solve(definite).reshape(len(blocks), -1).astype(x.dtype)


@step
def sample(d: Draw, x: Array) -> Array:
    key = jax.random.key(d.indices(100))
    dropped = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x, 0)
    return d.pick(dropped, x + jax.random.normal(key, x.shape, x.dtype))
