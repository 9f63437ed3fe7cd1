"""A module as HLO text, in the short form, that XLA reads back as the same module."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from thunkwright.ir import dtypes, ops
from thunkwright.ir.graph import Computation, Instr, Module, called_from
from thunkwright.ir.literal_text import write_literal
from thunkwright.ir.shapes import Shape
from thunkwright.ir.spelling import CALLEE_ROLES, WRITERS, fields_of

Named = TypeVar("Named", Instr, Computation)

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]|^(?![A-Za-z_])")
# XLA does not read these as names.
_KEYWORDS = frozenset({
    "ENTRY", "ROOT", "HloModule", "FileNames", "FunctionNames", "FileLocations", "StackFrames", "true", "false", "inf",
    "nan", "maximal", "replicated", "manual", "unknown", "unreduced", "last_tile_dim_replicate", "shard_as",
    "shard_like", "s1", "u1", "buffer", *dtypes.BY_NAME,
}) - {"tuple"}  # fmt: skip


def print_module(module: Module) -> str:
    computations = module.computations()
    attributes = {"is_scheduled": "true"} if module.is_scheduled else {}
    header = "".join(f", {key}={value}" for key, value in (attributes | module.attributes).items())
    printer = Printer(unique_names(computations[::-1]))
    parts = [f"HloModule {_legal(module.name)}{header}", module.preamble]
    parts += ["ENTRY " * (c is module.entry) + printer.computation(c) for c in computations]
    return "\n\n".join(filter(None, parts)) + "\n"


def print_computation(computation: Computation) -> str:
    """One computation, without those that it calls."""
    return Printer(unique_names(called_from([computation])[::-1])).computation(computation)


def _legal(name: str) -> str:
    name = _NOT_IN_A_NAME.sub("_", name)
    if name.startswith("__") and not name.startswith("__xla_"):  # XLA keeps these for itself
        return f"a{name}"
    return f"{name}_" if name in _KEYWORDS else name


def unique_names(items: Sequence[Named]) -> dict[Named, str]:
    """The first to want a name gets it, and the others get a number."""
    wanted = [_legal(item.name) for item in items]
    taken, seen, suffix = set(wanted), set[str](), 0
    names = {}
    for item, name in zip(items, wanted, strict=True):
        if name in seen:
            stem, _, number = name.rpartition(".")
            stem = stem if stem and number.isdigit() else name
            while (name := f"{stem}.{(suffix := suffix + 1)}") in taken:
                pass
        seen.add(name)
        names[item] = name
    return names


def _is_tuple_constant(instr: Instr) -> bool:
    """Whether the text had this tuple and its parts as one constant, and nothing else has come to use the parts."""
    return (
        type(instr.op) is ops.Tuple
        and bool(instr.operands and instr.location)
        and len(set(instr.operands)) == len(instr.operands)
        and all(
            part.location is instr.location
            and len(part.users) == 1
            and not (part.control_predecessors or part.control_successors or part is part.parent.root)
            and (type(part.op) is ops.Constant or _is_tuple_constant(part))
            for part in instr.operands
        )
    )


def _constant_text(instr: Instr) -> str:
    if isinstance(instr.op, ops.Constant):
        return write_literal(instr.op.literal)
    return f"({', '.join(map(_constant_text, instr.operands))})"


class Printer:
    def __init__(self, callees: Mapping[Computation, str]) -> None:
        self.callees = callees
        self.shapes: dict[Shape, str] = {}

    def computation(self, computation: Computation) -> str:
        instrs = computation.instructions
        tuple_constants = {instr for instr in instrs if _is_tuple_constant(instr)}
        parts = {part for instr in tuple_constants for part in instr.operands}
        names = unique_names([instr for instr in instrs if instr not in parts])
        lines = [f"{self.callees[computation]} {{"]
        for instr, name in names.items():
            if instr.shape not in self.shapes:
                self.shapes[instr.shape] = str(instr.shape)
            body = f"constant({_constant_text(instr)})" if instr in tuple_constants else self.application(instr, names)
            line = f"  {'ROOT ' * (instr is computation.root)}{name} = {self.shapes[instr.shape]} {body}"
            if instr.control_predecessors:
                line += f", control-predecessors={{{', '.join(names[x] for x in instr.control_predecessors)}}}"
            for key in sorted(instr.attributes, key="metadata".__eq__):
                line += f", {key}={instr.attributes[key]}"
            lines.append(line)
        thread = computation.execution_thread
        return "\n".join([*lines, "}" if thread == "main" else f'}}, execution_thread="{thread}"'])

    def application(self, instr: Instr, names: Mapping[Instr, str]) -> str:
        """The opcode, the operands and the op's own attributes."""
        op, opcode, inside = instr.op, instr.op.opcode, ", ".join([names[x] for x in instr.operands])
        if isinstance(op, ops.Start):
            op = op.wrapped
        attributes = self._fields(op)
        match op:
            case ops.Parameter(number):
                inside = str(number)
            case ops.Constant():
                inside = _constant_text(instr)
            case ops.ElidedConstant():
                opcode, inside = "constant", "{...}"
            case ops.Compare(total_order=True) if all(x.shape.dtype.is_float for x in instr.operands):
                attributes["type"] = "TOTALORDER"  # old XLA does not know `order=TOTAL`
            case ops.Conditional((yes, no)) if instr.operands and instr.operands[0].shape.dtype is dtypes.PRED:
                attributes = {"true_computation": self.callees[yes], "false_computation": self.callees[no]}
            case ops.Uninterpreted(opcode, roles, callees):
                for role in roles:
                    chosen = tuple(callee for other, callee in zip(roles, callees, strict=True) if other == role)
                    attributes[role] = self._callees(chosen if CALLEE_ROLES[role] else chosen[0])
        return f"{opcode}({inside})" + "".join([f", {key}={value}" for key, value in attributes.items() if value])

    def _fields(self, op: ops.Op) -> dict[str, str]:
        written = {}
        for key, field in fields_of(type(op)).items():
            value = getattr(op, key)
            if value != field.default or isinstance(value, str):  # XLA gives no default to a choice of words
                written[key] = WRITERS[field.syntax](value) if field.syntax else self._callees(value)
        return written

    def _callees(self, value: Computation | tuple[Computation, ...]) -> str:
        if isinstance(value, Computation):
            return self.callees[value]
        return f"{{{', '.join(self.callees[callee] for callee in value)}}}"
