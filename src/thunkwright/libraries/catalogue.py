"""Libraries by name, and by the kind of their fusions."""

import json
from typing import TypeVar

from thunkwright.codegen.kernel import Implementation
from thunkwright.codegen.native import installed
from thunkwright.errors import OptionError, UnsupportedError
from thunkwright.ir import Instr
from thunkwright.libraries.base import Library
from thunkwright.libraries.onednn import OneDnn
from thunkwright.libraries.xnnpack import Xnnpack
from thunkwright.libraries.ynnpack import Ynnpack
from thunkwright.options import Options
from thunkwright.target import Target

_BUILT_IN: dict[str, type[Library]] = {library.name: library for library in (OneDnn, Ynnpack, Xnnpack)}
Registered = TypeVar("Registered", bound=type[Library])


def register(cls: Registered) -> Registered:
    """Decorates a subclass of `Library`. It replaces an earlier one of that name."""
    name = getattr(cls, "name", "")
    if not (name.isascii() and name.isidentifier()) or name in ("auto", "none", "xnn", "ynn", *_BUILT_IN):
        raise OptionError(f"a library cannot be named {name!r}", remedy="set name to an identifier of its own")
    installed.registered[name] = cls
    return cls


def candidates(target: Target, options: Options) -> list[Library]:
    """Those that the options allow, in order of priority. None is loaded yet."""
    return [
        (_BUILT_IN.get(name) or installed.registered[name])(target, options) for name in installed.candidates(options)
    ]


def backend_config(library: Library) -> str:
    return json.dumps({"fusion_config": {"kind": f"__{library.prefix()}"}}, separators=(",", ":"))


def implement(fusion: Instr, target: Target, options: Options) -> Implementation:
    """The kernels of a fusion that the rewriter made."""
    for library in candidates(target, options):
        if backend_config(library) == fusion.attributes.get("backend_config"):
            library.load()
            return library.implement(fusion.op.called[0])
    raise UnsupportedError(
        f"no library in use runs the custom fusion {fusion.name}",
        location=fusion.location,
        remedy="name its library in the libraries option",
    )
