"""Binary formats and VHLO to text. jaxlib only translates here: our own parsers read what it prints."""

import io

from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def stablehlo_text(bytecode: bytes) -> str:
    with mlir.make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        return str(module.operation.get_asm(enable_debug_info=True))  # locations hold the arguments' names


def unversioned_text(vhlo: str) -> str:
    """VHLO text as StableHLO text. A portable artifact is VHLO's bytecode."""
    bytecode = io.BytesIO()
    with mlir.make_ir_context():
        ir.Module.parse(vhlo).operation.write_bytecode(bytecode)
    return stablehlo_text(bytecode.getvalue())


def hlo_text(proto: bytes) -> str:
    return str(xla_client.XlaComputation(proto).as_hlo_text(print_large_constants=True))
