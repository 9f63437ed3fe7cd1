"""The profiler, for a JAX function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunkwright.compiler.profiling import Measurement
from thunkwright.jax.dispatch import jit

if TYPE_CHECKING:
    from thunkwright.debugging.profile import Profile


def profile(fun: Callable[..., Any], /, *args: Any, seconds: float = 1.0, **options: Any) -> "Profile":
    """Compile `fun(*args)` and call it for about `seconds`. Print the result to see which lines take the time.

    `options` are those of `thunkwright.compile`.
    """
    jitted = jit(fun, **options)
    with Measurement(seconds, options) as measurement:
        return measurement.repeat(lambda: jitted(*args))
