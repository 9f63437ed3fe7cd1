"""Handlers that are registered for the CPU with `jax.ffi`, which our kernels call as XLA would."""

from thunkwright.custom_calls import foreign, register_custom_call
from thunkwright.jax.ffi import handlers

_KEEPS_ALIVE = "dce_sink"  # it only stops its operand from being optimised away


def install() -> None:
    """Call it before JAX makes a CPU client of XLA's, which would take the registrations that are waiting."""
    handlers.watch()
    register_custom_call(_KEEPS_ALIVE, lambda *operands: None)
    foreign.provide(foreign.FrontEnd(_has, _open))


def _has(target: str) -> bool:
    if not handlers.find(target):
        return False
    from thunkwright.jax.ffi import sites  # noqa: F401 (it provides the symbols, and only such a program pays for it)

    return True


def _open(call: foreign.ForeignCall) -> foreign.Fill:
    from thunkwright.jax.ffi.sites import OpenSite

    return OpenSite(call)
