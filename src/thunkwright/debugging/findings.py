"""What the check says about a NaN or an infinity."""

from collections.abc import Iterator, Sequence

import numpy as np

from thunkwright.debugging.replay import INFINITY, MOVES, NAN, Kind, Origin, Replay, is_inexact, leaves
from thunkwright.debugging.sites import Site
from thunkwright.debugging.wording import op_label, printable
from thunkwright.errors import Error
from thunkwright.ir import Instr, Module, Shape, dtypes, ops
from thunkwright.runtime.arguments import Array
from thunkwright.text.sources import SourceLines, op_name

_MOST_OPERANDS = 8


class FloatError(Error, FloatingPointError):
    """`check_nan` or `check_inf` found one. `details` are the lines that follow the source."""

    details: Sequence[str] = ()

    def __str__(self) -> str:
        text, help_, remedy = super().__str__().rpartition("\n  help: ") if self.remedy else (super().__str__(), "", "")
        return printable("\n  ".join([text, *self.details]) + help_ + remedy, keeping="\n")


def first_index(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


class Reporter:
    def __init__(self, sources: SourceLines, module: Module) -> None:
        self._sources, self._module = sources, module

    def in_fusion(self, kind: Kind, site: Site, turns: Sequence[int], replay: Replay, origin: Origin) -> FloatError:
        details = list(self._inputs(replay, origin))
        is_elementwise = isinstance(origin.instr.op, ops.Elementwise)
        earlier = kind is NAN and replay.origin(
            INFINITY, origin.instr.operands, origin.element if is_elementwise else ()
        )
        if earlier:
            details += [f"the infinity was made by {self._named(earlier.instr)}:"]
            details += ["  " + line for line in self._inputs(replay, earlier)]
        operands = [leaf for x in origin.instr.operands if is_inexact(x.shape) for leaf in leaves(replay.value(x))]
        met = [x[origin.element] if is_elementwise and x.ndim else x for x in operands]
        return self._error(kind, site, turns, origin, details, [] if earlier else met)

    def in_thunk(self, kind: Kind, site: Site, turns: Sequence[int], inputs: Sequence[Array], bad: Array) -> FloatError:
        """For one that cannot be looked into."""
        details = [f"operand {number} is {_summary(x)}" for number, x in enumerate(inputs[:_MOST_OPERANDS])]
        return self._error(kind, site, turns, Origin(0, site.instr, first_index(bad)), details, inputs)

    def _error(
        self, kind: Kind, site: Site, turns: Sequence[int], origin: Origin, details: list[str], met: Sequence[Array]
    ) -> FloatError:
        instr = origin.instr
        line = self._sources.of(instr)
        location = line and line.location
        is_in_text = instr.location and line and (instr.location.source.name, instr.location.line) == line
        message = f"{op_label(instr)} made {kind.noun}" + (
            f" at {line}" if line and not (location or is_in_text) else ""
        )
        for loop, turn in reversed(list(zip(site.loops, turns, strict=True))):
            message += f", in turn {turn} of the loop at {self._sources.of(loop) or loop.name}"
        error = FloatError(message, location=instr.location if is_in_text else location, cause=kind.cause)
        element = f"element {list(origin.element)} of " * bool(origin.element)
        place = f"in thunk {site.number} ({site.name}) of {self._module.name}"
        shape = instr.shape.map_leaves(lambda leaf: leaf.with_dims(leaf.dims))
        error.details = [f"it is {element}{shape} {op_name(instr) or instr.name}, {place}", *details]
        if kind is NAN and any(_is_float(x) and INFINITY.where(x).any() for x in map(np.asarray, met)):
            error.remedy = "check_inf=fail finds the op that made the infinity"
        return error

    def _inputs(self, replay: Replay, origin: Origin) -> Iterator[str]:
        for number, operand in enumerate(origin.instr.operands[:_MOST_OPERANDS]):
            value = leaves(replay.value(operand))[0]
            in_step = isinstance(origin.instr.op, ops.Elementwise) and value.ndim == len(origin.element)
            shown = _summary(np.asarray(value[origin.element]) if in_step else value)
            while isinstance(operand.op, MOVES) and len(operand.operands) == 1:
                operand = operand.operands[0]
            yield f"operand {number} is {shown}, from {self._named(replay.source(operand))}"

    def _named(self, instr: Instr) -> str:
        while isinstance(instr.op, ops.GetTupleElement | ops.Bitcast | ops.Fusion):
            if isinstance(instr.op, ops.Fusion):
                instr = instr.op.calls.root
            elif isinstance(instr.op, ops.GetTupleElement) and isinstance(whole := instr.operands[0].op, ops.Fusion):
                root = whole.calls.root
                instr = root.operands[instr.op.index] if isinstance(root.op, ops.Tuple) else root
            else:
                instr = instr.operands[0]
        if isinstance(instr.op, ops.Constant):
            return "a constant"
        if isinstance(instr.op, ops.Parameter):
            is_argument = instr.parent is self._module.entry
            return f"argument {instr.op.number} ({instr.name})" if is_argument else "what the loop or branch was given"
        line = self._sources.of(instr)
        return f"{op_label(instr)} at {line}" if line else f"{op_label(instr)} {instr.name}"


def _is_float(array: Array) -> bool:
    return dtypes.from_numpy(array.dtype).real.is_float


def _summary(array: Array) -> str:
    if array.size == 1:
        return str(array.reshape(())[()])
    parts = [str(Shape(dtypes.from_numpy(array.dtype), array.shape))]
    if _is_float(array):
        for kind, word in (NAN, "NaN"), (INFINITY, "infinite"):
            if (bad := kind.where(array)).any():
                parts.append(f"{np.count_nonzero(bad):,} {word}, first at {list(first_index(bad))}")
        finite = array[~(NAN.where(array) | INFINITY.where(array))]
        if finite.size and array.dtype.kind != "c":
            parts.append(f"finite from {finite.min()!s} to {finite.max()!s}")
    return parts[0] + f" ({'; '.join(parts[1:])})" * (len(parts) > 1)
