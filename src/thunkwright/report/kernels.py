"""The thunks as text, and each distinct kernel's loops and assembly."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from thunkwright.codegen.function import Function, module_text
from thunkwright.ir import Instr
from thunkwright.loops.lower import Lowering
from thunkwright.loops.plan import has_plan
from thunkwright.loops.printer import print_grid
from thunkwright.native import jit
from thunkwright.report.graph import Graph
from thunkwright.target import Target
from thunkwright.thunks.tree import CommandBuffer, Launch, Program, Sequential, Thunk, While

_NOISE = re.compile(r"^\s*\.(cfi_|p2align|loc\b).*\n", re.MULTILINE)


def describe(program: Program, target: Target, graph: Graph) -> dict[str, Any]:
    launches = [thunk for thunk in program.root.walk() if isinstance(thunk, Launch)]
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    distinct = jit.KernelSet(kernels, target)
    functions = [function for function, _ in jit.with_routines(distinct.define())]
    symbols = dict(zip(kernels, distinct.symbols, strict=True))
    users: dict[str, dict[Instr, None]] = {function.name: {} for function in functions}
    for launch in launches:
        if launch.instr:
            users[symbols[launch.kernel]][launch.instr] = None
    assembly = _assembly(functions, target)
    return {
        "thunks": "\n".join(_thunk_lines(program.root, graph, "")),
        "language": "assembly",
        "kernels": [
            {
                "name": name,
                "nodes": list(map(graph.number, instrs)),
                "assembly": assembly[name],
                "loops": _loops(*instrs),
            }
            for name, instrs in users.items()
        ],
    }


def _assembly(functions: Sequence[Function], target: Target) -> dict[str, str]:
    if not functions:
        return {}
    text = jit.compile_object(module_text(functions), target, assembly=True).decode()
    starts = "|".join(re.escape(function.name) for function in functions)
    found = re.finditer(rf'^"?({starts})"?:.*?\n(.*?)^\.Lfunc_end\d+:', text, re.MULTILINE | re.DOTALL)
    return {match[1]: _tidied(match[2]) for match in found}


def _tidied(assembly: str) -> str:
    return re.sub(r"(?m)^\t", "  ", _NOISE.sub("", assembly)).expandtabs(16).rstrip()


def _loops(first: Instr | None = None, *others: Instr) -> str:
    return "\n\n".join(map(print_grid, Lowering(first).grids)) if first and has_plan(first) else ""


def _thunk_lines(thunk: Thunk, graph: Graph, indent: str) -> Iterator[str]:
    """As `--emit thunks` prints them, but with the names that the rest of the page uses."""
    if not isinstance(thunk, Sequential | CommandBuffer):
        named = copy.copy(thunk)
        named.annotation = graph.names[thunk.instr] if thunk.instr else thunk.annotation
        yield indent + next(named.lines())
        indent += "  "
    for number, inner in enumerate(thunk.thunks if isinstance(thunk, Sequential) else thunk.children):
        if number and not isinstance(thunk, Sequential):
            yield f"{indent[2:]}{'do' if isinstance(thunk, While) else 'else'}"
        yield from _thunk_lines(inner, graph, indent)
