"""The packed forms of weights, which stay with their buffers."""

import ctypes
import gc
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from support.native import whole_numbers
from support.plugin import on_plugin

from thunkwright.runtime import host
from thunkwright.runtime.core.blocks import Heap

X, W = whole_numbers(50, 256), whole_numbers(512, 256)


def layer(x, w):
    return jnp.maximum(x, 0) @ w.T


def pool_bytes():
    gc.collect()
    return int(host.start()._heap[Heap.words["used"]])


def checked(step, x, w, expected_w=W):
    np.testing.assert_array_equal(step(x, w), np.maximum(np.asarray(x), 0) @ expected_w.T)


@on_plugin
def test_a_form_is_shared_by_programs_and_dies_with_its_buffer():
    step, x, fewer = jax.jit(layer), jnp.asarray(X), jnp.asarray(X[:49])
    empty = pool_bytes()
    w = jnp.asarray(W)
    for rows in x, fewer, x:
        checked(step, rows, w)
        assert 2 * W.nbytes <= pool_bytes() - empty < 3 * W.nbytes
    assert step.lower(x, w).compile().memory_analysis().temp_size_in_bytes >= W.nbytes
    del w
    assert pool_bytes() - empty < W.nbytes


@on_plugin
def test_arrays_that_come_only_once_keep_no_forms():
    step, x, batches = jax.jit(lambda x, w: layer(x, w)), jnp.asarray(X), [jnp.asarray(W + k) for k in range(6)]
    before = pool_bytes()
    for k in [*range(6)] * 2:
        checked(step, x, batches[k], W + k)
    assert pool_bytes() - before < 2 * W.nbytes


@on_plugin
def test_a_write_through_an_address_that_was_handed_out_is_seen():
    step, x = jax.jit(layer), jnp.asarray(X)
    for address_of in lambda w: np.from_dlpack(w).ctypes.data, lambda w: w.unsafe_buffer_pointer():
        w = jnp.asarray(W)
        for _ in range(3):
            checked(step, x, w)
        ctypes.memset(address_of(w), 0, W.nbytes)
        checked(step, x, w, 0 * W)


@on_plugin
def test_a_write_to_lent_memory_is_seen():
    step, lent = jax.jit(layer), W.copy()
    w = jnp.from_dlpack(lent)
    for _ in range(3):
        checked(step, X, w, lent)
        lent *= -1


@on_plugin
def test_an_array_that_is_updated_in_place_is_packed_again():
    step, negated, w = jax.jit(layer), jax.jit(jnp.negative, donate_argnums=0), jnp.asarray(W)
    for sign in 1, -1, 1:
        checked(step, X, w, sign * W)
        checked(step, X, w, sign * W)
        w = negated(w)


@on_plugin
def test_weights_that_are_being_trained_keep_no_forms():
    step, x, w = jax.jit(jax.grad(lambda w, x: layer(x, w).sum() ** 2)), jnp.asarray(X), jnp.asarray(W)
    before = pool_bytes()
    step(w, x).block_until_ready()
    assert pool_bytes() - before < W.nbytes


@on_plugin
def test_an_empty_list_of_weights_turns_forms_off():
    x, w = jnp.asarray(X), jnp.asarray(W)
    before = pool_bytes()
    with mock.patch.dict(os.environ, THUNKWRIGHT_OPTIONS="weights="):
        checked(jax.jit(lambda x, w: layer(x, w)), x, w)
    assert pool_bytes() - before < W.nbytes
