"""Cuts a fusion into tiles, each a small graph that a library runs on one of our threads."""

import math
from typing import Any, NamedTuple

from thunkwright.ir import Computation, Instr, ops

_WORK_PER_TASK = 1 << 19  # in multiply-adds
_WORK_PER_ELEMENT = 16  # reading or writing an element takes about as long as this many


class Node(NamedTuple):
    """One op of a tile, as plain data. A parameter may have dimensions of 1, which a binary op broadcasts."""

    opcode: str
    dtype: str
    dims: list[int]
    inputs: list[int]  # earlier nodes
    fields: dict[str, Any]


class Part(NamedTuple):
    """The bytes of a buffer that task t touches start at `t * stride`."""

    buffer: int  # the operands, then the result
    stride: int


class Tile(NamedTuple):
    nodes: list[Node]  # the last is the result
    parts: list[Part]  # one for each parameter node, then the result's
    tasks: range


def work(instr: Instr) -> int:
    """Roughly how long an instruction takes, in multiply-adds."""
    op, depth = instr.op, 0
    if isinstance(op, ops.Dot):
        depth = math.prod(instr.operands[0].shape.dims[d] for d in op.lhs_contracting_dims)
    elif isinstance(op, ops.Convolution):
        depth = instr.operands[1].shape.size // instr.shape.dims[op.dim_labels.output[1]]
    return depth * instr.shape.size + _WORK_PER_ELEMENT * max(x.shape.size for x in (instr, *instr.operands))


def cut(body: Computation, threads: int) -> list[Tile]:
    """Equal tiles along the first long dimension of the result, and maybe a smaller last one."""
    dims = body.root.shape.dims
    axis = next((d for d, size in enumerate(dims) if size > 1), None)
    tasks = min(threads, sum(work(instr) for instr in body.instructions if instr.operands) // _WORK_PER_TASK)
    if axis is not None and tasks > 1:
        step = -(-dims[axis] // tasks)
        whole, rest = divmod(dims[axis], step)
        sizes = [(step, range(whole))] + [(rest, range(whole, whole + 1))] * bool(rest)
        tiles = [tile for size, tasks in sizes if (tile := _tile(body, axis, step, size, tasks))]
        if tiles:
            return tiles
    single = _tile(body, None, 0, 0, range(1))
    assert single is not None
    return [single]


def _operand_axes(instr: Instr, axis: int | None) -> list[int | None] | None:
    """Along which dimension each operand is cut when the result is cut along `axis`. None if it cannot be."""
    op = instr.op
    if axis is None or isinstance(op, ops.Elementwise):
        return [axis] * len(instr.operands)
    if isinstance(op, ops.Reduce):
        return [[d for d in range(instr.operands[0].shape.rank) if d not in op.dimensions][axis], None]
    if isinstance(op, ops.Dot):
        lhs, rhs = instr.operands
        choices: list[list[int | None]] = [[a, b] for a, b in zip(op.lhs_batch_dims, op.rhs_batch_dims, strict=True)]
        choices += [[d, None] for d in op.lhs_free(lhs.shape.rank)]
        choices += [[None, d] for d in op.rhs_free(rhs.shape.rank)]
        return choices[axis]
    if isinstance(op, ops.Convolution) and axis == op.dim_labels.output[0]:
        return [op.dim_labels.input[0], None]
    return None


def _tile(body: Computation, axis: int | None, step: int, size: int, tasks: range) -> Tile | None:
    """None if the tile of some operand is not one run of memory."""
    inputs: dict[Instr, dict[int | None, list[tuple[Instr, int | None]]]] = {body.root: {axis: []}}
    for instr in reversed(body.instructions):
        if isinstance(instr.op, ops.Parameter | ops.Broadcast):
            continue
        for along in inputs.get(instr, {}):
            if (axes := _operand_axes(instr, along)) is None:
                return None
            inputs[instr][along] = list(zip(instr.operands, axes, strict=True))[: _arity(instr)]
            for operand, cut_along in inputs[instr][along]:
                inputs.setdefault(operand, {})[cut_along] = []

    tile = Tile([], [], tasks)
    numbers: dict[tuple[Instr, int | None], int] = {}
    for instr in body.instructions:
        for along, operands in inputs.get(instr, {}).items():
            numbers[instr, along] = len(tile.nodes)
            source, dims = _stored(instr)
            is_cut = along is not None and dims[along] > 1
            if along is not None and is_cut:
                if isinstance(source.op, ops.Parameter) and math.prod(dims[:along]) > 1:
                    return None
                dims[along] = size
            stride = step * math.prod(dims) // size * instr.shape.dtype.size if is_cut else 0
            if isinstance(source.op, ops.Parameter):
                tile.parts.append(Part(source.op.number, stride))
            fields = vars(instr.op) if operands else {}
            fields = {name: value for name, value in fields.items() if name not in instr.op.callee_fields}
            tile.nodes.append(
                Node(source.op.opcode, instr.shape.dtype.name, dims, [numbers[x] for x in operands], fields)
            )
            if instr is body.root:
                tile.parts.append(Part(len(body.parameters), stride))
    return tile


def _arity(instr: Instr) -> int:
    """A reduction's initial value is the library's own."""
    return 1 if isinstance(instr.op, ops.Reduce) else len(instr.operands)


def _stored(instr: Instr) -> tuple[Instr, list[int]]:
    """A broadcast is its operand, with dimensions of 1 added."""
    if not isinstance(instr.op, ops.Broadcast):
        return instr, list(instr.shape.dims)
    sizes = dict(zip(instr.op.dimensions, instr.operands[0].shape.dims, strict=True))
    return instr.operands[0], [sizes.get(d, 1) for d in range(instr.shape.rank)]
