"""Makes thunkwright JAX's CPU backend."""

import functools
import os
import re
from typing import Any

import jax

from thunkwright.errors import OptionError
from thunkwright.jax import dlpack, ffi, internals, outlines, pjrt, programs

_MOST_DEVICES = 1024


def register() -> None:
    ffi.install()
    internals.edit_compiled_text(outlines.filled_in)
    internals.reuse_ir_contexts()
    internals.wrap_dlpack_import(dlpack.imported)
    internals.replace_cpu_backend("thunkwright", _start)


def _start() -> Any:
    shape = _device_count(), internals.process_count()
    internals.register_profiler(_plugin(*shape))
    return internals.make_client("thunkwright{}x{}".format(*shape), _plugin(*shape))


@functools.cache
def _plugin(device_count: int, process_count: int) -> object:
    topology = pjrt.Topology.of_one_process(device_count)
    if process_count > 1:
        from thunkwright.jax import processes  # only a job of several pays for the import

        topology = processes.join(internals.process_id(), process_count, device_count)
    return pjrt.plugin(topology, programs, internals.stablehlo_version())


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
