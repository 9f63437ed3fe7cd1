"""The module after each pass, kept as the edits that the pass made to its text."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from thunkwright.debugging.report.names import Lineages, Names
from thunkwright.fusion.loops.plan import has_plan
from thunkwright.fusion.reasons import Boundary
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.ir.printer import Printer
from thunkwright.passes.pipeline import START
from thunkwright.passes.records import PassRecord
from thunkwright.scheduling.scheduler import LatencyHidingScheduler

_LARGEST_CONSTANT = 16  # elements
_LONGEST_ATTRIBUTE = 200

Line = tuple[str, str]  # the computation that it is in, and its text


class Edit(NamedTuple):
    keep: int
    drop: int
    add: list[str]


class Version(NamedTuple):
    record: PassRecord
    instructions: int
    edits: list[Edit]
    changes: dict[str, str]  # by the mark of an instruction: "made", "changed" or "removed"


class History:
    """Of one module. The first version is the input, and each other is what one pass left."""

    def __init__(self) -> None:
        self.versions: list[Version] = []
        self.lineages = Lineages()
        # By the bodies of the two fusions, which their copies in an unrolled loop share.
        self.boundaries: dict[tuple[Computation, Computation], list[Boundary]] = {}
        self.orders_before_scheduling: dict[Computation, list[Instr]] = {}
        self._orders: dict[Computation, list[Instr]] = {}
        self._lines: list[Line] = []
        self._definitions: dict[Line, str] = {}  # the mark of the instruction on each line
        self._printed: dict[Instr, tuple[object, str]] = {}
        self._pipelines: set[int] = set()  # the ids of the records that stand for a whole pipeline

    def add(self, module: Module, record: PassRecord) -> None:
        if record.name == START and self.versions:
            self._pipelines.update(earlier.id for earlier in module.pass_records if earlier.end is None)
            return
        for remark in record.remarks:
            if isinstance(remark, Boundary):
                self.boundaries.setdefault((remark.writer.op.called[0], remark.reader.op.called[0]), []).append(remark)
        if record.name == LatencyHidingScheduler.name:
            self.orders_before_scheduling = self._orders
        before = self._definitions
        edits = self.look(module) if record.changed or not self.versions else []
        if edits or record.id not in self._pipelines:
            changes = _changes(before, self._definitions) if edits else {}
            self.versions.append(Version(record, len(self._printed), edits, changes))

    def look(self, module: Module) -> list[Edit]:
        """What has changed since the last look."""
        self.lineages.follow(module)
        self._orders = {computation: computation.instructions for computation in module.computations()}
        before, self._lines = self._lines, list(self._print(module.entry))
        marks = self.lineages.marks
        self._definitions = {(marks[x.parent], text): marks[x] for x, (_, text) in self._printed.items()}
        return diff(before, self._lines)

    def text_of(self, instr: Instr) -> str:
        return self._printed[instr][1]

    def _print(self, entry: Computation) -> Iterator[Line]:
        marks, known, self._printed = self.lineages.marks, self._printed, {}
        printer = Printer(cast(Any, marks))
        for computation, order in self._orders.items():
            scope = marks[computation]
            yield scope, f"{'ENTRY ' * (computation is entry)}{scope} {{"
            for instr in order:
                op = instr.op
                state = id(op), op, instr.operands, instr.shape, instr.attributes, instr.control_predecessors
                if (printed := known.get(instr)) is None or printed[0] != state:
                    printed = state, _text(instr, printer, cast(Any, marks))
                self._printed[instr] = printed
                yield scope, f"  {'ROOT ' * (instr is computation.root)}{printed[1]}"
            yield scope, "}"

    def describe(self, names: Names) -> list[dict[str, Any]]:
        return [
            {
                "name": record.name,
                "pipeline": record.pipeline,
                "seconds": ((record.end or record.start) - record.start) * 1e-6,
                "instructions": instructions,
                "metrics": list(record.metrics.items()),
                "rules": record.rules.most_common(),
                "edits": [(keep, drop, list(map(names.filled_in, add))) for keep, drop, add in edits],
                "changes": [(names.filled_in(mark), change) for mark, change in changes.items()],
            }
            for record, instructions, edits, changes in self.versions
        ]


def _changes(before: dict[Line, str], after: dict[Line, str]) -> dict[str, str]:
    """To move an instruction within its computation, to read it or to copy it is not to change it."""
    earlier, later = set(before.values()), set(after.values())
    lost = {mark: "changed" if mark in later else "removed" for line, mark in before.items() if line not in after}
    return lost | {mark: "made" for mark in after.values() if mark not in earlier}


def _text(instr: Instr, printer: Printer, marks: dict[Instr, str]) -> str:
    """Without metadata and a fusion's plan, which the graph shows, and without large constants."""
    is_large = isinstance(instr.op, ops.Constant) and instr.shape.size > _LARGEST_CONSTANT
    text = f"{marks[instr]} = {instr.shape} {'constant({...})' if is_large else printer.application(instr, marks)}"
    if instr.control_predecessors:
        text += f", control-predecessors={{{', '.join(marks[x] for x in instr.control_predecessors)}}}"
    for key, value in instr.attributes.items():
        if key != "metadata" and not (key == "backend_config" and has_plan(instr)):
            text += f", {key}={value[:_LONGEST_ATTRIBUTE]}{'...' * (len(value) > _LONGEST_ATTRIBUTE)}"
    return text


def diff(before: Sequence[Line], after: Sequence[Line]) -> list[Edit]:
    """No line occurs twice, so the longest common subsequence is a longest increasing one, found in n log n."""
    places = {line: place for place, line in enumerate(before)}
    ends: list[int] = []  # per length: the least place in `before` at which a common subsequence of it ends
    chains: list[Any] = [None]  # and that subsequence, as a linked list
    for new, line in enumerate(after):
        if (old := places.get(line)) is not None:
            length = bisect.bisect_left(ends, old)
            ends[length : length + 1] = [old]
            chains[length + 1 : length + 2] = [(old, new, chains[length])]
    common, chain = [(len(before), len(after))], chains[-1]
    while chain:
        common.append(chain[:2])
        chain = chain[2]
    edits, kept, last_old, last_new = [], 0, 0, 0
    for old, new in reversed(common):
        if old > last_old or new > last_new:
            edits.append(Edit(kept, old - last_old, [text for _, text in after[last_new:new]]))
            kept = 0
        kept, last_old, last_new = kept + 1, old + 1, new + 1
    return edits
