"""Collectives as ones that only move whole blocks, with the arithmetic and the shuffling left to ordinary ops.

So any type and any reducer works on any transport, fuses with its neighbours, and gives the same bits everywhere.
"""

from collections.abc import Callable, Sequence

from thunkwright.ir import Builder, Computation, Instr, Module, Shape, ops
from thunkwright.ir.arrays import Array, repeat
from thunkwright.ir.dtypes import PRED, S32, U32
from thunkwright.ir.groups import DeviceGrid, IdGroups
from thunkwright.ir.ops.collectives import NO_CHANNEL

_WORTH_TWO_STEPS = 64 << 10  # bytes. Above this, each member reduces only its share of an all-reduce
_MOST_GATHERED = 1 << 20  # bytes from all members. Above this too
_MOST_UNROLLED_MEMBERS = 32
_WORTH_SHARED_MEMORY = 64 << 10  # bytes. A smaller reduction gains more by fusing with its users
_PLAIN_REDUCERS = ops.Add, ops.Multiply, ops.Maximum, ops.Minimum


def suits_shared_memory(instr: Instr) -> bool:
    """Whether threads can do a reduction, or the start of one, by reading each other's operands where they lie."""
    op = instr.op.wrapped if isinstance(instr.op, ops.Start) else instr.op
    if not isinstance(op, ops.AllReduce | ops.ReduceScatter) or getattr(op, "dimensions", (0,)) != (0,):
        return False
    root, types = op.to_apply.root, {x.shape.dtype for x in instr.operands}
    is_plain = isinstance(root.op, _PLAIN_REDUCERS) and set(root.operands) == set(op.to_apply.parameters)
    return is_plain and len(types) == 1 and not any(t.is_complex or t.bits < 8 for t in (*types, root.shape.dtype))


def is_large_and_suits_shared_memory(instr: Instr) -> bool:
    return sum(x.shape.bytes for x in instr.operands) > _WORTH_SHARED_MEMORY and suits_shared_memory(instr)


def expand_to_data_movement(module: Module, kept: Callable[[Instr], object] | None = None) -> bool:
    """Leaves `all-gather` and `all-to-all` along dimension 0 only, and no reduction but those that are `kept`."""
    changed = False
    for instr in [x for c in module.computations() if c.has_side_effect for x in c.instructions]:
        op = instr.op
        shuffles = isinstance(op, ops.AllGather | ops.AllToAll) and op.dimensions != (0,)
        if shuffles or (isinstance(op, ops.AllReduce | ops.ReduceScatter) and not (kept and kept(instr))):
            expansion = _Expansion(instr, DeviceGrid.of(module.attributes))
            results, b = expansion.results(), expansion.b
            replacement = b.pack(results) if instr.shape.is_tuple else results[0]
            if annotations := instr.attributes.get("frontend_attributes"):  # on all, so that its group has no gap
                for added in b.added:
                    added.attributes = {**added.attributes, "frontend_attributes": annotations}
            for before in instr.control_predecessors:
                for collective in (x for x in b.added if isinstance(x.op, ops.Collective)):
                    instr.parent.add_control_edge(before, collective)
            instr.parent.replace(instr, replacement)
            changed = True
    return changed


def _fold_in_a_loop(stack: Array, reducer: Computation) -> Array:
    """So that the program does not grow with the number of devices."""
    dims = stack.dims[1:]

    def entry(stack: Array, j: Array) -> Array:
        return stack.at(j).reshape(dims).to(reducer.root.shape.dtype)

    def step(i: Array, total: Array, stack: Array) -> list[Array]:
        return [total.build(ops.Map(reducer, tuple(range(len(dims)))), entry(stack, i + 1))]

    [total] = repeat(stack.dims[0] - 1, [entry(stack, stack.scalar(0, S32))], [stack], step)
    return total.to(stack.dtype)


