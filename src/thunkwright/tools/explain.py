"""One HTML page that explains a program: its profile, graph, passes, memory, overlap and kernels."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from thunkwright import __version__, compiler
from thunkwright.compiler.profiling import call_on_every_device, profile_calls
from thunkwright.debugging.report.page import Page
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.runtime.executable import Executable
from thunkwright.support.files import replacing
from thunkwright.target import find_target, runs_here

__all__ = ["explain"]


def explain(
    program: Module | str,
    path: str | os.PathLike[str],
    arguments: Sequence[Any] | None = None,
    *,
    seconds: float = 1.0,
    **options: Any,
) -> None:
    """Write the page to `path`. With `arguments`, the program is run for about `seconds`, and the page has its profile.

    Every device is given the same `arguments`. `options` are those of `thunkwright.compile`.
    """
    call = None if arguments is None else functools.partial(call_on_every_device, tuple(arguments))
    with replacing(os.fspath(path)) as file:
        file.write(page_of(program, call, seconds, options).encode())


def page_of(
    program: Module | str, call: Callable[[Executable], object] | None, seconds: float, options: dict[str, Any]
) -> str:
    """`call` runs an executable once."""
    page, given = Page(__version__), Options.resolve(**options)
    if given.backend == "interpreter":
        raise UnsupportedError("the interpreter compiles nothing to explain", remedy="choose another backend")
    options = options | page.watching(given)
    if given.backend != "cpu":
        unmeasured = f"This program is for {given.backend}, whose times `thunkwright profile` gives."
    elif not runs_here(find_target(given.cpu, given.threads)):
        unmeasured = f"This machine cannot run code for {given.cpu}."
    elif call is None:
        unmeasured = "For times, leave out --no-run, or give arguments to explain()."
    else:
        return page.html(profile_calls(program, call, seconds, **options))
    compiler.emit(program, "hlo", **options)
    return page.html(unmeasured)
