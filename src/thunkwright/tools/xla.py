"""XLA, to be compared with. Importing this imports JAX, which is optional, and turns on its 64-bit types."""

import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import _jax, xla_client

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module, ops
from thunkwright.ir.dtypes import F32
from thunkwright.passes import Pipeline, inline_calls
from thunkwright.passes.expand.asynchronous import expand_fusions
from thunkwright.runtime.arguments import Array

jax.config.update("jax_enable_x64", True)


class Compiled:
    """A module, or StableHLO text, on flat `arguments`. It has run once, and `results` is what that gave."""

    def __init__(
        self,
        program: Module | str,
        arguments: Sequence[Array],
        flags: Mapping[str, Any] | None = None,
        on_gpu: bool = False,
    ) -> None:
        device, options = _gpu() if on_gpu else _device(), _jax.CompileOptions()
        options.env_option_overrides = list((flags or {}).items())
        try:
            text = program if isinstance(program, str) else _as_stablehlo(program)
            start = time.perf_counter()
            self._executable = device.client.compile_and_load(text, [device], options)
            self.compile_time = time.perf_counter() - start
            self._arguments = [jax.device_put(argument, device) for argument in arguments]
            self.results = [np.asarray(result) for result in self._executable.execute(self._arguments)]
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(
                f"XLA:{device.platform.upper()} cannot run this program: {error}", remedy="leave out --against xla"
            ) from None

    def __call__(self) -> None:
        for result in self._executable.execute(self._arguments)[:1]:  # all are ready at the same moment
            result.block_until_ready()

    @property
    def temp_bytes(self) -> int:
        return int(self._executable.get_compiled_memory_stats().temp_size_in_bytes)


@functools.cache
def _device() -> Any:
    """Of a client of its own, since JAX's `cpu` platform may be thunkwright."""
    return xla_client.make_cpu_client().devices()[0]


def _gpu() -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the card's memory
    remedy = "pip install 'jax[cuda13]', and unset JAX_PLATFORMS"
    try:
        device = jax.devices("cuda")[0]
    except RuntimeError as error:
        raise UnsupportedError(f"XLA's GPU back end cannot start: {error}", remedy=remedy) from None
    if "thunkwright" in device.client.platform_version:
        raise UnsupportedError("JAX's GPU backend is thunkwright, and not XLA", remedy=remedy)
    return device


def without_tf32(module: Module) -> Module:
    """A copy whose products ask for the highest precision, since a GPU's XLA rounds any other to TF32."""
    module = module.clone()
    for instr in module.instructions():
        is_product = isinstance(instr.op, ops.Dot | ops.Convolution) and "algorithm" not in instr.attributes
        if is_product and instr.operands[0].shape.dtype.real is F32:
            instr.attributes = {**instr.attributes, "operand_precision": "{highest,highest}"}
    return module


def _as_stablehlo(module: Module) -> Any:
    module = module.clone()
    if any(isinstance(instr.op, ops.Fusion) for instr in module.instructions()):
        Pipeline("for_xla", [expand_fusions, inline_calls]).run(module)  # it aborts on those in its own dumps
    module.attributes.pop("input_output_alias", None)  # or XLA takes the arguments away at the first call
    module.attributes.pop("buffer_donor", None)
    proto = xla_client.hlo.hlo_module_from_text(str(module)).as_serialized_hlo_module_proto()
    return _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
