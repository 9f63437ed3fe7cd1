"""The C header of an exported library."""

import re
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from thunkwright.ir import Module, Shape
from thunkwright.target import Target
from thunkwright.text.sources import op_name

_MARK = "/* Exported by thunkwright, interface version "
_VERSION = 1


class Status(IntEnum):
    OK = 0
    UNSUPPORTED_CPU = 1
    OUT_OF_MEMORY = 2


class Interface(NamedTuple):
    """The name and the shape of each array, with tuples flattened."""

    arguments: list[tuple[str, Shape]]
    results: list[tuple[str, Shape]]

    @staticmethod
    def of(module: Module) -> "Interface":
        arguments = [leaf for x in module.entry.parameters for leaf in _leaves(op_name(x) or x.name, x.shape)]
        return Interface(arguments, _leaves("result", module.entry.root.shape))


def _leaves(name: str, shape: Shape) -> list[tuple[str, Shape]]:
    return [(name + "".join(f"[{i}]" for i in path), leaf._replace(layout=None)) for path, leaf in shape.leaves()]


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.readline()


def _inert(name: str) -> str:
    """A user's text, with nothing left that could end a comment or a line, or begin a trigraph."""
    return re.sub(r"[^\w .,:;=+()<>\[\]{}'\"-]", lambda found: f"<U+{ord(found[0]):04X}>", name)


def _sizes(array: str, leaves: list[tuple[str, Shape]]) -> str:
    rows = [(f"{shape.bytes},", f"/* {i}: {shape} {_inert(name)} */") for i, (name, shape) in enumerate(leaves)]
    width = max((len(size) for size, _ in rows), default=0)
    lines = [f"    {size:{width}} {comment}\n" for size, comment in rows or [("0", "/* there are none */")]]
    return f"static const size_t {array}[] = {{\n{''.join(lines)}}};"


def text(prefix: str, interface: Interface, target: Target, scratch_bytes: int) -> str:
    macro = prefix.upper()
    return f"""\
{_MARK}{_VERSION}. */
#ifndef THUNKWRIGHT_EXPORTED_{prefix}
#define THUNKWRIGHT_EXPORTED_{prefix}

#include <stddef.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {macro}_ARGUMENT_COUNT = {len(interface.arguments)}, {macro}_RESULT_COUNT = {len(interface.results)} }};

{_sizes(f"{prefix}_argument_bytes", interface.arguments)}

{_sizes(f"{prefix}_result_bytes", interface.results)}

enum {{ {", ".join(f"{macro}_{status.name} = {status.value}" for status in Status)} }};

/* Runs the program and returns {macro}_OK, or else returns one of the errors above and writes nothing.
 *
 * Every array is dense, row-major and aligned to the size of its element. Arguments are only read. A result must not
 * overlap any other array. Several threads may call this at once.
 *
 * Compiled for {target.cpu} ({target.architecture}). Threads: up to {target.threads}. \
Scratch for each call: {scratch_bytes} bytes.
 */
int {prefix}_run(const void *const *arguments, void *const *results);

#ifdef __cplusplus
}}
#endif

#endif
"""
