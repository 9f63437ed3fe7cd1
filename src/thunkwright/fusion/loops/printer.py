"""The loop IR as text."""

from collections.abc import Iterator, Sequence

from thunkwright.fusion.loops.index import Affine, Atom, Lookup, Var
from thunkwright.fusion.loops.nodes import (
    Apply,
    BlockStage,
    Const,
    Expr,
    Fold,
    Grid,
    Load,
    Matmul,
    Nest,
    Pick,
    Prefix,
    Repeat,
    Where,
    in_order,
)
from thunkwright.ir import Computation


def print_grid(grid: Grid) -> str:
    lines = [f"for {_loops([grid.task])}:"]
    lines += _stages(grid.prologue, "  ")
    for region in grid.regions:
        lines.append(f"  for its share of {_loops(region.grid)}:")
        lines += [f"    {var} = clamp({index}, 0, {var.high})" for var, index in region.origins]
        lines += _stages(region.stages, "    ")
    return "\n".join(lines)


def _loops(loops: Sequence[Var]) -> str:
    return ", ".join(f"{var} < {var.extent}" for var in loops) or "()"


def _stages(stages: Sequence[BlockStage], indent: str) -> Iterator[str]:
    for stage in stages:
        if isinstance(stage, Repeat):
            yield f"{indent}repeat {_loops([stage.var])}:"
            yield from _stages(stage.stages, indent + "  ")
        else:
            yield from (indent + line for line in _stage(stage))


def _stage(stage: Nest | Prefix | Matmul) -> Iterator[str]:
    names: dict[Expr, str] = {}

    def index(affine: Affine) -> Affine:
        def named(atom: Atom) -> Affine:
            return (Var(names[atom.source], atom.high + 1) if isinstance(atom, Lookup) else atom).index

        return affine.substitute(named)

    def listed(nodes: Sequence[Expr]) -> str:
        return ", ".join(names[node] for node in nodes)

    def spelt(node: Expr) -> str:
        if isinstance(node, Const):
            return str(node.value)
        if isinstance(node, Load):
            return f"{node.buffer.name}[{index(node.offset)}]"
        if isinstance(node, Apply):
            return f"{node.op.opcode}({listed(node.inputs)})"
        if isinstance(node, Where):
            ranges = " and ".join(f"0 <= {index(i)} < {n}" for i, n in zip(node.indices, node.limits, strict=True))
            return f"{names[node.inside]} if {ranges} else {names[node.outside]}"
        if isinstance(node, Fold):
            combine = node.combine.name if isinstance(node.combine, Computation) else node.combine.opcode
            return f"{combine} of ({listed(node.values)}) over {_loops(node.loops)} from ({listed(node.initial)})"
        return f"{names[node.inputs[0]]}.{node.number}" if isinstance(node, Pick) else str(index(node.indices[0]))

    def body(roots: Sequence[Expr]) -> Iterator[str]:
        for node in in_order(roots):
            yield f"  %{len(names)}: {node.dtype} = {spelt(node)}"
            names[node] = f"%{len(names)}"

    if isinstance(stage, Matmul):
        yield f"matmul {_loops([*stage.batch, *stage.rows, stage.column])} over {_loops(stage.depth)}:"
        yield from body([stage.left, stage.right])
        yield f"  {spelt(stage.result)} {'+' * stage.accumulate}= sum({names[stage.left]} * {names[stage.right]})"
    elif isinstance(stage, Nest):
        yield f"for {_loops(stage.loops)}:"
        yield from body(stage.roots)
        condition = f" if {names[stage.condition]}" if stage.condition else ""
        yield from (f"  {s.buffer.name}[{index(s.offset)}] = {names[s.value]}{condition}" for s in stage.stores)
    else:
        store = stage.store
        yield f"for {_loops(stage.loops)}:"
        yield from body([stage.initial, store.value])
        yield f"  {store.buffer.name}[{store.offset}] = running {stage.combine.opcode} of {names[store.value]}"
