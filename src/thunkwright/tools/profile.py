"""Where the time of a program goes."""

import functools
from typing import Any

from thunkwright.compiler.profiling import call_on_every_device, profile_calls
from thunkwright.debugging.profile import Profile
from thunkwright.ir import Module

__all__ = ["Profile", "profile"]


def profile(program: Module | str, /, *arguments: Any, seconds: float = 1.0, **options: Any) -> Profile:
    """Compile a program and call it for about `seconds`. Print the result to see where the time went.

    Every device is given the same `arguments`. `options` are those of `thunkwright.compile`.
    """
    return profile_calls(program, functools.partial(call_on_every_device, arguments), seconds, **options)
