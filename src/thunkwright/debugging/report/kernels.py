"""The thunks as text, and each distinct kernel's loops and assembly."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from thunkwright.codegen.function import module_text
from thunkwright.codegen.kernel import Kernel
from thunkwright.codegen.native import jit
from thunkwright.debugging.report.graph import Graph
from thunkwright.fusion.loops.lower import Lowering
from thunkwright.fusion.loops.plan import has_plan
from thunkwright.fusion.loops.printer import print_grid
from thunkwright.ir import Instr, ops
from thunkwright.target import Target
from thunkwright.thunks.tree import CommandBuffer, Launch, Program, Sequential, Thunk, While

_FUNCTION = re.compile(r'^\t\.type\t"?([^\n"]+)"?,@function\n.*?:[^\n]*\n(.*?)^\.Lfunc_end', re.MULTILINE | re.DOTALL)
_NOISE = re.compile(r"^\s*\.(cfi_|p2align|loc\b).*\n", re.MULTILINE)


class _Listings(NamedTuple):
    symbols: list[str]  # of each kernel
    texts: dict[str, str]  # of each distinct function, and of the routines that those call
    local_bytes: int = 0
    lowering: type[Lowering] = Lowering


def describe(program: Program, target: Target, graph: Graph, seconds: Mapping[Thunk, float]) -> dict[str, Any]:
    launches = [thunk for thunk in program.root.walk() if isinstance(thunk, Launch)]
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    listings = (_ptx if target.is_gpu else _assembly)(kernels, target) if kernels else _Listings([], {})
    symbols = dict(zip(kernels, listings.symbols, strict=True))
    launches_of: dict[str, list[Launch]] = {symbol: [] for symbol in listings.texts}
    for launch in launches:
        launches_of[symbols[launch.kernel]].append(launch)

    def loops(instr: Instr, phase: tuple[int, int] | None) -> Iterator[str]:
        if has_plan(instr):
            grids = listings.lowering(instr).grids
            yield from map(print_grid, [grids[phase[0]]] if phase and phase[1] == len(grids) else grids)
        elif isinstance(instr.op, ops.While | ops.Conditional):
            for inner in (x for callee in instr.op.called for x in callee.instructions):
                yield from (f"// {graph.names[inner]}\n{text}" for text in loops(inner, None))

    def function(symbol: str, own: Sequence[Launch]) -> dict[str, Any]:
        instrs = list(dict.fromkeys(instr for launch in own for instr in _instrs(launch)))
        phase = graph.phases.get(own[0]) if own else None
        return {
            "name": symbol,
            "nodes": [number for number in dict.fromkeys(map(graph.number, instrs)) if number is not None],
            "seconds": sum(seconds.get(launch, 0) for launch in own),
            "assembly": _tidied(listings.texts[symbol]),
            "loops": "\n\n".join(loops(instrs[0], phase)) if instrs and not own[0].parts else "",
            "phase": phase,
        }

    return {
        "thunks": "\n".join(_thunk_lines(program.root, graph, "")),
        "localBytes": listings.local_bytes * target.threads,
        "language": "PTX" if target.is_gpu else "assembly",
        "kernels": [function(*item) for item in launches_of.items()],
    }


def _instrs(thunk: Thunk) -> Iterator[Instr]:
    for inner in thunk.walk():
        if inner.instr:
            yield inner.instr
        for part in inner.parts if isinstance(inner, Launch) else ():
            yield from _instrs(part)


def _assembly(kernels: Sequence[Kernel], target: Target) -> _Listings:
    distinct = jit.KernelSet(kernels, target)
    functions = [function for function, _ in jit.with_routines(distinct.define())]
    whole = jit.compile_object(module_text(functions), target, assembly=True).decode()
    return _Listings(distinct.symbols, dict(_FUNCTION.findall(whole)), max(distinct.local_bytes))


def _ptx(kernels: Sequence[Any], target: Target) -> _Listings:
    from thunkwright.backends.gpu.kernels import ptx  # a page for the CPU does not pay for these imports
    from thunkwright.backends.gpu.kernels.fusions import DeviceLowering

    compiled = ptx.compile_kernels(kernels, target)
    symbols = {each.text: f"{each.entry}.{number}" for number, each in enumerate(dict.fromkeys(compiled))}
    texts = {symbol: text for text, symbol in symbols.items()}
    return _Listings([symbols[each.text] for each in compiled], texts, lowering=DeviceLowering)


def _tidied(assembly: str) -> str:
    return re.sub(r"(?m)^\t", "  ", _NOISE.sub("", assembly)).expandtabs(16).rstrip()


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
