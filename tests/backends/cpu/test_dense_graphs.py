"""Integer graphs in which nearly every value can meet every other, so that fusion finds large groups."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.native import agrees, whole_numbers

from fuzz.plans import arbitrary_plans


def grow(draw, values, count):
    """Every value has the dimensions (b, n, n)."""
    b, n, _ = values[0].shape
    for _ in range(count):
        x, y = (draw.choice(values[-4:] if draw.random() < 0.7 else values) for _ in range(2))
        axis, k = draw.randrange(3), draw.randrange(1, n)
        places = jnp.abs(y[0, :, 0]) % (n + 1)
        choices = {
            "add": lambda x=x, y=y: x + y,
            "multiply": lambda x=x, y=y: x * y + 1,
            "choose": lambda x=x, y=y: jnp.where(x > y, x // 3, y - x),
            "sum": lambda x=x, y=y, axis=axis: y + x.sum(axis, keepdims=True),
            "extreme": lambda x=x, axis=axis: x - x.max((axis, 2) if axis < 2 else 2, keepdims=True),
            "transpose": lambda x=x: x.swapaxes(1, 2),
            "reshape": lambda x=x: x.reshape(n, b * n).T.reshape(b, n, n),
            "dot": lambda x=x, y=y: x @ y,
            "shared dot": lambda x=x, y=y: x @ y[0].T,
            "gradient dot": lambda x=x, y=y: x + jnp.einsum("bki,bkj->ij", x, y),
            "roll": lambda x=x, k=k, axis=axis: jnp.roll(x, k, axis),
            "join": lambda x=x, y=y, k=k: jnp.concatenate([x[..., :k], y[..., k:] * 2], 2),
            "update": lambda x=x, y=y, at=places: lax.dynamic_update_slice(x, y[:, :2] + 1, (0, at[0], 0)),
            "gather": lambda x=x, at=places: x.at[:, at].get(mode="clip"),
            "scatter": lambda x=x, y=y, at=places: x.at[:, at].add(y),
            "running": lambda x=x, axis=axis: jnp.cumsum(x, axis),
            "window": lambda x=x: lax.reduce_window(x, 0, lax.add, (1, 2, 3), (1, 1, 1), "SAME"),
            "convolve": lambda x=x, y=y: lax.conv(x, jnp.stack([y[0], y[-1]], 2), (1,), "SAME"),
        }
        values.append(choices[draw.choice(list(choices))]())
    return values


def check_seed(seed, **options):
    draw = random.Random(seed)
    side = draw.choice([5, 16, 19, 33, 70])
    dims = draw.choice([1, 2, 5]), side, side

    def step(*state):
        values = grow(draw, list(state), draw.randrange(3, 14))
        return values[-1], draw.choice(values)

    def graph(*state):
        if seed % 3 == 0:
            return lax.fori_loop(0, 9, lambda _, state: step(*state), state)
        return lax.cond(state[0].sum() > 0, step, step, *state) if seed % 7 == 0 else step(*state)

    arguments = [whole_numbers(*dims, dtype=np.int32, seed=number) for number in (seed, seed + 1)]
    with arbitrary_plans(seed):
        agrees(graph, *arguments, guard_pages=True, donate=[0][: seed % 2], **options)


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_gives_the_interpreters_result(seed):
    check_seed(seed)
