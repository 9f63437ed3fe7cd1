"""XLA:CPU, to be compared with. Importing this imports JAX, which is optional, and turns on its 64-bit types."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import _jax, xla_client

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module, ops
from thunkwright.passes import Pipeline, inline_calls
from thunkwright.passes.expand.asynchronous import expand_fusions
from thunkwright.runtime.arguments import Array

jax.config.update("jax_enable_x64", True)


class Compiled:
    """A module, or StableHLO text, on flat `arguments`. It has run once, and `results` is what that gave."""

    def __init__(
        self, program: Module | str, arguments: Sequence[Array], flags: Mapping[str, Any] | None = None
    ) -> None:
        device, options = _device(), _jax.CompileOptions()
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
                f"XLA:CPU cannot run this program: {error}", remedy="leave out --against xla"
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


def _as_stablehlo(module: Module) -> Any:
    module = module.clone()
    if any(isinstance(instr.op, ops.Fusion) for instr in module.instructions()):
        Pipeline("for_xla", [expand_fusions, inline_calls]).run(module)  # it aborts on those in its own dumps
    module.attributes.pop("input_output_alias", None)  # or XLA takes the arguments away at the first call
    module.attributes.pop("buffer_donor", None)
    proto = xla_client.hlo.hlo_module_from_text(str(module)).as_serialized_hlo_module_proto()
    return _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
