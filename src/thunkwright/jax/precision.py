"""`jax.default_matmul_precision`, which leaves no trace in a program that tells it from no setting at all."""

from typing import Any

import jax

from thunkwright.options import Options
from thunkwright.target import find_target


def asked_for(options: Options) -> dict[str, Any]:
    """The options that JAX's present setting adds. It allows bf16, so that is only taken where it is faster."""
    is_allowed = jax.config.jax_default_matmul_precision == "bfloat16" and options.backend == "cpu"
    return {"matmul_precision": "bfloat16"} if is_allowed and find_target(options.cpu).has_bf16_dots else {}
