"""Which edits to try, and in what order."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic

from thunkwright import text
from thunkwright.ir import Module
from thunkwright.tools.reduce import cuts, rewrites
from thunkwright.tools.reduce.case import Draft, SomeCase, size


class Search(Generic[SomeCase]):
    """`best` is the smallest case so far for which `still_fails` held."""

    def __init__(self, case: SomeCase, still_fails: Callable[[SomeCase], bool], evaluate: cuts.Evaluate) -> None:
        self.best = case
        self._size = size(case)
        self._still_fails = still_fails
        self._cut = functools.partial(cuts.cut, evaluate=evaluate)
        self._tried: set[int] = set()  # the texts that were checked since `best` last changed

    def keeping_values(self) -> SomeCase:
        """Only by cuts. The root stays a tuple, and each result keeps its name."""
        self._until_stuck(self._cuts)
        return self.best

    def by_all_means(self) -> SomeCase:
        self._try(rewrites.write_out_sources, may_grow=True)
        self._until_stuck(self._cuts, self._control_flow, self._details)
        self._try(rewrites.unwrap_result)
        return self.best

    def _until_stuck(self, *rounds: Callable[[], None]) -> None:
        """A round is only reached once those before it gain nothing, since they gain the most."""
        position = 0
        while position < len(rounds):
            before = self.best
            rounds[position]()
            position = position + 1 if self.best is before else 0

    def _cuts(self) -> None:
        if self.best.donate:
            self._offer(dataclasses.replace(self.best, donate=()))
        self._halving(cuts.results, cuts.drop_results)
        self._halving(cuts.work, self._cut)
        self._halving(cuts.results, cuts.drop_results)
        self._halving(cuts.everything, self._cut)

    def _control_flow(self) -> None:
        before = self.best
        for branch in range(rewrites.most_branches(self._module())):
            self._halving(rewrites.callers, functools.partial(rewrites.inline, branch=branch))
        if self.best is before:
            self._halving(rewrites.skippable, rewrites.skip)
            self._halving(rewrites.inner_arrays, rewrites.make_constant)
            self._try(rewrites.drop_loop_state)

    def _details(self) -> None:
        self._try(rewrites.drop_layouts_and_schedule)
        self._halving(rewrites.attributes, rewrites.drop_attributes)
        for old in rewrites.sizes(self._module()):
            for new in dict.fromkeys(n for n in (1, 2, old // 2) if n < old):
                if self._try(rewrites.resize, old, new):
                    break

    def _module(self) -> Module:
        return text.parse(self.best.text)

    def _halving(self, find: Callable[[Module], Sequence[Hashable]], edit: Callable[..., None]) -> None:
        """Apply `edit` to all that `find` lists, then to each half, and so on down to each one. The last go first."""
        items = list(find(self._module()))
        width = len(items)
        while width:
            end = len(items)
            while end > 0:
                start = max(0, end - width)
                if self._try(edit, set(items[start:end])):
                    left = set(find(self._module()))
                    start, items = sum(x in left for x in items[:start]), [x for x in items if x in left]
                end = start
            width = (min(width, len(items)) + 1) // 2 if width > 1 else 0

    def _try(self, edit: Callable[..., None], *details: Any, may_grow: bool = False) -> bool:
        draft = Draft(self.best)
        try:
            edit(draft, *details)
            candidate = draft.finish()
        except Exception:  # the edit does not suit this module, or has met the very fault that is being hunted
            return False
        return self._offer(candidate, may_grow)

    def _offer(self, candidate: SomeCase, may_grow: bool = False) -> bool:
        key = hash((candidate.text, candidate.donate))
        if key in self._tried:
            return False
        self._tried.add(key)
        smaller = size(candidate)
        if (smaller >= self._size and not may_grow) or not self._still_fails(candidate):
            return False
        self.best, self._size, self._tried = candidate, smaller, set()
        return True
