"""Small programs take a shorter way from JAX's artifact to ours."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.plugin import on_plugin, xla_device

from thunkwright.errors import UnsupportedError
from thunkwright.jax import internals, translation

ODD_NAN = np.uint32(0xFFC01234).view(np.float32)
PROGRAMS = {
    "constant": lambda x: jnp.where(x > 2, x, np.array([ODD_NAN, -0.0, np.inf], np.float32)),
    "tuple": lambda x: (x.argmax(0), jnp.sort(-x), x[1, 1] > 0),
    "loop": lambda x: jax.lax.scan(lambda total, row: (total + row, total), x[0], x),
    "nothing": lambda x: (),
}


def at_once():
    """A process would send its first few programs the long way."""
    return mock.patch.object(translation, "_WORTH_IMPORTING_THE_READER", 0)


@pytest.mark.parametrize("name", PROGRAMS)
@on_plugin
def test_a_small_program_gives_xlas_bits_without_its_converter(name):
    x, function = np.arange(6, dtype=np.float32).reshape(2, 3), jax.jit(PROGRAMS[name])
    with at_once(), mock.patch.object(internals, "module_from_artifact", side_effect=AssertionError):
        got = jax.tree.leaves(function(x))
    expected = jax.tree.leaves(function(jax.device_put(x, xla_device())))
    assert [np.asarray(array).tobytes() for array in got] == [np.asarray(array).tobytes() for array in expected]


@on_plugin
def test_an_error_in_a_small_program_names_the_python_line():
    def refuse(module, *others):
        sine = next(x for x in module.instructions() if x.op.opcode == "sine")
        raise UnsupportedError("no sines today", location=sine.location)

    def model(x):
        return jnp.sin(x * 11)

    with (
        at_once(),
        mock.patch("thunkwright.compiler.cpu.lower", refuse),
        pytest.raises(jax.errors.JaxRuntimeError) as caught,
    ):
        jax.jit(model)(1.0)
    assert f"test_eager.py:{model.__code__.co_firstlineno + 1}:" in str(caught.value)
