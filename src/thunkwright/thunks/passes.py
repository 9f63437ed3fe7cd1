"""Passes over the thunk tree. One is a function `(program, context) -> bool` that edits `program.root` in place."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from thunkwright.errors import PassError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.passes.base import canonical, name_of
from thunkwright.target import Target
from thunkwright.thunks.tree import CommandBuffer, HostCall, Program, Sequential, Thunk


@dataclass(frozen=True)
class Context:
    """What a thunk pass is told about its run. A program that was built by hand has no module."""

    options: Options
    target: Target
    module: Module | None = None


ThunkPass = Callable[[Program, Context], bool]


def needs_plain_thunks(options: Options) -> bool:
    """Passes of the user's, and those that watch buffers, are promised thunks that run one at a time."""
    return bool(options.thunk_passes) or options.watches_thunks


class Pipeline:
    """Runs each pass once, in order, unless `disable_passes` names it. It is a pass itself."""

    def __init__(self, *passes: ThunkPass, name: str = "thunk_passes") -> None:
        self.passes = [each() if isinstance(each, type) else each for each in passes]
        self.name = name

    def __call__(self, program: Program, context: Context) -> bool:
        disabled = set(map(canonical, context.options.disable_passes))
        any_changed = False
        for each in self.passes:
            if canonical(name_of(each)) not in disabled:
                changed = each(program, context)
                if changed is None:
                    raise PassError(
                        f"{name_of(each)} returned None", remedy="return True if it changed anything, or else False"
                    )
                any_changed |= bool(changed)
        return any_changed


def convert_to_command_buffers(program: Program, context: Context) -> bool:
    """Turn each run of thunks that needs no Python, however short, into one command buffer."""
    return _convert(program.root)


def _needs_python(thunk: Thunk) -> bool:
    return any(isinstance(inner, HostCall) for inner in thunk.walk())


def _convert(sequence: Sequential) -> bool:
    converted: list[Thunk] = []
    changed = False
    for needs_python, group in itertools.groupby(sequence.thunks, _needs_python):
        run = list(group)
        if needs_python:
            for thunk in run:
                for child in (thunk,) if isinstance(thunk, Sequential) else thunk.children:
                    changed |= _convert(child)
        elif len(run) > 1 or not isinstance(run[0], CommandBuffer):
            run, changed = [CommandBuffer(Sequential(run))], True
        converted += run
    sequence.thunks = converted
    return changed
