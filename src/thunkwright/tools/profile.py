"""Where the time of a program goes."""

from typing import Any

from thunkwright.compiler.profiling import is_one_rank, profile_calls
from thunkwright.debugging.profile import Profile
from thunkwright.ir import Module
from thunkwright.runtime.executable import Executable

__all__ = ["Profile", "profile"]


def profile(program: Module | str, /, *arguments: Any, seconds: float = 1.0, **options: Any) -> Profile:
    """Compile a program and call it for about `seconds`. Print the result to see where the time went.

    Every device is given the same `arguments`. `options` are those of `thunkwright.compile`.
    """

    def call(executable: Executable) -> object:
        if executable.devices == 1 or is_one_rank(executable):
            return executable(*arguments)
        return executable.run_replicated([arguments] * executable.devices)

    return profile_calls(program, call, seconds, **options)
