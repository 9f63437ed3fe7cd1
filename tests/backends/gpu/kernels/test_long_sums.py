"""Sums of equal terms, which round the worst. Added one after another, each would be off by about 1e-3."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu_libraries import traced

import thunkwright as tw

COUNT = 200_000
CASES = {
    "rows": (lambda x: x.sum(1), (2, COUNT)),
    "columns": (lambda x: x.sum(0), (COUNT, 3)),
    "dot": (lambda x: x.T @ jnp.ones_like(x), (COUNT, 2)),
    "running": (lambda x: jnp.cumsum(x)[-1], (COUNT,)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_does_not_grow_with_the_length(name, gpu_backend):
    function, dims = CASES[name]
    total = tw.compile(traced(function, dims), gpu_backend, gpu_libraries="none")(x := np.full(dims, 0.1, np.float32))
    np.testing.assert_allclose(total, COUNT * float(x.flat[0]), 1e-5)
