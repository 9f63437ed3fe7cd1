"""A loop's step costs what it changes, and gives the bits that it did."""

import random

import numpy as np
import pytest
from support.passes import leaves, run

import thunkwright as tw
from thunkwright import interpreter
from thunkwright.ir import Builder, Computation, Module, Shape, define, ops, reducer
from thunkwright.ir.arrays import Array, full, repeat, where
from thunkwright.ir.dtypes import F32, S32, U8
from thunkwright.passes import standard

DIMS = (3, 40, 6)
TRIPS = 10


class Step:
    """Random parts of a step. Indices repeat, and some are out of bounds."""

    def __init__(self, rng, i, numbers, indices):
        self.rng, self.i, self.numbers, self.indices = rng, i, numbers, indices
        self.b = i.b

    def _some(self, table, dims):
        size = Shape(F32, tuple(dims)).size
        return table.window({0: self.i * 3 + self.rng.randrange(50)}, [size]).reshape(dims)

    def values(self, dims, x=None):
        if x is None or self.rng.random() < 0.5:
            return self._some(self.numbers, dims)
        return x.window({1: self.index()}, (1, 1, 1)).reshape(()) * self._some(self.numbers, dims)

    def index(self, dims=()):
        return self._some(self.indices, dims) if dims or self.rng.random() < 0.7 else self.i

    def box(self, x):
        sizes = self.rng.choice([(3, 1, 6), (3, 1, 6), (3, 2, 6), (1, 3, 2)])
        return x.updated(self.values(sizes, x), {d: self.index() for d in self.rng.choice([[1], [0, 1, 2]])})

    def _combine(self, may_assign):
        if may_assign and self.rng.random() < 0.4:
            return define("assign", [Shape(F32)] * 2, lambda b, old, new: new)
        return reducer(self.rng.choice([ops.Add(), ops.Add(), ops.Multiply()]), F32)

    def rows(self, x):
        indices = self.index((2, 2))
        indices = indices.to(U8) if self.rng.random() < 0.3 else indices
        return x.build(ops.Scatter((0, 3), (1,), (1,), 2, self._combine(True)), indices, self.values((3, 2, 2, 6), x))

    def rows_of_each_batch(self, x):
        count = self.rng.choice([1, 3])
        op = ops.Scatter((2,), (1,), (1,), 0, self._combine(True), (0,), (2,))
        return x.build(op, self.index((1, count, 3)), self.values((count, 3, 6), x))

    def updated(self, x, kinds):
        for _ in range(self.rng.randint(1, 2)):
            x = getattr(self, self.rng.choice(kinds))(x)
        return x

    def guarded(self, x, kinds):
        dims = self.rng.choice([(), (), (3,)])
        which = (self.values(dims) > 0).broadcast(DIMS, range(len(dims)))
        sides = [self.updated(x, kinds), self.updated(x, kinds) if self.rng.random() < 0.4 else x]
        return where(which, *self.rng.sample(sides, 2))

    def one_hot(self):
        return Array(self.b, self.b.iota(Shape(S32, (40,)), 0)).equals(self.index()).broadcast(DIMS, [1])

    def masked(self, x, kinds):
        return where(self.one_hot(), self.values((6,), x).broadcast(DIMS, [2]), x)

    def accumulated(self, x, kinds):
        def sparse():
            return self.updated(full(self.b, x.shape, 0), kinds) if self.rng.random() < 0.8 else self.one_hot().to(F32)

        part = sparse() + sparse() if self.rng.random() < 0.3 else sparse()
        return self.rng.choice([lambda: x + part, lambda: part + x, lambda: x - part * self.rng.choice([2, -2])])()

    def rejoined(self, x, kinds):
        dims = self.rng.choice([(), (3,)])
        which = (self.values(dims) > 0).broadcast(DIMS, range(len(dims)))
        changed = self.updated(where(which, x, 0), kinds)
        return where(which, 0, x) + (self.accumulated(changed, kinds) if self.rng.random() < 0.4 else changed)

    def read_back(self, x, kinds):
        changed = self.updated(x, kinds)
        gather = ops.Gather((0, 2), (1,), (1,), 1, (3, 1, 6))
        part = changed.build(gather, self.index((2,))) if "rows" in kinds else changed.window({1: self.i}, (3, 2, 6))
        return x.updated(part, {1: self.index()})


def random_loop(seed):
    rng = random.Random(seed)
    b = Builder(Computation("main"))
    given, numbers, indices = (
        Array(b, b.parameter(s)) for s in (Shape(F32, DIMS), Shape(F32, (200,)), Shape(S32, (200,)))
    )
    start = rng.choice([given, full(b, given.shape, 0), full(b, given.shape, -0.0)])
    kinds = rng.choice([["box"], ["rows"], ["rows_of_each_batch"], ["box", "rows", "rows_of_each_batch"]])

    def step(i, x, *tables):
        parts = Step(rng, i, *tables)
        for _ in range(rng.randint(1, 2)):
            make = rng.choice(["guarded", "accumulated", "accumulated", "rejoined", "masked", "updated", "read_back"])
            x = getattr(parts, make)(x, kinds)
        return [x]

    b.computation.root = repeat(TRIPS, [start], [numbers, indices], step)[0].instr
    return Module("loop", b.computation)


