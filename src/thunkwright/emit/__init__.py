"""The thunk emitter."""

from thunkwright.emit.thunks import Call, Emitter, emit_program

__all__ = ["Call", "Emitter", "emit_program"]
