"""Scatters. Updates that may meet are combined by atomics, or in order by one thread."""

from typing import Literal

from thunkwright.backends.gpu.kernels.device import DeviceFrame, DevicePointer
from thunkwright.backends.gpu.kernels.points import Batch, Evaluator, Loops, both, indices_of, roots_of
from thunkwright.backends.gpu.kernels.teams import BLOCK
from thunkwright.codegen import elements
from thunkwright.codegen.nests.expressions import Point
from thunkwright.codegen.values import Value, llvm_type
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.index import Affine
from thunkwright.fusion.loops.nodes import Apply, Load, Nest, lookups
from thunkwright.ir import Instr, dtypes, ops
from thunkwright.ir.dtypes import F32, PRED

Method = Literal["parallel", "atomic", "runs", "serial"]

FEW_UPDATES = 16  # one thread applies so many sooner than it could sort them
_SAFE_ADDEND = 2.0**-100  # adding one so large neither feels a subnormal nor makes one
_SCOPE = 'syncscope("device") monotonic'
_INTEGER_ATOMICS: dict[type[ops.Op], str] = {
    ops.Add: "add",
    ops.And: "and",
    ops.Or: "or",
    ops.Xor: "xor",
    ops.Maximum: "max",
    ops.Minimum: "min",
}


def _windows_overlap(scatter: Instr) -> bool:
    """Whether two windows can meet without being the same."""
    assert isinstance(scatter.op, ops.Scatter)
    moved = set(scatter.op.update_window_dims) - set(idioms.disjoint_update_dims(scatter))
    return any(scatter.operands[-1].shape.dims[d] > 1 for d in moved)


def method_of(scatter: Instr, deterministic: bool) -> Method:
    op, dims = scatter.op, scatter.operands[-1].shape.dims
    assert isinstance(op, ops.Scatter)
    if not idioms.updates_may_meet(scatter):
        return "parallel"
    if idioms.updates_in_turn(scatter) <= FEW_UPDATES:
        return "serial"
    if idioms.monoid(op.to_apply) and not (deterministic and scatter.shape.dtype.kind in ("float", "complex")):
        return "atomic"
    is_one_list = len(dims) - len(op.update_window_dims) == 1
    return "runs" if op.indices_are_sorted and is_one_list and not _windows_overlap(scatter) else "serial"


