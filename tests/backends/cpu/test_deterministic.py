"""With `deterministic=True`, the bits do not depend on the number of threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunkwright as tw


def sums(x, w):
    places = (jnp.abs(x[:, 0]) * 20).astype(jnp.int32)
    return x.sum(), x.sum(0), x.T @ x, x[0] @ w, jnp.cumsum(x.ravel()), jnp.zeros((64, 96)).at[places].add(x)


def recurrence(x, w):
    def loss(w):
        last, _ = jax.lax.scan(lambda h, row: (jnp.tanh(h @ w[:, :96] / 10 + row), None), x[:32], x.reshape(-1, 32, 96))
        return last.sum()

    return [jax.grad(loss)(w)]


def factorisation(x, w):
    return jnp.linalg.qr(x.reshape(-1, 384)[:700])


def bits(function, **options):
    random = np.random.default_rng(0)
    arguments = random.standard_normal((4096, 96), np.float32), random.standard_normal((96, 4000), np.float32)
    text = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    return [result.tobytes() for result in jax.tree.leaves(tw.compile(text, **options)(*arguments))]


@pytest.mark.parametrize("function", [sums, recurrence, factorisation])
def test_the_bits_are_the_same_on_any_number_of_threads(function):
    alone = bits(function, threads=1, deterministic=True)
    assert [bits(function, threads=threads, deterministic=True) == alone for threads in (2, 37)] == [True, True]


def test_without_it_those_sums_do_differ():
    assert bits(sums, threads=1) != bits(sums, threads=37)
