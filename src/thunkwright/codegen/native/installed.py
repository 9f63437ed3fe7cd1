"""Which kernel libraries a compile may use, found without loading them or the code that drives them."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from thunkwright.options import Options, unknown
from thunkwright.systems import this_system

_BUILT_IN = ("onednn", "ynnpack", "xnnpack")  # in order of priority
# Where each wheel puts its library, from `site-packages`, and its name and version.
_FILES = {
    "onednn": ("../..", "dnnl", 3),
    "xnnpack": ("executorch/lib", "executorch_backend_xnnpack", None),
}

registered: dict[str, Callable[..., Any]] = {}  # the user's own, which `libraries.register` adds


@functools.cache
def _from_wheel(name: str) -> str:
    if name not in _FILES:
        return ""
    place, library, version = _FILES[name]
    file = os.path.join(place, this_system().library_file(library, version))
    folders = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    return next(filter(os.path.isfile, (os.path.normpath(os.path.join(x, file)) for x in folders)), "")


def path(name: str, options: Options) -> str:
    """The file of a built-in library, or "" if it is not installed."""
    given = getattr(options, f"{name}_path")
    return os.path.abspath(os.path.expanduser(given)) if given else _from_wheel(name)


def candidates(options: Options) -> list[str]:
    """The names of the libraries to try, in order."""
    if options.libraries == "none":
        return []
    if options.libraries == "auto":
        allowed = [name for name in _BUILT_IN if name != "xnnpack" or options.flush_subnormals]  # it always flushes
        return [*registered, *(name for name in allowed if path(name, options))] if options.cpu == "host" else []
    names = list(dict.fromkeys(name.strip() for name in options.libraries.split(",")))
    for name in names:
        if name not in _BUILT_IN and name not in registered:
            raise unknown("library", name, [*_BUILT_IN, *registered, *["auto", "none"] * (len(names) == 1)])
    return names


def stamps(options: Options) -> list[str]:
    """They change when a built-in library that may be used is installed, replaced or removed."""
    files = [path(name, options) for name in candidates(options) if name in _BUILT_IN]
    return [repr((file, os.path.getsize(file), os.path.getmtime(file))) for file in filter(os.path.isfile, files)]
