"""Scatters whose places and values are computed a run at a time, against the interpreter."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.native import agrees, as_hlo, whole_numbers

from thunkwright import compiler


def places(*dims, limit, seed=0):
    """Some count from the end, and some fit nowhere."""
    return np.random.default_rng(seed).integers(-limit - 2, limit + 2, dims, np.int32)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [33, 512, 640, 20_001])
@pytest.mark.parametrize("window", [(), (4,)])
def test_computed_updates_at_computed_places(count, window, threads):
    def add(table, k, v):
        return table.at[k[:, 0], k[:, 1]].add(v * v + 1)

    operands = whole_numbers(9, 11, *window), places(count, 2, limit=11), whole_numbers(count, *window)
    agrees(add, *operands, threads=threads, guard_pages=True)


@pytest.mark.parametrize("dims", [(1100,), (3, 700), (50, 13)])
def test_the_last_update_to_a_place_wins(dims):
    values = np.arange(np.prod(dims), dtype=np.float32).reshape(dims)
    agrees(lambda x, k, v: x.at[k].set(-v), whole_numbers(400), places(*dims, limit=400), values, guard_pages=True)


@pytest.mark.parametrize("count", [256, 259, 4613])
@pytest.mark.parametrize("is_computed", [False, True])
def test_sorted_updates_are_each_taken_once_in_a_sum_and_in_order_otherwise(count, is_computed):
    def both(x, k, v):
        at, v = x.at[k], v * v if is_computed else v
        return at.add(v, wrap_negative_indices=False), at.set(v, wrap_negative_indices=False)

    agrees(both, whole_numbers(40, 2), np.sort(places(count, limit=40)), whole_numbers(count, 2), guard_pages=True)


def test_columns_share_their_places():
    operands = whole_numbers(5, 40), places(90, limit=40), whole_numbers(5, 90)
    agrees(lambda x, k, v: x.at[:, k].max(v * 2), *operands, guard_pages=True)


def test_a_costly_update_is_computed_outside_the_ordered_loop():
    text = as_hlo(lambda x, k, v: x.at[k].add(jnp.tanh(v)), whole_numbers(9), places(99, limit=9), whole_numbers(99))
    [applying] = [nest for nest in compiler.emit(text, "loops").split("for i0") if " if %" in nest]
    assert "tanh" not in applying
