"""Growing a program from a seed: steps, under `grad`, `vmap`, `scan` and `while`."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from benchmarks.speed_fuzzer.steps import STEPS

Body = Callable[[Array], Array]
Key = tuple[int, int, tuple[int, ...], str]
_TYPES = [np.float32] * 6 + [np.float64, ml_dtypes.bfloat16]


class _Draw:
    """Tracing a step again repeats its choices. The arrays that it draws are arguments of the program."""

    def __init__(self, seed: int, arguments: dict[Key, Any]) -> None:
        self._seed, self._rng, self._arguments, self._count = seed, random.Random(seed), arguments, 0

    def pick(self, *choices: Any) -> Any:
        return choices[int(self._rng.random() * len(choices))]

    def noise(self, like: Any, *dims: int) -> Array:
        return self._argument(dims, like.dtype, lambda rng: rng.normal(size=dims))

    def indices(self, limit: int, *dims: int) -> Array:
        return self._argument(dims, np.dtype(np.int32), lambda rng: rng.integers(limit, size=dims))

    def _argument(self, dims: tuple[int, ...], dtype: Any, make: Callable[[np.random.Generator], Any]) -> Array:
        self._count += 1
        if (key := (self._seed, self._count, dims, dtype.name)) not in self._arguments:
            self._arguments[key] = np.asarray(make(np.random.default_rng(key[:2]))).astype(dtype)
        return jnp.asarray(self._arguments[key])


def _like(result: Array, x: Array) -> Array:
    """`result`, repeated or cut to the shape of `x`, so that a loop can carry it."""
    if result.shape == x.shape:
        return result
    return result.T if result.shape == x.shape[::-1] else jnp.resize(result, x.shape)


def _in_pieces(d: _Draw, x: Array) -> Array:
    """Matrices of a few rows, as many as there are rows for."""
    rows = min(d.pick(1, 4, 16, 50), len(x))
    return x[: len(x) // rows * rows].reshape(-1, rows, x.shape[1])


def _joined(pieces: Array) -> Array:
    return pieces.reshape(-1, pieces.shape[-1])


def grad(d: _Draw, body: Body, x: Array) -> Array:
    return jax.grad(lambda y: (body(y) ** 2).sum())(x)


def vmap(d: _Draw, body: Body, x: Array) -> Array:
    axis = d.pick(0, 0, 1)
    return _joined(jax.vmap(body, axis)(_in_pieces(d, x).swapaxes(0, axis)))


def scan(d: _Draw, body: Body, x: Array) -> Array:
    def turn(carried: Array, piece: Array) -> tuple[Array, Array]:
        result = body(carried + piece)
        return jnp.tanh(_like(result, piece)), result

    pieces = _in_pieces(d, x)
    return _joined(lax.scan(turn, pieces[0], pieces, reverse=d.pick(False, True))[1])


def fill(d: _Draw, body: Body, x: Array) -> Array:
    """Each turn reads a piece of a table and writes another, perhaps only if a test holds."""
    pieces, how, is_guarded = _in_pieces(d, x), d.pick("set", "add"), d.pick(False, True)
    sources = d.indices(len(pieces), len(pieces)) if d.pick(False, True) else None

    def turn(i: Array, table: Array) -> Array:
        piece = table[i - 1 if sources is None else sources[i]]
        changed = getattr(table.at[i], how)(jnp.tanh(_like(body(piece), piece)))
        return jnp.where(piece[0, 0] > 0, changed, table) if is_guarded else changed

    return _joined(lax.fori_loop(0, len(pieces), turn, pieces))


def repeat(d: _Draw, body: Body, x: Array) -> Array:
    return lax.fori_loop(0, d.pick(3, 12), lambda _, y: jnp.tanh(_like(body(y), y)), x)


def settle(d: _Draw, body: Body, x: Array) -> Array:
    """A `while` whose trip count depends on the data."""
    turns = 4 + 4 * (x[0, 0] > 0)
    return lax.while_loop(lambda s: s[0] < turns, lambda s: (s[0] + 1, jnp.tanh(_like(body(s[1]), x))), (0, x))[1]


def branch(d: _Draw, body: Body, x: Array) -> Array:
    return lax.cond(x[0, 0] > -1, lambda y: _like(body(y), y), jnp.negative, x)


_WRAPPERS = [grad, grad, grad, vmap, vmap, scan, scan, fill, repeat, settle, branch]
_LOOPS = (scan, fill, repeat, settle)


@dataclass(frozen=True)
class _Node:
    function: Callable[..., Array]
    seed: int
    inside: "Sequence[_Node]" = ()

    def __str__(self) -> str:
        return self.function.__name__ + (f"({', '.join(map(str, self.inside))})" if self.inside else "")


def _grow(rng: random.Random, around: tuple[Callable[..., Array], ...]) -> list[_Node]:
    """No `while` has a gradient, and loops do not nest, which would take too long."""
    barred = {*around, *(_LOOPS if set(around) & set(_LOOPS) else ()), *([settle] if grad in around else ())}
    nodes = []
    for _ in range(rng.randint(1, 2 if around else 3)):
        wrapper = rng.choice(_WRAPPERS)
        if len(around) < 2 and wrapper not in barred and rng.random() < 0.35:
            nodes.append(_Node(wrapper, rng.getrandbits(32), _grow(rng, (*around, wrapper))))
        else:
            nodes.append(_Node(rng.choice(STEPS), rng.getrandbits(32)))
    return nodes


def _apply(nodes: Sequence[_Node], arguments: dict[Key, Any], x: Array) -> Array:
    for node in nodes:
        inside = [lambda y, node=node: _apply(node.inside, arguments, y)] if node.inside else []
        x = node.function(_Draw(node.seed, arguments), *inside, x).astype(x.dtype)
    return x


class Program:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self._seed, self._nodes = seed, _grow(rng, ())
        self.dtype = np.dtype(rng.choice(_TYPES))
        self._columns = rng.choice([1, 2, 3, 8, 17, 32, 50, 64, 128, 300, 512])
        self._rows = max(4, round(math.exp(rng.uniform(math.log(1e3), math.log(5e4))) / self._columns))

    def __str__(self) -> str:
        return f"{self.dtype}[{self._rows},{self._columns}] {', '.join(map(str, self._nodes))}"

    def build(self, scale: int = 1, copies: int = 1) -> tuple[Callable[..., Any], list[np.ndarray]]:
        """A function and its arguments, with `scale` times the rows. It does its work on `copies` inputs."""
        found: dict[Key, Any] = {}

        def whole(arguments: dict[Key, Any]) -> list[Array]:
            draw = _Draw(self._seed, arguments)
            inputs = [draw.noise(np.empty(0, self.dtype), self._rows * scale, self._columns) for _ in range(copies)]
            return [_apply(self._nodes, arguments, x) for x in inputs]

        jax.eval_shape(lambda: whole(found))
        return lambda *given: whole(dict(zip(found, given, strict=True))), list(found.values())
