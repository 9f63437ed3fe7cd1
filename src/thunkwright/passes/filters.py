"""Which passes the options let run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from thunkwright.errors import OptionError
from thunkwright.options import Options, unknown
from thunkwright.passes.base import Pass, canonical, name_of
from thunkwright.passes.records import PassRecord
from thunkwright.passes.registry import registered

_THUNK_PASSES = ("assign_streams", "merge_small_thunks", "convert_to_command_buffers")  # the backends run them later


class _Entry(NamedTuple):
    """One item of a filter. What it leaves empty matches anything."""

    pipeline: str = ""
    name: str = ""
    invocation: int | None = None
    record_id: int | None = None

    @staticmethod
    def parse(text: str) -> "_Entry":
        match = re.fullmatch(r"@([0-9]+)|(?:([^/:@]+)/)?([^/:@]+)(?::([0-9]+))?", canonical(text))
        if not match:
            raise OptionError(f"{text!r} does not name a pass", remedy="write NAME, NAME:N, PIPELINE/NAME[:N] or @ID")
        record_id, pipeline, name, invocation = match.groups()
        if record_id:
            return _Entry(record_id=int(record_id))
        return _Entry(pipeline or "", name, int(invocation) if invocation else None)

    @property
    def is_scoped(self) -> bool:
        return self != _Entry(name=self.name)


class Selector:
    """Numbers the invocations of one run, skipped ones included, and decides on each."""

    def __init__(self, root: Pass, options: Options, earlier: Sequence[PassRecord]) -> None:
        self.last_id = earlier[-1].id if earlier else 0
        self._counts = Counter(
            (scope, canonical(record.name)) for record in earlier for scope in ("", canonical(record.pipeline))
        )
        self._disable_all = options.disable_all_passes
        self._disabled = [_Entry.parse(text) for text in options.disable_passes]
        self._enabled = [_Entry.parse(text) for text in options.enable_only_passes]
        self._listed: dict[str, bool] = {}  # whether the enable list matched the latest invocation of each name
        self._awaited = canonical(options.start_from_pass)
        self._check_names(root, options)
        if self._awaited == canonical(root.name):
            self._awaited = ""

    def next_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def admits(self, parent: Pass, child: Pass) -> bool:
        """Count an invocation of `child`, whose id is then `last_id`, and say whether it runs."""
        self.next_id()
        pipeline, name = canonical(parent.name), canonical(child.name)
        self._counts.update([("", name), (pipeline, name)])
        if name == self._awaited:
            self._awaited = ""
        if self._disable_all or (self._awaited and self._awaited not in _names_within(child)):
            return False
        if not self._enabled:
            return _Entry(name=pipeline) not in self._disabled and not self._matches(self._disabled, pipeline, name)
        listed = self._listed[name] = self._matches(self._enabled, pipeline, name)
        if listed or self._listed.get(pipeline) or _Entry(name=pipeline) in self._enabled:
            return True
        # A scoped entry reaches into a pipeline that is not listed.
        scoped = [entry for entry in self._enabled if entry.is_scoped and child.children is not None]
        return any(not entry.name or entry.name in _names_within(child) for entry in scoped)

    def _matches(self, entries: Sequence[_Entry], pipeline: str, name: str) -> bool:
        return any(
            entry.record_id == self.last_id
            or (
                entry.name == name
                and entry.pipeline in ("", pipeline)
                and entry.invocation in (None, self._counts[entry.pipeline, name] - 1)
            )
            for entry in entries
        )

    def _check_names(self, root: Pass, options: Options) -> None:
        present = list(_names_within(root))
        if self._awaited and self._awaited not in present:
            raise unknown(f"pass in {root.name}", options.start_from_pass, present)
        known = {*present, *registered(), *_THUNK_PASSES, *(canonical(name_of(x)) for x in options.thunk_passes)}
        for entry in self._disabled + self._enabled:
            for name in (entry.pipeline, entry.name):
                if name and name not in known:
                    raise unknown("pass", name, known)


def _names_within(root: Pass) -> Iterator[str]:
    yield canonical(root.name)
    for child in root.children or ():
        yield from _names_within(child)