def arguments(seed):
    rng = np.random.default_rng(seed)

    def floats(dims):
        share = rng.choice([0.3, 1.0])
        return np.where(rng.random(dims) < share, rng.choice([-0.0, -0.0, 0.0, 1], dims), rng.normal(size=dims)).astype(
            "f4"
        )

    return floats(DIMS), floats(200), rng.choice([-1, 0, 1, 1, 2, 3, 38, 39, 40], 200).astype(np.int32)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(leaves(actual)[0].view(np.uint32), leaves(expected)[0].view(np.uint32))


@pytest.mark.parametrize("seed", range(60))
def test_random_steps_keep_every_bit(seed):
    before, after = random_loop(seed), random_loop(seed)
    run(after, *standard.optimisations())
    for args in map(arguments, range(3)):
        assert_same_bits(interpreter.Interpreter(after).run(args), interpreter.Interpreter(before).run(args))


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_steps_when_compiled(seed):
    """Not bit for bit, since a compiled scatter may add in another order."""
    args = arguments(seed)
    actual, expected = tw.compile(str(random_loop(seed)))(*args), interpreter.Interpreter(random_loop(seed)).run(args)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def whole_array_work(step, start=None):
    """What a loop's body does to the whole of its array, once optimised."""
    b = Builder(Computation("main"))
    given, numbers, indices = (
        Array(b, b.parameter(s)) for s in (Shape(F32, DIMS), Shape(F32, (200,)), Shape(S32, (200,)))
    )
    first = given if start is None else full(b, given.shape, start)
    b.computation.root = repeat(
        TRIPS, [first], [numbers, indices], lambda i, x, *tables: [step(Step(random.Random(1), i, *tables), x)]
    )[0].instr
    module = Module("loop", b.computation)
    run(module, *standard.optimisations())
    (loop,) = (instr for instr in module.entry.instructions if isinstance(instr.op, ops.While))
    free = (ops.GetTupleElement, ops.DynamicUpdateSlice, ops.Scatter, ops.Broadcast)
    return [x.op.opcode for x in loop.op.body.instructions if x.shape.dims == DIMS and not isinstance(x.op, free)]


@pytest.mark.parametrize("kind", ["box", "rows", "rows_of_each_batch"])
def test_a_step_does_not_pass_over_the_array(kind):
    def accumulate(parts, x):
        return x + getattr(parts, kind)(full(x.b, x.shape, 0))

    assert whole_array_work(lambda parts, x: where(parts.values(()) > 0, getattr(parts, kind)(x), x)) == []
    assert whole_array_work(accumulate, start=0) == []
    assert whole_array_work(accumulate) == ["conditional"]  # which adds 0 only while a -0 may be there


def test_the_gradient_of_a_guarded_update_does_not_pass_over_the_array():
    def rejoin(parts, x):
        which = parts.values(()) > 0
        return where(which, 0, x) + parts.box(where(which, x, 0))

    assert whole_array_work(rejoin) == ["conditional"]


def test_a_mask_of_one_index_becomes_an_update():
    assert whole_array_work(lambda parts, x: parts.masked(x, [])) == []


@pytest.mark.parametrize("dtype, offset", [(S32, -3), (S32, 0), (S32, 2**31 - 5), (U8, 0), (U8, 250)])
def test_tests_of_the_counter_are_settled_only_where_they_never_change(dtype, offset):
    def build():
        b = Builder(Computation("main"))
        start = Array(b, b.parameter(Shape(S32)))
        b.computation.root = repeat(
            TRIPS, [start], [], lambda i, x: [x * 2 + (i.to(dtype) + offset >= max(offset, 0)).to(S32)]
        )[0].instr
        return Module("loop", b.computation)

    after = build()
    run(after, *standard.optimisations())
    assert interpreter.Interpreter(after).run([np.int32(0)]) == interpreter.Interpreter(build()).run([np.int32(0)])
    tests = [instr for instr in after.instructions() if instr.op == ops.Compare("GE")]
    assert bool(tests) == (offset != 0)


def test_a_vector_of_counters_is_no_counter():
    b = Builder(Computation("main"))
    start = full(b, Shape(S32, (3,)), 0)
    b.computation.root = repeat(TRIPS, [start], [], lambda i, x: [x + Array(i.b, i.b.constant([1, 2, 3], S32))])[
        0
    ].instr
    assert tw.compile(str(Module("loop", b.computation)))().tolist() == [10, 20, 30]