class _Expansion:
    """A stack is an array whose dimension 0 has an entry for each member of the group."""

    def __init__(self, instr: Instr, grid: DeviceGrid) -> None:
        assert isinstance(instr.op, ops.GroupCollective)
        self.b = Builder(instr.parent, instr)
        self._instr, self._op, self._grid = instr, instr.op, grid
        self._groups = instr.op.device_groups(grid)
        self._size = max(map(len, self._groups))
        self._is_even = all(len(group) == self._size for group in self._groups)

    def results(self) -> list[Instr]:
        b, op, operands = self.b, self._op, self._instr.operands
        match op:
            case ops.AllGather((d,)):
                return [self._joined(stack, d) for stack in self._gather(operands)]
            case ops.AllToAll((d,)):
                return [self._joined(self._swap(self._split(operands[0], d)), d)]
            case ops.AllToAll():
                stack = self._swap(b.add(ops.Concatenate((0,)), *(b.reshape(x, (1, *x.shape.dims)) for x in operands)))
                return [self._entry(stack, j) for j in range(self._size)]
            case ops.ReduceScatter((d,), reducer):
                return [self._fold(self._swap(self._split(x, d)), reducer) for x in operands]
        assert isinstance(op, ops.AllReduce)
        most_in_one_step = min(_WORTH_TWO_STEPS, _MOST_GATHERED // self._size)
        large = [self._is_even and self._size > 2 and x.shape.bytes > most_in_one_step for x in operands]
        shares = [self._share(x, op.to_apply) if big else x for x, big in zip(operands, large, strict=True)]
        return [
            b.reshape(b.slice(b.reshape(stack, [stack.shape.size]), 0, 0, x.shape.size), x.shape.dims)
            if big
            else self._fold(stack, op.to_apply)
            for x, big, stack in zip(operands, large, self._gather(shares), strict=True)
        ]

    def _collective(self, op: ops.Op, operands: Sequence[Instr], shape: Shape) -> Instr:
        instr = self.b.add(op, *operands, shape=shape, name=self._instr.name)
        instr.attributes = {**self._instr.attributes, "backend_config": f'{{"expanded_from":"{self._op.opcode}"}}'}
        return instr

    def _gather(self, arrays: Sequence[Instr]) -> list[Instr]:
        op, global_ids = self._op, getattr(self._op, "use_global_device_ids", False)
        gather = ops.AllGather((0,), global_ids, replica_groups=op.replica_groups, channel_id=op.channel_id)
        shapes = [x.shape.with_dims((self._size, *x.shape.dims)) for x in arrays]
        rows = [self.b.reshape(x, (1, *x.shape.dims)) for x in arrays]
        return self.b.unpack(self._collective(gather, rows, shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)))

    def _swap(self, stack: Instr) -> Instr:
        """Entry j of the result is member j's entry for this device."""
        channel = NO_CHANNEL if self._grid.partitions == 1 else max(self._op.channel_id, 1)
        op = ops.AllToAll((0,), min(self._grid) > 1, replica_groups=IdGroups.of(self._groups), channel_id=channel)
        return self._collective(op, [stack], stack.shape)

    def _split(self, x: Instr, d: int) -> Instr:
        dims = x.shape.dims
        x = self.b.reshape(x, (*dims[:d], self._size, dims[d] // self._size, *dims[d + 1 :]))
        return self.b.transpose(x, (d, *range(d), *range(d + 1, len(dims) + 1)))

    def _joined(self, stack: Instr, d: int) -> Instr:
        dims = stack.shape.dims[1:]
        x = self.b.transpose(stack, (*range(1, d + 1), 0, *range(d + 1, len(dims) + 1)))
        return self.b.reshape(x, (*dims[:d], self._size * dims[d], *dims[d + 1 :]))

    def _entry(self, stack: Instr, j: int) -> Instr:
        return self.b.reshape(self.b.slice(stack, 0, j, j + 1), stack.shape.dims[1:])

    def _share(self, x: Instr, reducer: Computation) -> Instr:
        """This device's part of the reduction of `x`, flattened."""
        b, size = self.b, x.shape.size
        padded = b.add(ops.Pad(((0, -size % self._size, 0),)), b.reshape(x, [size]), b.constant(0, x.shape.dtype))
        return self._fold(self._swap(self._split(padded, 0)), reducer)

    def _fold(self, stack: Instr, reducer: Computation) -> Instr:
        b = self.b
        if self._is_even and self._size > _MOST_UNROLLED_MEMBERS:
            return _fold_in_a_loop(Array(b, stack), reducer).instr
        total, *others = (b.convert(self._entry(stack, j), reducer.root.shape.dtype) for j in range(self._size))
        for j, entry in enumerate(others, 1):
            combined = b.add(ops.Map(reducer, tuple(range(entry.shape.rank))), total, entry)
            if not self._is_even:
                combined = b.add(ops.Select(), b.broadcast(self._has_member(j), entry.shape.dims), combined, total)
            total = combined
        return b.convert(total, stack.shape.dtype)

    def _has_member(self, j: int) -> Instr:
        b, sizes = self.b, {device: len(group) for group in self._groups for device in group}
        first = b.add(ops.Multiply(), b.add(ops.ReplicaId()), b.constant(self._grid.partitions, U32))
        number = b.convert(b.add(ops.Add(), first, b.add(ops.PartitionId())), S32)
        table = b.constant([j < sizes[device] for device in range(self._grid.devices)], PRED)
        return b.reshape(b.add(ops.DynamicSlice((1,)), table, number), ())
