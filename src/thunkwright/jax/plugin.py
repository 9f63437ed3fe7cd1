"""Makes thunkwright JAX's CPU backend and, if the option `backend` names a GPU's, its CUDA backend too."""

import functools
import os
import re
from typing import Any

import jax

from thunkwright.compiler import GPU_BACKENDS
from thunkwright.errors import OptionError, UnsupportedError
from thunkwright.jax import dlpack, ffi, internals, outlines, pjrt, programs
from thunkwright.options import Options

_MOST_DEVICES = 1024


def register() -> None:
    ffi.install()
    internals.edit_compiled_text(outlines.filled_in)
    internals.reuse_ir_contexts()
    internals.wrap_dlpack_import(dlpack.imported)
    has_gpus = (backend := Options.resolve().backend) in GPU_BACKENDS
    internals.replace_cpu_backend("thunkwright", functools.partial(_start, "cpu" if has_gpus else None))
    if has_gpus:
        internals.replace_gpu_backend("thunkwright", functools.partial(_start_gpus, backend))


def _start(backend: str | None = None) -> Any:
    shape = _device_count(), internals.process_count(), backend
    internals.register_profiler(_plugin(*shape))
    return internals.make_client("thunkwright{}x{}{}".format(*shape).lower(), _plugin(*shape))


def _start_gpus(backend: str) -> Any:
    from thunkwright.backends.gpu.runtime.device import count_gpus  # only a user of GPUs pays for the import

    if internals.process_count() > 1:
        raise UnsupportedError("thunkwright cannot be JAX's GPU backend in several processes", remedy="run one process")
    takes_all = backend == "cuda" and not os.environ.get("THUNKWRIGHT_DEVICES")
    count = count_gpus(backend) if takes_all else _device_count()
    return internals.make_client(f"thunkwright{count}{backend}", _gpu_plugin(backend, count))


@functools.cache
def _gpu_plugin(backend: str, count: int) -> object:
    from thunkwright.jax.pjrt.gpu import GpuClient

    return GpuClient(backend, count, programs.Compiler(backend), internals.stablehlo_version()).capsule


@functools.cache
def _plugin(device_count: int, process_count: int, backend: str | None) -> object:
    topology = pjrt.Topology.of_one_process(device_count)
    if process_count > 1:
        from thunkwright.jax import processes  # only a job of several pays for the import

        topology = processes.join(internals.process_id(), process_count, device_count)
    return pjrt.Client(topology, programs.Compiler(backend), internals.stablehlo_version()).capsule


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
