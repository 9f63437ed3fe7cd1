"""Makes thunkwright a backend of JAX."""

import os
import re

import jax

from thunkwright import pjrt
from thunkwright.errors import OptionError
from thunkwright.jax import callbacks, ffi, internals, outlines, programs

_MOST_DEVICES = 1024
# The CPU's rules for these refuse algorithms that we can run.
_LOWERED_TO_PLAIN_OPS = (jax.lax.dot_general_p,)


def register() -> None:
    capsule = pjrt.plugin(_device_count(), programs.compile, internals.stablehlo_version())
    ffi.install()
    internals.register_plugin(pjrt.PLATFORM, capsule)
    internals.lower_as_for_cpu(pjrt.PLATFORM, _LOWERED_TO_PLAIN_OPS)
    internals.divert_callbacks(pjrt.PLATFORM, callbacks.compile_with)
    internals.edit_compiled_text(outlines.filled_in)
    internals.reuse_ir_contexts()
    internals.export_dlpack_through_cpu(pjrt.PLATFORM)
    internals.import_dlpack_from_cpu(pjrt.PLATFORM)


def _device_count() -> int:
    """Unless THUNKWRIGHT_DEVICES says, as many as the program asks of JAX's CPU backend."""
    if not (given := os.environ.get("THUNKWRIGHT_DEVICES")):
        if jax.config.jax_num_cpu_devices > 0:
            return int(jax.config.jax_num_cpu_devices)
        flags = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
        return int(flags[-1]) if flags else 1
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", given) or not 1 <= int(given) <= _MOST_DEVICES:
        raise OptionError(f"THUNKWRIGHT_DEVICES cannot be {given!r}", remedy=f"give a number from 1 to {_MOST_DEVICES}")
    return int(given)
