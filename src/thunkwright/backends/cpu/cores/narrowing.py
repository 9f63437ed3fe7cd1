"""Rewrites a loop as an outer loop over parts of its rows, each of which runs the loop on those rows alone."""

import dataclasses
from collections.abc import Sequence

from thunkwright.analysis.loops import state_index
from thunkwright.analysis.parts import mark_as_parts, mark_as_shared_access
from thunkwright.backends.cpu.cores.axes import Axis
from thunkwright.backends.cpu.loops.grids import STACK_BYTES
from thunkwright.ir import Builder, Instr, Shape, ops
from thunkwright.ir.arrays import Array, arrays, full, repeat
from thunkwright.passes.loop_state import Loop, State
from thunkwright.passes.overwritten import first_values

_SHORTEST_SHARED_ROW = 256  # bytes. Threads that write shorter stretches of one array in every turn fight over lines


def in_parts(b: Builder, loop: Loop, axis: Axis, rows: int) -> Instr:
    """The loop's results, from parts of that many rows. Nothing may mix the rows of `axis`."""
    narrowing, count = Narrowing(axis, rows, loop), axis.rows // rows
    along = [axis.dimensions.get((loop.body.root, n)) for n in range(len(loop.initial))]
    used = used_elements(loop)
    results = [n for n in range(len(along)) if not loop.is_invariant(n) and (n in used or n in narrowing.in_place)]
    made_here = [n for n, x in enumerate(loop.initial) if _is_filled(x) and n not in narrowing.in_place]
    given = [n for n in range(len(along)) if n not in made_here and (n not in results or along[n] is None)]

    def part(number: Array, *state: Array) -> list[Array]:
        inner, first_row = number.b, number * rows
        gathered = dict(zip(results, state, strict=False))
        initial = gathered | dict(zip(given, state[len(results) :], strict=True))
        for n, d in enumerate(along):
            shape = narrowing.shape(loop.initial[n].shape, d)
            if n in made_here:
                initial[n] = _filled_like(inner, loop.initial[n], shape)
            elif d is not None and n not in narrowing.in_place:
                initial[n] = initial[n].window({d: first_row}, shape.dims)
        start = [initial[n].instr for n in range(len(along))]
        final = arrays(inner, inner.unpack(narrowing.loop(inner, loop, start, first_row.instr)))

        def delivered(n: int) -> Array:
            if n in narrowing.in_place:
                return final[n]
            if (d := along[n]) is None:
                whole = gathered[n].updated(final[n].reshape((1, *final[n].dims)), {0: number})
            else:
                whole = gathered[n].updated(final[n], {d: first_row})
            mark_as_shared_access(whole.instr)
            return whole

        return [delivered(n) for n in results]

    starts = first_values(b, loop)

    def room_for(n: int) -> Array:
        """Every part computes a result that has no rows, so each gets a place of its own for it."""
        x = Array(b, (starts if n in narrowing.in_place else loop.initial)[n])
        return full(b, x.shape.with_dims((count, *x.dims)), 0) if along[n] is None else x

    gathered = repeat(count, [room_for(n) for n in results], arrays(b, [loop.initial[n] for n in given]), part)
    outer = gathered[0].instr.operands[0]
    outer.name = loop.instr.name
    mark_as_parts(outer, count)
    final = {n: (x[0] if along[n] is None else x).instr for n, x in zip(results, gathered, strict=True)}
    return b.pack(final.get(n, x) for n, x in enumerate(loop.initial))


def used_elements(loop: Loop) -> set[int]:
    return {user.op.index for user in loop.instr.users if isinstance(user.op, ops.GetTupleElement)}


def _is_filled(x: Instr) -> bool:
    """Whether it is one constant throughout."""
    scalar = x.operands[0] if isinstance(x.op, ops.Broadcast) else x
    return isinstance(scalar.op, ops.Constant) and not scalar.shape.rank


def _filled_like(b: Builder, x: Instr, shape: Shape) -> Array:
    scalar = x.operands[0] if x.operands else x
    return Array(b, b.add(scalar.op, shape=scalar.shape)).broadcast(shape.dims)


