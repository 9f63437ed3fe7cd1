"""XLA:CPU as the other side of `thunkwright bench`."""

import time
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib import _jax, xla_client

from thunkwright import text
from thunkwright.cli.timing import WARM_UP, Contender
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.text.reader import is_stablehlo


def contender(source: str, module: Module, arguments: Sequence[Any]) -> Contender:
    jax.config.update("jax_enable_x64", True)
    device = jax.devices("cpu")[0]
    try:
        device.client.compile_and_load(_as_stablehlo(text.parse(WARM_UP)), [device], _jax.CompileOptions())
        program = source.removeprefix("\ufeff") if is_stablehlo(source) else _as_stablehlo(module)
        start = time.perf_counter()
        executable = device.client.compile_and_load(program, [device], _jax.CompileOptions())
        compile_time = time.perf_counter() - start
        placed = [jax.device_put(argument, device) for argument in arguments]
        executable.execute(placed)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"XLA:CPU cannot run this program: {error}", remedy="leave out --against") from None

    def call() -> None:
        for result in executable.execute(placed)[:1]:  # all are ready at the same moment
            result.block_until_ready()

    return Contender("xla", compile_time, call, executable.get_compiled_memory_stats().temp_size_in_bytes)


def _as_stablehlo(module: Module) -> Any:
    module = module.clone()
    module.attributes.pop("input_output_alias", None)  # or XLA takes the arguments away at the first call
    module.attributes.pop("buffer_donor", None)
    proto = xla_client.hlo.hlo_module_from_text(str(module)).as_serialized_hlo_module_proto()
    return _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
