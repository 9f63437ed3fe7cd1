"""Handlers that are registered for the CPU with `jax.ffi`. Each test also runs on JAX's CPU backend."""

import ctypes
import functools

import jax
import numpy as np
import pytest
from support.plugin import on_plugin

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def _words(address):
    return (ctypes.c_int64 * 32).from_address(address)


def _floats(buffer):
    return np.ctypeslib.as_array((ctypes.c_float * MATRIX.size).from_address(_words(buffer)[3]))


@_Function
def _add_steps(frame_address):
    """Adds `step` times its place in memory to each element, as a handler in C would."""
    frame = _words(frame_address)
    if frame[1]:  # XLA asks for the version when it registers a handler
        _words(_words(frame[1])[3])[3] = 3 << 32
        return 0
    step = ctypes.c_float.from_address(_words(_words(frame[20])[0])[1]).value
    if step < 0:
        message = ctypes.create_string_buffer(b"the step is negative")
        arguments = (ctypes.c_int64 * 4)(28, 0, ctypes.addressof(message), 3)
        return _Function(_words(frame[2])[6])(ctypes.addressof(arguments))
    _floats(_words(frame[14])[0])[:] = _floats(_words(frame[9])[0]) + step * np.arange(MATRIX.size)
    return 0


@functools.cache
def _target():
    jax.devices()
    jax.ffi.register_ffi_target("add_steps", jax.ffi.pycapsule(_add_steps))
    return "add_steps"


@pytest.mark.parametrize(
    "form", [{}, {"input_layouts": [(1, 0)]}, {"output_layouts": (1, 0)}, {"input_output_aliases": {0: 0}}]
)
@on_plugin
def test_a_handler_gets_its_layouts_aliases_and_attributes(form):
    call = functools.partial(jax.ffi.ffi_call(_target(), jax.typeof(MATRIX), **form), step=np.float32(10))
    ours, theirs = (call(jax.device_put(MATRIX, jax.devices(name)[0])) for name in ("thunkwright", "cpu"))
    np.testing.assert_array_equal(ours, theirs)
    assert ours.tolist()[1][2] == 55


@on_plugin
def test_a_handlers_error_reaches_the_caller():
    with pytest.raises(jax.errors.JaxRuntimeError, match="add_steps failed: the step is negative"):
        jax.ffi.ffi_call(_target(), jax.typeof(MATRIX))(MATRIX, step=np.float32(-1)).block_until_ready()


@on_plugin
def test_jaxlibs_own_sparse_product():
    from jax.experimental import sparse

    matrix = sparse.BCSR((np.float32([2, 3]), np.int32([1, 0]), np.int32([0, 1, 2])), shape=(2, 2))
    np.testing.assert_array_equal(jax.jit(lambda m, x: m @ x)(matrix, MATRIX), [[0, 2], [3, 0]] @ MATRIX)
