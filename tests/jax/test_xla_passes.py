import jax
import jax.numpy as jnp
import numpy as np
import pytest

from thunkwright import Error
from thunkwright.ir import ops
from thunkwright.jax import register_xla_pass
from thunkwright.passes import Pipeline, Rules, dce

MATRIX = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)

sine_to_cosine = Rules("sine_to_cosine")
sine_to_cosine.rule(ops.Sin)(lambda b, sine: b.add(ops.Cos(), *sine.operands, shape=sine.shape))


def _run(activation):
    def loss(w):
        return jax.lax.fori_loop(0, 3, lambda _, x: activation(x @ w), w).sum(0)

    return jax.jit(loss)(MATRIX)


@pytest.mark.parametrize("after_scheduling", [False, True])
def test_a_pipeline_edits_what_xla_compiles_until_it_is_undone(after_scheduling):
    sines, cosines = _run(jnp.sin), _run(jnp.cos)
    undo = register_xla_pass(Pipeline("edit", [sine_to_cosine, dce]), "cse", after_scheduling=after_scheduling)
    try:
        np.testing.assert_allclose(_run(jnp.sin), cosines, rtol=1e-6)
    finally:
        undo()
    np.testing.assert_array_equal(_run(jnp.sin), sines)


def test_a_pass_that_fails_fails_the_compile():
    def broken(module):
        raise ValueError("out of order")

    undo = register_xla_pass(broken)
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match="out of order"):
            _run(jnp.sin)
    finally:
        undo()


def test_an_unknown_pass_is_refused_at_once():
    with pytest.raises(Error, match="no pass named"):
        register_xla_pass("nonesuch")
