"""Each family draws a JAX function and the dimensions of its arguments."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Dims = tuple[int, ...]


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Dims]
    sums: int = 1  # how many follow each other, each with its own error
    cancels: bool = False  # it subtracts, so an element's error is measured against the largest element
    collisions: int = 0  # the most updates of a scatter that meet


def _sizes(draw: random.Random, count: int, product: int) -> list[int]:
    """Sizes with about this product. Often one takes most of it, or is on or beside a multiple of a vector."""
    weights = [draw.random() ** 3 + 0.01 for _ in range(count)]
    sizes = [round(product ** (weight / sum(weights))) for weight in weights]
    return [n if n < 16 or draw.random() < 0.5 else n // 16 * 16 + draw.choice([-1, 0, 0, 1]) for n in sizes]


def reduction(draw: random.Random, size: int) -> Program:
    dims = tuple(_sizes(draw, rank := draw.randint(1, 4), size))
    axes = tuple(draw.sample(range(rank), draw.randint(1, rank)))
    return draw.choice(
        [
            Program(lambda x: x.sum(axes), [dims]),
            Program(lambda x, y: ((x * y).sum(axes), x.mean(axes)), [dims, dims], sums=2),
            Program(lambda x, y: jnp.sqrt(x + y.T).sum(axes), [dims, dims[::-1]], sums=2),
        ]
    )


def dot(draw: random.Random, size: int) -> Program:
    letters = draw.choice(["mk", "mnk", "mnk", "mnk", "bmnk", "mnkl", "k"])
    sizes = dict(zip(letters, _sizes(draw, len(letters), 16 * size), strict=True))
    sides = ["".join(draw.sample(own := [c for c in letters if c not in skip], len(own))) for skip in ("n", "m", "kl")]
    while max(math.prod(map(sizes.__getitem__, side)) for side in sides) > size:
        sizes[max(sizes, key=sizes.__getitem__)] //= 2
    arguments = [tuple(map(sizes.__getitem__, side)) for side in sides[:2]]
    return Program(lambda x, y: jnp.einsum("{},{}->{}".format(*sides), x, y), arguments)


def layers(draw: random.Random, size: int) -> Program:
    """Its gradients sum over the rows that its blocks are cut along."""
    inputs, hidden, outputs = (draw.randint(4, 70) for _ in range(3))
    rows = size // max(inputs, hidden, outputs) // 2 + 1
    arguments: list[Dims] = [(rows, inputs), (inputs, hidden), (hidden,), (hidden, outputs)]
    return Program(lambda x, v, b, w: jnp.sqrt((x @ v + b) / inputs) @ w, arguments, sums=3)


def convolution(draw: random.Random, size: int) -> Program:
    rank, groups = draw.randint(1, 2), draw.choice([1, 1, 1, 2])
    taps, strides = ([draw.choice(choices) for _ in range(rank)] for choices in ([1, 3, 3, 5], [1, 1, 2]))
    inputs, outputs = draw.choice([1, 3, 16, 40, 600]), draw.choice([1, 4, 17, 32])
    batch, *places = _sizes(draw, 1 + rank, size // (4 * groups * max(inputs, outputs)) + 1)
    sizes = dict(zip("NCIOHW", [batch, groups * inputs, inputs, groups * outputs, *places], strict=False))
    space = "HW"[:rank]
    image, kernel = draw.choice([(f"N{space}C", f"{space}IO"), (f"NC{space}", f"OI{space}")])
    arguments = [
        tuple(sizes[c] for c in image),
        tuple(taps[space.index(c)] if c in space else sizes[c] for c in kernel),
    ]
    numbers = image, kernel, image

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=numbers, feature_group_count=groups)

    return Program(convolve, arguments)


def window(draw: random.Random, size: int) -> Program:
    """Its gradient takes a step for each tap at each element, so both are few."""
    dims = _sizes(draw, rank := draw.randint(1, 3), size // 32)
    sizes = list(map(min, dims, _sizes(draw, rank, draw.choice([9, 300, 3000]))))
    strides = [max(1, n // draw.randint(1, 2)) for n in sizes]
    return Program(lambda x: lax.reduce_window(x, np.zeros((), x.dtype), lax.add, sizes, strides, "SAME"), [(*dims,)])


def running_sum(draw: random.Random, size: int) -> Program:
    dims = tuple(_sizes(draw, draw.randint(1, 3), size))
    axis, reverse = draw.randrange(len(dims)), draw.random() < 0.3
    return Program(lambda x, y: lax.cumsum(x * y, axis, reverse), [dims, dims], sums=2)


def norm(draw: random.Random, size: int) -> Program:
    rank = draw.randint(2, 3)
    dims = tuple(n + 3 for n in _sizes(draw, rank, size // 4))
    axes = tuple(draw.sample(range(rank), draw.randint(1, rank - 1)))

    def standardised(x: jax.Array, gain: jax.Array) -> jax.Array:
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1) * gain

    function = draw.choice([standardised, lambda x, gain: jax.nn.softmax(x * gain, axes)])
    return Program(function, [dims, dims[-1:]], sums=4, cancels=True)


def attention(draw: random.Random, size: int) -> Program:
    heads, queries, keys = (n + 1 for n in _sizes(draw, 3, size // 16))
    width = draw.choice([4, 8, 24])
    arguments: list[Dims] = [(heads, length, width) for length in (queries, keys, keys)]
    return Program(lambda q, k, v: jax.nn.softmax(q @ k.mT / width) @ v, arguments, sums=4, cancels=True)


def scatter(draw: random.Random, size: int) -> Program:
    count, width = _sizes(draw, 2, size // draw.choice([2, 2, 200]) + 1)
    rows = max(1, size // width // draw.choice([1, 10, 1000]))
    places = np.random.default_rng(draw.getrandbits(32)).integers(0, draw.choice([rows + 1, min(rows, 50)]), count)
    meeting = int(np.bincount(places).max())
    return Program(lambda x, new: x.at[np.int32(places)].add(new), [(rows, width), (count, width)], collisions=meeting)


def recurrence(draw: random.Random, size: int) -> Program:
    steps, width = draw.randint(9, 20), draw.randint(2, 80)
    batch = size // (8 * steps * width) + 1

    def run(inputs: jax.Array, w: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (y := jnp.tanh(h @ w / width - x), y), inputs[0], inputs)[1]

    return Program(run, [(steps, batch, width), (width, width)], sums=4, cancels=True)


FAMILIES = [reduction, dot, dot, layers, convolution, window, running_sum, norm, attention, scatter, recurrence]


def with_gradients(program: Program) -> Program:
    """Also the gradients, for weights on the results that are further arguments."""
    count = len(program.arguments)
    results = jax.eval_shape(program.function, *(jax.ShapeDtypeStruct(dims, np.float32) for dims in program.arguments))
    leaves, tree = jax.tree.flatten(results)

    def both(*arguments: jax.Array) -> Any:
        values, pull_back = jax.vjp(program.function, *arguments[:count])
        return values, pull_back(tree.unflatten(arguments[count:]))

    return program._replace(function=both, arguments=[*program.arguments, *(x.shape for x in leaves)])
