"""XLA:CPU as a second oracle, with its value-changing optimisations off."""

import jax
import numpy as np
from jaxlib import _hlo, _jax

jax.config.update("jax_enable_x64", True)


class Refused(Exception):
    """XLA cannot run the module, which says nothing about us."""


def run(text: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    device, options = jax.devices("cpu")[0], _jax.CompileOptions()
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),
        ("xla_backend_optimization_level", 0),
        ("xla_cpu_enable_fast_min_max", False),
        ("xla_disable_hlo_passes", "algsimp,fusion,constant_folding,simplify-fp-conversions"),
    ]
    computation = _hlo.XlaComputation(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    try:
        executable = device.client.compile_and_load(
            _jax.mlir.xla_computation_to_mlir_module(computation), [device], options
        )
        return [np.asarray(x) for x in executable.execute([jax.device_put(x, device) for x in arguments])]
    except RuntimeError as error:
        raise Refused(str(error)) from error
