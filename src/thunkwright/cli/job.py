"""What every command starts from (a program, options and plugins), and how it ends when something is wrong."""

import contextlib
import functools
import glob
import sys
import traceback
import types
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import thunkwright as tw
from thunkwright import passes
from thunkwright.debugging import NO_DEBUGGING
from thunkwright.errors import Error, LimitError, Location, Source
from thunkwright.ir import Module
from thunkwright.options import Options, split_settings, unknown
from thunkwright.passes.base import canonical, name_of
from thunkwright.text import limits, reader

_PLUGIN_PREFIX = "thunkwright_plugin_"


@dataclass
class Job:
    file: str
    text: str
    options: dict[str, Any]
    plugins: Sequence[str]
    entry: str | None

    @staticmethod
    def prepare(
        file: str, names: str, settings: Sequence[str], plugins: Sequence[str], backend: str | None, entry: str | None
    ) -> "Job":
        table = split_settings(settings)
        wanted = _listed(names) + _listed(table.pop("passes", ""))
        if not set(wanted) <= set(passes.registered()):
            _register_built_in_passes()
        defined = {name: thing for path in plugins for name, thing in _load_plugin(path).items()}
        thunk_passes = [canonical(name) for name in _listed(table.pop("thunk_passes", ""))]
        for name in thunk_passes:
            if name not in defined:
                raise unknown("thunk pass in a --plugin", name, defined)
        chosen, options = passes.configure(wanted, table)
        options["thunk_passes"] = [_instance(defined[name]) for name in thunk_passes]
        options["passes"] = chosen or [passes.lookup(name) for name in Options.resolve().passes]
        if backend is not None:
            options["backend"] = backend
        if file == "-":
            text = reader.decode(sys.stdin.buffer.read(limits.TEXT_SIZE + 1), _shown(file))
        else:
            text = reader.read_text(file)
        return Job(file, text, options, plugins, entry)

    @functools.cached_property
    def module(self) -> Module:
        return tw.parse(self.text, _shown(self.file), entry=self.entry)

    def files_read(self, inputs: Sequence[str] = ()) -> list[str]:
        """What no output may replace: the program, the plugins, and the inputs of every device."""
        arrays = [
            path
            for pattern in inputs
            for path in glob.glob(glob.escape(pattern).replace("{}", "[0-9]*"), include_hidden=True)
        ]
        return ["/dev/stdin" if self.file == "-" else self.file, *self.plugins, *arrays]

    def compile(self) -> "tw.Executable":
        return tw.compile(self.module, **self.options)

    def oracle(self) -> "tw.Executable":
        """The interpreter, on the program as it was written."""
        options = Options.resolve(**self.options)
        kept = {name: getattr(options, name) for name in ("random_constants", "devices", "collective_timeout")}
        return tw.compile(self.module, "interpreter", passes=(), **kept, **NO_DEBUGGING)


def _shown(file: str) -> str:
    return "<stdin>" if file == "-" else file


def _listed(names: str) -> list[str]:
    return names.replace(",", " ").split()


def _instance(thing: Any) -> Any:
    return thing() if isinstance(thing, type) else thing


def _load_plugin(path: str) -> dict[str, Any]:
    """Run a Python file, and register the functions, classes and passes that it defines. Returns those by name."""
    try:
        code = compile(Path(path).read_bytes(), path, "exec")
    except OSError as error:
        raise Error(f"cannot read the plugin {path}: {error.strerror}", cause="file") from None
    except (SyntaxError, ValueError) as error:
        location = _python_line(path, getattr(error, "lineno", None) or 1)
        raise Error(getattr(error, "msg", str(error)), location=location, cause="plugin") from None
    plugin = types.ModuleType(f"{_PLUGIN_PREFIX}{len(sys.modules)}")
    plugin.__file__ = path
    sys.modules[plugin.__name__] = plugin  # dataclasses look their module up there
    exec(code, vars(plugin))
    return {
        canonical(name_of(thing)): passes.register(thing)
        for thing in vars(plugin).values()
        if isinstance(thing, passes.Pass) or (callable(thing) and getattr(thing, "__module__", "") == plugin.__name__)
    }


def _python_line(path: str, number: int) -> Location:
    text = Path(path).read_text(encoding="utf-8", errors="replace")
    lines = text.split("\n")[:number]
    code = lines[-1].lstrip()
    return Location(Source(path, text), len("\n".join(lines)) - len(code), len(code))


@contextlib.contextmanager
def reporting_errors(file: str) -> Iterator[None]:
    """Turns a failure into a message on standard error and exit status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: click.echo(f"{_shown(file)}: warning: {message}", err=True)
            yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except Exception as exception:
        error = _as_error(exception)
        click.echo(str(error) if error.location else f"{_shown(file)}: {error}", err=True)
        sys.exit(1)


def _as_error(exception: Exception) -> Error:
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, MemoryError):
        return LimitError(f"there is not enough memory: {exception}".removesuffix(": "))
    message = f"{type(exception).__name__}: {exception}"
    frames = list(traceback.walk_tb(exception.__traceback__))
    for frame, line in reversed(frames):
        if frame.f_globals.get("__name__", "").startswith(_PLUGIN_PREFIX):
            return Error(message, location=_python_line(frame.f_globals["__file__"], line), cause="plugin")
    if isinstance(exception, OSError):
        return Error(message, cause="file")
    frame, line = frames[-1]
    remedy = f"this is a fault in thunkwright, at {frame.f_code.co_filename}:{line}; please report it"
    return Error(message, cause="internal", remedy=remedy)


def _register_built_in_passes() -> None:
    """Importing them does that, and is slow."""
    import thunkwright.compiler.library_choice
    import thunkwright.scheduling.overlap  # noqa: F401
