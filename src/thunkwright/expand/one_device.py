"""Runs on one device, in order, what was written for streams and for groups of devices."""

import re
from collections.abc import Sequence

from thunkwright.errors import ShapeError, UnsupportedError
from thunkwright.expand.arrays import zeros
from thunkwright.expand.attributes import read_op
from thunkwright.ir import Builder, Instr, Module, Shape, ops
from thunkwright.ir.dtypes import U32

_COLLECTIVES = (
    "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-broadcast", "collective-permute",
)  # fmt: skip


def expand_fusions(module: Module) -> bool:
    """A fusion of any kind is a call of its body."""
    found = [x for computation in module.computations() for x in computation.callers if type(x.op) is ops.Fusion]
    for instr in found:
        instr.parent.update(instr, op=ops.Call(instr.op.called[0]))
    return bool(found)


def expand_device_ops(module: Module) -> bool:
    """Start/done pairs become their plain op, and collectives of one device become their operands."""
    changed = False
    for computation in module.computations():
        if not any(type(instr.op) is ops.Uninterpreted for instr in computation.callers):
            continue
        for instr in computation.instructions:
            if isinstance(instr.op, ops.Uninterpreted):
                try:
                    replacement = _expand(Builder(computation, instr), instr, instr.op, module)
                except ShapeError as error:
                    error.location = instr.location
                    raise
                if replacement is None or not replacement.shape.compatible(instr.shape):
                    raise UnsupportedError(
                        f"{instr.op.name} (in {instr.name}) cannot be run on one device with no host",
                        location=instr.location,
                        remedy="such a program can still be parsed, printed and rewritten",
                    )
                computation.replace(instr, replacement)
                changed = True
    return changed


def _expand(b: Builder, instr: Instr, op: ops.Uninterpreted, module: Module) -> Instr | None:
    """A start does all the work and keeps the result in its tuple, which may pass through loops to its done."""
    name, operands = op.name, instr.operands
    if name in ("replica-id", "partition-id"):
        count = module.attributes.get("replica_count" if name == "replica-id" else "num_partitions", "1")
        return b.constant(0, U32) if count == "1" else None
    if name in ("domain", "all-reduce-done") or name.endswith("-update"):
        return operands[0] if operands else None
    if name.endswith("-done"):
        started = len(operands) == 1 and len(operands[0].shape.elements) >= 2
        return b.element(operands[0], 0 if name == "copy-done" else 1) if started else None
    if name == "all-reduce-start" or not name.endswith("-start"):
        return _synchronous(b, instr, op, instr.shape, module)
    if len(instr.shape.elements) < 2:
        return None
    inputs, output, *contexts = instr.shape.elements
    if (result := _synchronous(b, instr, op, output, module)) is None:
        return None
    return b.pack([_as(b, operands, inputs), result, *(zeros(b, context) for context in contexts)])


def _synchronous(b: Builder, instr: Instr, op: ops.Uninterpreted, shape: Shape, module: Module) -> Instr | None:
    name = op.name.removesuffix("-start")
    if name in _COLLECTIVES:
        if not _is_alone(instr, module):
            return None
        unsent = instr.attributes.get("source_target_pairs", "").replace(" ", "") == "{}"
        return zeros(b, shape) if unsent else _as(b, instr.operands, shape)
    if name == "async" and op.callees:
        plain: ops.Op = ops.Call(op.callees[0])
    elif name in ops.OPS and ops.OPS[name].arity in (None, len(instr.operands)):
        callees = dict(zip(op.roles, op.callees, strict=True)) | {"called_computations": op.callees}
        plain = read_op(ops.OPS[name], instr.attributes, **callees)
    else:
        return None
    result = b.add(plain, *instr.operands, shape=plain.infer([x.shape for x in instr.operands], shape))
    if isinstance(plain, ops.CustomCall):
        result.attributes = {key: text for key, text in instr.attributes.items() if not hasattr(plain, key)}
    return result


def _as(b: Builder, operands: Sequence[Instr], shape: Shape) -> Instr:
    """The one operand, or else a tuple of them all: whichever has `shape`."""
    return operands[0] if len(operands) == 1 and operands[0].shape.compatible(shape) else b.pack(operands)


def _is_alone(collective: Instr, module: Module) -> bool:
    """Whether the module is for one device, and the collective names no other."""
    if any(module.attributes.get(count, "1") != "1" for count in ("replica_count", "num_partitions")):
        return False
    members = collective.attributes.get("replica_groups") or collective.attributes.get("source_target_pairs", "")
    return re.fullmatch(r"[{}0, ]*|\[1,1\]<=\[1\]", members) is not None
