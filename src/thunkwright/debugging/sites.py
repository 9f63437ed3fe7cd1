"""What the debugging passes share: finding the thunks to watch, counting loop turns, and reading buffers."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from thunkwright.errors import OptionError
from thunkwright.fusion.loops.storage import logical_array
from thunkwright.interpreter import devices
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.ir.dtypes import S64, U8
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.runtime.arguments import Array
from thunkwright.text.sources import SourceLines
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import Copy, HostCall, Launch, Program, Sequential, Slice, StreamCall, Thunk, While

_NOTE_WORDS = 4


@dataclass(frozen=True, eq=False)
class Site:
    """A copy, or the thunks that run one instruction. Numbers count from 0, in the order of the thunk tree."""

    number: int
    name: str
    instr: Instr
    is_copy: bool
    inputs: Sequence[Slice]
    outputs: Sequence[Slice]  # those that are defined afterwards
    loops: tuple[Instr, ...]  # that it is in, the outermost first


@dataclass(frozen=True)
class Moment:
    """Where a call has got to."""

    notes: Array  # integers that the watcher keeps for the length of a call. They start as zeros
    turns: list[int]  # of each loop round the site, counted from 0


Look = Callable[[Moment, list[Array]], None]


class Watcher(ABC):
    """A thunk pass that puts calls to Python round each thunk that the filters choose."""

    def __call__(self, program: Program, context: Context) -> bool:
        if context.module is None:
            return False
        self.program, self.module, self.options = program, context.module, context.options
        self.sources = SourceLines(context.module)
        self._is_chosen, self._numbers = _filter(context.options), itertools.count()
        shape = Shape(S64, (_NOTE_WORDS + _deepest(program.root),))
        self._state = Slice(program.allocate(shape.bytes), 0, shape, shape.bytes)
        self._surround(program.root, ())
        first, last = self.around_call()
        clear = HostCall(lambda inputs, outputs: outputs[0].fill(0), [], [self._state], annotation="start of a call")
        program.root.thunks = [clear, *first, *program.root.thunks, *last]
        return True

    @abstractmethod
    def around(self, site: Site) -> tuple[list[Thunk], list[Thunk]]:
        """What to run before a site, and after it."""

    @abstractmethod
    def around_call(self) -> tuple[list[Thunk], list[Thunk]]:
        """The same for the whole program."""

    def look(self, function: Look, slices: Sequence[Slice], label: str, site: Site | None = None) -> HostCall:
        """A thunk that gives `function` the logical value of each slice."""
        depth = len(site.loops) if site else 0

        def call(inputs: list[Array], outputs: list[Array]) -> None:
            arrays = [logical_array(data, where.shape) for data, where in zip(inputs, slices, strict=True)]
            function(Moment(outputs[0][:_NOTE_WORDS], outputs[0][_NOTE_WORDS:][:depth].tolist()), arrays)

        raw = [Slice(x.allocation, x.offset, Shape(U8, (x.size,)), x.size, x.buffer) for x in slices]
        return HostCall(call, raw, [self._state], annotation=f"{label} thunk {site.number}" if site else label)

    def describe(self, site: Site) -> dict[str, object]:
        return {"thunk": site.number, "name": site.name, "line": str(self.sources.of(site.instr) or "")}

    @property
    def file_stem(self) -> str:
        """For what the running call writes."""
        return "call" if device_count(self.module) == 1 else f"device{devices.current_number()}"

    def _surround(self, sequence: Sequential, loops: tuple[Instr, ...]) -> bool:
        thunks: list[Thunk] = []
        changed = False
        for _, grouped in itertools.groupby(sequence.thunks, lambda x: x.instr if _computes(x) else x):
            group = list(grouped)
            first, before, after = group[0], list[Thunk](), list[Thunk]()
            if first.instr and (_computes(first) or isinstance(first, Copy)):
                site = _site(next(self._numbers), first.instr, group, loops)
                before, after = self.around(site) if self._is_chosen(site) else ([], [])
            elif isinstance(first, While) and first.instr:
                if any([self._surround(child, (*loops, first.instr)) for child in first.children]):  # noqa: C419
                    before = [self._counting(len(loops), restart=True)]
                    first.body.thunks.append(self._counting(len(loops), restart=False))
            else:
                for child in [first] if isinstance(first, Sequential) else first.children:
                    changed |= self._surround(child, loops)
            changed |= bool(before or after)
            thunks += [*before, *group, *after]
        sequence.thunks = thunks
        return changed

    def _counting(self, depth: int, restart: bool) -> HostCall:
        def count(inputs: list[Array], outputs: list[Array]) -> None:
            outputs[0][_NOTE_WORDS + depth] = 0 if restart else outputs[0][_NOTE_WORDS + depth] + 1

        return HostCall(count, [], [self._state], annotation="start of a loop" if restart else "end of a turn")


def device_count(module: Module) -> int:
    return DeviceGrid.of(module.attributes).devices


def _computes(thunk: Thunk) -> bool:
    return thunk.instr is not None and isinstance(thunk, Launch | HostCall | StreamCall)


def _deepest(thunk: Thunk) -> int:
    """How many loops lie within each other."""
    inside = thunk.thunks if isinstance(thunk, Sequential) else thunk.children
    return isinstance(thunk, While) + max(map(_deepest, inside), default=0)


def _site(number: int, instr: Instr, group: Sequence[Thunk], loops: tuple[Instr, ...]) -> Site:
    first, last = group[0], group[-1]
    is_copy = isinstance(first, Copy)
    # A workspace follows the results, and what an asynchronous op writes is undefined until it is done.
    defined = 1 if is_copy else 0 if isinstance(instr.op, ops.Start) else len(list(instr.shape.leaves()))
    inputs, outputs = ([x for x in slices if x.shape.is_array] for slices in (first.reads, last.writes[:defined]))
    return Site(number, first.annotation, instr, is_copy, inputs, outputs, loops)


def _filter(options: Options) -> Callable[[Site], bool]:
    ranges = list(map(_range, options.debug_thunk_ids))
    try:
        patterns = list(map(re.compile, options.debug_thunk_names))
    except re.error as error:
        raise OptionError(f"debug_thunk_names has {error.pattern!r}, which is no regular expression: {error}") from None

    def is_chosen(site: Site) -> bool:
        by_number = not ranges or any(first <= site.number <= last for first, last in ranges)
        return by_number and (not patterns or any(pattern.search(site.name) for pattern in patterns))

    return is_chosen


def _range(text: str) -> tuple[int, float]:
    if found := re.fullmatch(r"([0-9]{0,18})(:?)([0-9]{0,18})", text):
        first, last = int(found[1] or 0), found[3] if found[2] else found[1]
        if (found[2] or not found[3]) and text and first <= int(last or first):
            return first, int(last) if last else np.inf
    raise OptionError(f"debug_thunk_ids cannot hold {text!r}", remedy="give each as N or FIRST:LAST, as in 3,10:20")
