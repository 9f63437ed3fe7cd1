"""The drivers: a pipeline runs passes in order, and a fixed point runs them until nothing changes."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from thunkwright.errors import Error, PassError
from thunkwright.ir import Module, verify
from thunkwright.passes.base import Context, ModuleGroup, ModulePass, Pass, PassLike, RunState, as_pass
from thunkwright.passes.filters import Selector
from thunkwright.passes.records import PassRecord, fingerprint, offer_dump

Checker = Callable[..., bool | None]  # raises an Error if the module breaks its invariant
START, END = "pipeline-start", "pipeline-end"


class Observer(Protocol):
    """Is told of each pass that is not itself a pipeline."""

    def started(self, name: str) -> None: ...
    def finished(self, name: str) -> None: ...
    def failed(self, name: str, error: Error) -> None: ...


class Pipeline(Pass):
    """Runs passes in order, and filters, times, checks and dumps them. Checkers run first and after each change."""

    def __init__(
        self,
        name: str,
        passes: Iterable[PassLike] = (),
        checkers: Iterable[Checker] = (),
        *,
        debug_checkers: Iterable[Checker] = (),  # run only with the option `verify_passes`
        observer: Observer | None = None,
    ) -> None:
        self.name = name
        self.passes = tuple(map(as_pass, passes))
        self._checkers = tuple(map(ModulePass, checkers))
        self._debug_checkers = tuple(debug_checkers)
        self._observer = observer

    @property
    def children(self) -> Sequence[Pass]:
        return self.passes

    def apply(self, module: Module, context: Context) -> bool:
        return self._run([module], context, lambda child, inner: child.apply(module, inner))

    def apply_to_changed(self, module: Module, context: Context, state: RunState) -> bool:
        return self._run([module], context, lambda child, inner: child.apply_to_changed(module, inner, state))

    def apply_to_group(self, group: ModuleGroup, context: Context) -> bool:
        if not group.modules:
            return False
        return self._run(group.modules, context, lambda child, inner: child.apply_to_group(group, inner))

    def _run(self, modules: Sequence[Module], context: Context, invoke: Callable[[Pass, Context], bool]) -> bool:
        context, selector = _with_selector(context, self, modules[0])
        options = context.options
        names = [*(child.name for child in self.passes), END]
        self._check(modules, context, START)
        self._close(self._open(modules, selector.next_id(), START), False, names[0], context)
        any_changed = False
        for child, following in zip(self.passes, names[1:], strict=True):
            if not selector.admits(self, child):
                continue
            checks_honesty = options.check_silent_change or options.check_noop_change
            before = list(map(fingerprint, modules)) if checks_honesty else None
            records = self._open(modules, selector.last_id, child.name)
            for watcher in options.before_pass:
                for module, record in records.items():
                    watcher(module, record)
            observer = self._observer if child.children is None else None
            try:
                if observer:
                    observer.started(child.name)
                changed = invoke(child, Context(options, context.threads, selector, records[modules[0]]))
                if before is not None:
                    self._check_honesty(child, changed, before != list(map(fingerprint, modules)), context)
                self._close(records, changed, following, context)
                if changed:
                    self._check(modules, context, child.name)
            except Error as error:
                if observer:
                    observer.failed(child.name, error)
                raise
            if observer:
                observer.finished(child.name)
            any_changed |= changed
        return any_changed

    def _open(self, modules: Sequence[Module], record_id: int, name: str) -> dict[Module, PassRecord]:
        records = {module: PassRecord(record_id, name, self.name, tuple(m.id for m in modules)) for module in modules}
        for module, record in records.items():
            module.pass_records.append(record)
        return records

    def _close(self, records: dict[Module, PassRecord], changed: bool, following: str, context: Context) -> None:
        options = context.options
        for module, record in records.items():
            record.close(changed)
            if options.dump_to and (changed or record.name == START or options.dump_passes != ".*"):
                offer_dump(module, record, following, options)
            for watcher in options.after_pass:
                watcher(module, record)

    def _check(self, modules: Sequence[Module], context: Context, after: str) -> None:
        checkers = self._checkers
        if context.options.verify_passes:
            checkers += tuple(map(ModulePass, (verify, *self._debug_checkers)))
        for checker in checkers:
            for module in modules:
                try:
                    if checker.call(module, context):
                        raise PassError(f"checker {checker.name} changed the module", remedy="make it a pass")
                except Error as error:
                    error.message += f" (after {after} in {self.name})"
                    raise

    def _check_honesty(self, child: Pass, reported: bool, differs: bool, context: Context) -> None:
        if differs and not reported and context.options.check_silent_change:
            raise PassError(f"{child.name} in {self.name} changed the module, but reported no change")
        # The passes of a pipeline are checked singly, and one may undo another's work.
        if reported and not differs and context.options.check_noop_change and child.children is None:
            raise PassError(f"{child.name} in {self.name} reported a change, but made none")


class Fixpoint(Pass):
    """Repeats its passes until they change nothing. One pass lends its name; several become a pipeline."""

    def __init__(self, *passes: PassLike, name: str = "", limit: int = 25) -> None:
        self.inner = as_pass(passes[0]) if len(passes) == 1 and not name else Pipeline(name or "fixpoint", passes)
        self.name = self.inner.name
        self.limit = limit

    @property
    def children(self) -> Sequence[Pass] | None:
        return self.inner.children

    def apply(self, module: Module, context: Context) -> bool:
        return self.apply_to_changed(module, context, RunState())

    def apply_to_changed(self, module: Module, context: Context, state: RunState) -> bool:
        own = RunState.of(module)
        own.changed_last_iteration = set(filter(state.is_stale, own.known))
        for inner in self._iterations([module], context):
            self.inner.apply_to_changed(module, inner, own)
            own.next_iteration(module)
            if not own.changed_last_iteration:
                break
        state.changed_this_iteration |= own.changed
        return bool(own.changed)

    def apply_to_group(self, group: ModuleGroup, context: Context) -> bool:
        changed = False
        for inner in self._iterations(group.modules, context) if group.modules else ():
            if not self.inner.apply_to_group(group, inner):
                break
            changed = True
        return changed

    def _iterations(self, modules: Sequence[Module], context: Context) -> Iterator[Context]:
        """Yields once per iteration that the limit allows, and complains if asked for another."""
        if self.children is not None:
            context, _ = _with_selector(context, self, modules[0])
        seen: list[list[int]] = []
        for _ in range(self.limit):
            if context.options.detect_cycles:
                seen.append(list(map(fingerprint, modules)))
                if seen.count(seen[-1]) == 2:
                    warnings.warn(f"{self.name} has brought {modules[0].name} back to an earlier state", stacklevel=2)
            yield context
        problem = f"{self.name} still changes {modules[0].name} after {self.limit} iterations"
        if context.options.fail_at_iteration_limit:
            raise PassError(problem, remedy="raise its limit, or find the passes that undo each other")
        warnings.warn(problem, stacklevel=2)


def _with_selector(context: Context, root: Pass, module: Module) -> tuple[Context, Selector]:
    if context.selector:
        return context, context.selector
    selector = Selector(root, context.options, module.pass_records)
    return dataclasses.replace(context, selector=selector), selector
