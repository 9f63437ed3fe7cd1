"""XLA's partitioner turns a program over whole arrays into one device's. It is only to be had from a compile's dump."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import jax
from jax.extend import xla

from thunkwright.errors import UnsupportedError
from thunkwright.jax import internals
from thunkwright.jax.pjrt import protos

_PASS = "spmd-partitioning"
_MODULE = 1  # the field of an HloProto
_NAME = 1  # of an HloModuleProto
_numbers = itertools.count()


def partition(code: bytes, serialized_options: bytes) -> bytes:
    """An HloModuleProto with the shardings of its parameters and results."""
    options, marker = internals.parse_options(serialized_options), f"thunkwright_partitioning_{next(_numbers)}"
    module, name = internals.renamed_artifact(code, marker)
    debug = options.executable_build_options.debug_options

    def stop_before_code_generation(proto: bytes) -> None:
        if protos.values(proto, _NAME) == [marker.encode()]:  # other threads' compiles come here too
            raise RuntimeError(marker)

    with tempfile.TemporaryDirectory(prefix="thunkwright") as folder, contextlib.ExitStack() as stack:
        debug.xla_dump_to, debug.xla_dump_hlo_pass_re, debug.xla_dump_hlo_module_re = folder, _PASS, marker
        debug.xla_dump_hlo_as_proto, debug.xla_dump_hlo_as_text = True, False
        xla.register_hlo_module_transformation(stop_before_code_generation, name=marker, platforms="cpu")
        stack.callback(xla.clear_hlo_module_transformation, marker, platforms="cpu")
        failure = "it wrote no dump"
        try:
            internals.compile_with_xla(module, options)
        except jax.errors.JaxRuntimeError as error:
            failure = str(error)
        if not (dumps := sorted(Path(folder).glob(f"*after_{_PASS}*.hlo.pb"))):
            raise UnsupportedError(f"XLA cannot partition this program: {failure}")
        return protos.with_field(protos.values(dumps[-1].read_bytes(), _MODULE)[0], _NAME, name.encode())