class Scatter:
    """The nest's `ordered` loops are those along which updates may meet."""

    threads = BLOCK

    def __init__(self, nest: Nest, method: Method) -> None:
        self._nest, self._method = nest, method
        indices = indices_of(nest.roots, nest.stores)
        in_turn = [var for var in nest.loops if var in nest.ordered and method == "serial"]
        apart = [var.index for var in nest.ordered if method == "runs"]  # the list keeps a loop of its own
        self._spread = Loops([var for var in nest.loops if var not in in_turn], indices + apart)
        self._in_turn = Loops(in_turn, indices)
        self.blocks = -(-self._spread.size // BLOCK)
        self.repeatable = method != "atomic" or nest.stores[0].buffer.dtype.kind not in ("float", "complex")

    def emit(self, frame: DeviceFrame, block: Value) -> None:
        nest, size = self._nest, self._spread.size
        at = Evaluator(frame, [store.buffer for store in nest.stores])
        number = at.addressing.counter(block, self.blocks) * BLOCK + at.addressing.counter(frame.thread, BLOCK)
        with at.when(at.addressing.if_within(number, size)):
            at.begin(nest.roots)
            point = self._spread.point(at.addressing.counter(at.addressing.value(number), size))
            if self._method == "runs":
                self._apply_run(at, point)
            elif self._method == "serial":
                with at.loop(self._in_turn.size) as turn:
                    self._apply(at, point | self._in_turn.point(turn))
            else:
                self._apply(at, point)

    def _fits(self, at: Evaluator, point: Point) -> Value | None:
        return at.values([self._nest.condition], [point])[0][0] if self._nest.condition else None

    def _target(self, at: Evaluator, point: Point) -> Affine:
        offset = self._nest.stores[0].offset
        at.evaluate(lookups([offset]), [point])
        return at.resolve(offset, point)

    def _apply(self, at: Evaluator, point: Point) -> None:
        stores = self._nest.stores
        with at.when(self._fits(at, point)):
            if self._method != "atomic":
                at.evaluate(roots_of(stores), [point])
                at.store(stores, Batch([point]))
                return
            [store] = stores
            assert isinstance(store.value, Apply)
            [update] = (x for x in store.value.inputs if not (isinstance(x, Load) and x.buffer is store.buffer))
            place = at.addressing.at(at.pointer(store.buffer), self._target(at, point))
            _combine_atomically(store.value.op, place, at.values([update], [point])[0][0])

    def _apply_run(self, at: Evaluator, point: Point) -> None:
        """The indices are sorted. The thread of the first update to a place applies them all."""
        [var], number = self._nest.ordered, at.addressing.value
        own, target = point[var], number(self._target(at, point))

        def meets(position: Affine) -> Value:
            other = point | {var: position.guarded(var.extent)}
            same = at.addressing.within(position, var.extent) & number(self._target(at, other)).to(target.dtype).eq(
                target
            )
            return same if (fits := self._fits(at, other)) is None else same & fits

        position = at.fn.variable(number(own))
        with at.when(both(self._fits(at, point), ~meets(own - 1))), at.apart(), at.fn.repeat() as stop_if:
            here = at.addressing.counter(position.get(), var.extent)
            self._apply(at, point | {var: here})
            position.set(position.get() + 1)
            stop_if(~meets(here + 1))


def _combine_atomically(op: ops.Op, place: DevicePointer, x: Value) -> None:
    fn, dtype = place.fn, place.dtype

    def instruction(name: str) -> None:
        fn.effect(dtype, 1, f"atomicrmw {name} {place.address}, {x} {_SCOPE}, {place.access(1, writes=True)}")

    if dtype.is_complex:
        for number, part in enumerate(x.parts):
            _combine_atomically(op, place.cast(dtype.real) + number, part)
    elif dtype.is_integer and dtype.bits >= 32 and (name := _INTEGER_ATOMICS.get(type(op))):
        instruction("u" * (dtype.kind == "unsigned" and name in ("max", "min")) + name)
    elif dtype is F32 and op == ops.Add():  # the instruction flushes subnormals
        with fn.when(is_safe := ~(abs(x) < _SAFE_ADDEND)):
            instruction("fadd")
        with fn.when(~is_safe):
            _swap_until_done(op, place, x)
    elif dtype.bits == 64 and op == ops.Add():
        instruction("fadd")
    else:
        _swap_until_done(op, place, x)


def _swap_until_done(op: ops.Op, place: DevicePointer, x: Value) -> None:
    """Compare and swap. An update that changes nothing, as a zero's, costs one load."""
    fn, dtype, word = place.fn, place.dtype, dtypes.unsigned(8 * place.dtype.size)
    kind, ending = llvm_type(word), place.access(1, writes=True)
    seen = fn.variable(fn.effect(word, 1, f"load atomic {kind}, {place.address} {_SCOPE}, {ending}"))
    with fn.repeat() as stop_if:
        old = seen.get()
        new = elements.apply(op, [old.ne(0) if dtype is PRED else old.bitcast(dtype), x], dtype)
        new = new.to(word) if dtype is PRED else new.bitcast(word)
        stop_if(new.eq(old))
        outcome = fn.effect(word, 1, f"cmpxchg {place.address}, {old}, {new} {_SCOPE} monotonic, {ending}")
        seen.set(found := fn.effect(word, 1, f"extractvalue {{{kind}, i1}} {outcome.ref}, 0"))
        stop_if(found.eq(old))
