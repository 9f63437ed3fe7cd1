"""What a pass is. Most are plain functions; these classes give them a name and the forms that drivers call."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from thunkwright.errors import PassError
from thunkwright.ir import Computation, Module, Shape, dtypes
from thunkwright.options import Options

if TYPE_CHECKING:
    from thunkwright.passes.filters import Selector
    from thunkwright.passes.records import PassRecord

PassLike = Callable[..., bool]  # takes (module) or (module, context); says whether it changed anything


def name_of(thing: object) -> str:
    """The `name` of a pass, or else that of its function or class, in snake case."""
    thing = getattr(thing, "func", thing)  # see through functools.partial
    if isinstance(name := getattr(thing, "name", None), str) and name:
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", getattr(thing, "__name__", type(thing).__name__)).lower()


def canonical(name: str) -> str:
    """Hyphens and underscores are alike in the names of passes."""
    return name.replace("-", "_")


@dataclass(frozen=True)
class Context:
    """What a pass is told about its run."""

    options: Options = field(default_factory=Options)
    threads: Collection[str] = ()  # the execution threads to work on; empty means all
    selector: "Selector | None" = None  # the outermost pipeline sets it
    record: "PassRecord | None" = None  # of the pass that is running


@dataclass
class ModuleGroup:
    """Modules that are compiled together."""

    name: str
    modules: Sequence[Module]


@dataclass
class RunState:
    """Which computations the iterations of a fixed point have changed. The sets are only for asking, not walking."""

    iteration: int = 0
    changed: set[Computation] = field(default_factory=set)
    changed_last_iteration: set[Computation] = field(default_factory=set)
    changed_this_iteration: set[Computation] = field(default_factory=set)
    known: set[Computation] = field(default_factory=set)  # any other was made during this iteration

    @staticmethod
    def of(module: Module) -> "RunState":
        return RunState(changed_last_iteration=set(module.computations()), known=set(module.computations()))

    def is_stale(self, computation: Computation) -> bool:
        recent = computation in self.changed_last_iteration or computation in self.changed_this_iteration
        return recent or computation not in self.known

    def next_iteration(self, module: Module) -> None:
        if self.changed_this_iteration:  # a computation that is new counts as changed
            self.changed_this_iteration.update(c for c in module.computations() if c not in self.known)
        self.iteration += 1
        self.changed |= self.changed_this_iteration
        self.known |= self.changed_this_iteration
        self.changed_last_iteration, self.changed_this_iteration = self.changed_this_iteration, set()


class Pass:
    """Edits a module in place and says whether it changed it. A subclass overrides `apply`."""

    name: str

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or name_of(cls)

    def apply(self, module: Module, context: Context) -> bool:
        raise PassError(f"{self.name} does not run on a single module", remedy="call run_on_group, or define apply")

    def apply_to_changed(self, module: Module, context: Context, state: RunState) -> bool:
        """The form that a fixed point calls. An override visits only stale computations, and notes what it changes."""
        if changed := self.apply(module, context):
            state.changed_this_iteration.update(module.computations(context.threads))
        return changed

    def apply_to_group(self, group: ModuleGroup, context: Context) -> bool:
        reports = [self.apply(module, context) for module in group.modules]
        return any(reports)

    def run(self, module: Module, options: Options | None = None, threads: Collection[str] = ()) -> bool:
        return self.apply(module, Context(options or Options(), threads))

    def run_on_group(self, group: ModuleGroup, options: Options | None = None, threads: Collection[str] = ()) -> bool:
        return self.apply_to_group(group, Context(options or Options(), threads))

    def __call__(self, module: Module, context: Context | None = None) -> bool:
        return self.apply(module, context or Context())

    @property
    def children(self) -> Sequence["Pass"] | None:
        """The passes of a pipeline. None for any other pass."""
        return None

    def update_layout(self, shape: Shape) -> Shape:
        """A shape that the pass made or retyped, with types below a byte packed. A backend's pass may override it."""

        def update(leaf: Shape) -> Shape:
            bits = leaf.dtype.bits if leaf.dtype.bits < 8 and leaf.dtype is not dtypes.PRED else 0
            return leaf._replace(layout=leaf.layout._replace(element_bits=bits)) if leaf.layout else leaf

        return shape.map_leaves(update)


def _takes_context(function: Callable[..., Any]) -> bool:
    if inspect.isfunction(function) and not vars(function):  # no wrapper, so its code tells, in a tenth of the time
        code = function.__code__
        return "context" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return "context" in inspect.signature(function).parameters


class _FunctionPass(Pass):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        self.__doc__ = function.__doc__
        self._function = function
        self._takes_context = _takes_context(function)

    def call(self, target: object, context: Context) -> Any:
        return self._function(target, context=context) if self._takes_context else self._function(target)

    def report(self, target: object, context: Context) -> bool:
        changed = self.call(target, context)
        if changed is None:
            raise PassError(f"{self.name} returned None", remedy="return True if it changed anything, or else False")
        return bool(changed)


class ModulePass(_FunctionPass):
    """A function of a module. `as_pass` makes one of any plain function."""

    def apply(self, module: Module, context: Context) -> bool:
        return self.report(module, context)


class GroupPass(_FunctionPass):
    """Decorates a function of a `ModuleGroup`."""

    def apply_to_group(self, group: ModuleGroup, context: Context) -> bool:
        return self.report(group, context)


class ComputationPass(_FunctionPass):
    """Decorates a function that edits one computation, and leaves those that it calls as they are.

    It is called on the selected threads, callees first. A fixed point calls it again only where the computation, or
    one that it calls, has changed.
    """

    def apply(self, module: Module, context: Context) -> bool:
        return self.apply_to_changed(module, context, RunState())

    def apply_to_changed(self, module: Module, context: Context, state: RunState) -> bool:
        changed = False
        for computation in module.computations(context.threads):
            stale = state.is_stale(computation) or any(
                state.is_stale(callee) for caller in computation.callers for callee in caller.op.called
            )
            if stale and self.report(computation, context):
                state.changed_this_iteration.add(computation)
                changed = True
        return changed


def as_pass(thing: PassLike) -> Pass:
    """A `Pass` from a function, a callable object, or a class of either that needs no arguments."""
    made = thing() if isinstance(thing, type) else thing
    if not callable(made):
        raise PassError(f"{thing!r} is not a pass", remedy="give a function that takes a module and returns a bool")
    return made if isinstance(made, Pass) else ModulePass(made)