class Narrowing:
    """Copies loops onto `rows` rows. Each gets one more element of state, the number of the first of those."""

    def __init__(self, axis: Axis, rows: int, outermost: Loop) -> None:
        self._axis, self._rows = axis, rows
        self._invariants = {x for n, x in enumerate(outermost.following) if outermost.is_invariant(n)}
        reads = [x for x in outermost.body.parameters[0].users if (x, 0) in axis.dimensions]
        copied = {state_index(x) for x in reads if not self._is_used_in_place(outermost, x)}
        # The elements that stay whole, since each turn only slices them or stores into them.
        self.in_place = {state_index(x) for x in reads} - copied
        self._whole = {x for x in reads if state_index(x) in self.in_place}
        self._whole |= {outermost.following[n] for n in self.in_place if n is not None}

    def _is_used_in_place(self, loop: Loop, read: Instr) -> bool:
        number, root = state_index(read), loop.body.root
        assert number is not None
        following = loop.following[number]
        if root.operands.count(following) > 1 or (read is not following and read in root.operands):
            return False
        if any(x.operands[-1].shape.dtype.bits < 32 for x in read.users if x is not root):  # too narrow for a start
            return False
        if read is following:
            return all(user is root or isinstance(user.op, ops.DynamicSlice) for user in read.users)
        is_stack = isinstance(following.op, ops.DynamicUpdateSlice) and following.operands[1] is not read
        dimension = self._axis.dimensions[read, 0]
        stretch = self._rows * read.shape.with_dims(read.shape.dims[dimension + 1 :]).bytes
        is_long = stretch >= _SHORTEST_SHARED_ROW and read.shape.bytes > STACK_BYTES  # or a loop's kernel copies it
        return is_stack and is_long and list(read.users) == [following] and list(following.users) == [root]

    def shape(self, shape: Shape, dimension: int | None) -> Shape:
        if dimension is None:
            return shape
        return shape.with_dims(self._rows if d == dimension else size for d, size in enumerate(shape.dims))

    def loop(self, b: Builder, loop: Loop, initial: State, first_row: Instr) -> Instr:
        def step(inner: Builder, state: State) -> State:
            copies: dict[Instr, Instr] = {}
            for instr in loop.body.instructions:
                if (number := state_index(instr)) is not None:
                    copies[instr] = state[number]
                elif instr is not loop.body.root and not isinstance(instr.op, ops.Parameter):
                    copies[instr] = self._copy(inner, instr, [copies[x] for x in instr.operands], state[-1])
            return [*(copies[x] for x in loop.following), state[-1]]

        return loop.rebuild(b, [*initial, first_row], lambda _, state: state, step)

    def _copy(self, b: Builder, instr: Instr, operands: Sequence[Instr], first_row: Instr) -> Instr:
        op, d = instr.op, self._axis.dimensions.get((instr, 0))
        if isinstance(op, ops.While):
            return self.loop(b, Loop(instr), operands[0].operands, first_row)
        if isinstance(op, ops.Tuple):
            return b.pack(operands)
        if isinstance(op, ops.GetTupleElement):
            return b.element(operands[0], op.index)
        if d is None and isinstance(op, ops.DynamicSlice) and instr.operands[0] in self._invariants:
            return mark_as_shared_access(b.computation.add(op, operands, instr.shape, like=instr))
        if d is None or instr in self._axis.made_whole:
            whole = Array(b, b.computation.add(op, operands, instr.shape, like=instr))
            return (
                whole.instr
                if d is None
                else whole.window({d: Array(b, first_row)}, self.shape(whole.shape, d).dims).instr
            )
        is_shared = bool(operands) and instr.operands[0] in self._whole
        if is_shared:
            start = len(operands) - instr.shape.rank + d
            operands = [*operands[:start], b.convert(first_row, operands[start].shape.dtype), *operands[start + 1 :]]
        shape = instr.shape if instr in self._whole else instr.shape.map_leaves(lambda leaf: self.shape(leaf, d))
        if isinstance(op, ops.Slice):
            op = ops.Slice((*op.slice[:d], (0, self._rows, 1), *op.slice[d + 1 :]))
        elif isinstance(op, ops.DynamicSlice):
            op = ops.DynamicSlice(shape.dims)
        elif isinstance(op, ops.Gather):
            op = dataclasses.replace(op, slice_sizes=tuple(map(min, op.slice_sizes, operands[0].shape.dims)))
        copy = b.computation.add(op, operands, shape, like=instr)
        return mark_as_shared_access(copy) if is_shared else copy
