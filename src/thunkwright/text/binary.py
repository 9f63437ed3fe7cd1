"""Binary formats to text. jaxlib only translates here: our own parsers read what it prints."""

from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir.dialects import stablehlo


def stablehlo_text(bytecode: bytes) -> str:
    with mlir.make_ir_context() as context:
        return str(stablehlo.deserialize_portable_artifact(context, bytecode))


def hlo_text(proto: bytes) -> str:
    return str(xla_client.XlaComputation(proto).as_hlo_text(print_large_constants=True))
