"""What decides a compile's output, for the key of the disk cache."""

import functools
import hashlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Iterator

import llvmlite
import ml_dtypes
import numpy as np

from thunkwright.codegen.native import installed
from thunkwright.compiler import cache
from thunkwright.ir import Computation, Module, Shape, ops
from thunkwright.options import Options
from thunkwright.support import provenance
from thunkwright.target import Target, find_target


@functools.cache
def _compiler_identity() -> str:
    """It includes our source files, so that an edited checkout never runs code from before the edit."""
    versions = provenance.VERSION, llvmlite.__version__, np.__version__, ml_dtypes.__version__, sys.version
    scipy = importlib.util.find_spec("scipy")  # it decides the size of LAPACK's workspaces, and is slow to import
    return repr((versions, scipy and scipy.origin and os.stat(scipy.origin).st_mtime_ns, provenance.SOURCE_AT_IMPORT))


def _key(target: Target, parts: Iterable[str | cache.Blob]) -> str:
    digest = hashlib.sha256()
    machine = repr(vars(target) | {"features": sorted(target.features)})
    for part in itertools.chain([_compiler_identity(), machine], parts):
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def runtime_key(part: str = "core") -> str:
    return _key(find_target(threads=1), ["runtime", part])


def routine_key(name: str, target: Target) -> str:
    return _key(target, ["routine", name])


def program_key(program: Module | str, options: Options, target: Target) -> str | None:
    """None if the cache is off, or if the compile has to run: it writes dumps or reports, or runs the user's code."""
    hooks = options.passes or options.thunk_passes or options.before_pass or options.after_pass
    runs_users_code = hooks or provenance.has_users_rules
    if not cache.is_on() or options.dump_to or options.report_libraries or runs_users_code:
        return None
    if options.latency_profile:  # the file may have changed
        return None
    if any(name in installed.registered for name in installed.candidates(options)):
        return None
    parts = ["text", program] if isinstance(program, str) else ["module", *_describe(program)]
    return _key(target, [repr(options), *installed.stamps(options), *parts])


def measurement_key(samples: Iterable[str], options: Options, target: Target) -> str:
    return _key(target, ["measurement", repr(options), *installed.stamps(options), *samples])


def _describe(module: Module) -> Iterator[str | cache.Blob]:
    """Unlike its text, this takes no time over large constants and keeps the payloads of NaNs."""
    numbers = {computation: number for number, computation in enumerate(module.computations())}
    shapes: dict[Shape, int] = {}
    for computation in numbers:
        places = {instr: place for place, instr in enumerate(computation.instructions)}
        lines: list[object] = [computation.execution_thread, places[computation.root]]
        for instr in places:
            op = instr.op
            if isinstance(op, ops.Constant):
                yield op.literal.array.reshape(-1).view(np.uint8).data
            inputs = [places[x] for x in instr.operands], [places[x] for x in instr.control_predecessors]
            shape = shapes.setdefault(instr.shape, len(shapes))
            lines.append((instr.name, _op_text(op, numbers), shape, inputs, list(instr.attributes.items())))
        yield repr(lines)
    yield repr((list(shapes), module.is_scheduled, module.attributes))


def _op_text(op: ops.Op, numbers: dict[Computation, int]) -> str:
    if isinstance(op, ops.Constant):
        return op.opcode
    if not op.callee_fields:
        return f"{op.opcode} {op!r}"
    others = {name: value for name, value in vars(op).items() if name not in op.callee_fields}
    return f"{op.opcode} {others} {[numbers[callee] for callee in op.called]}"
