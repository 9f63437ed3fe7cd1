"""Seeded programs, dense in the patterns that the rules look for, keep their values."""

import math
import random

import numpy as np
import pytest
from support.passes import AWKWARD, assert_same_values, run

from thunkwright import passes
from thunkwright.ir import Builder, Computation, Module, Shape, define, ops, reducer
from thunkwright.ir.dtypes import F32, S32


class Chain:
    """Each step applies a random op to the value so far."""

    def __init__(self, rng):
        self.rng = rng
        self.b = Builder(Computation("main"))
        self.dtype = rng.choice([F32, F32, S32])

    def size(self):
        return self.rng.choice([1, 1, 2, 3, 4, 5] * 5 + [0])

    def shuffled(self, count):
        return self.rng.sample(range(count), count)

    def subset(self, count):
        return tuple(d for d in range(count) if self.rng.random() < 0.5)

    def value(self, dims):
        b, shape, choice = self.b, Shape(self.dtype, tuple(dims)), self.rng.random()
        if choice < 0.3:
            return b.full(shape, self.rng.choice([0, 1, -1, 2] + (AWKWARD if self.dtype is F32 else [])))
        if choice < 0.6:
            placed = self.subset(len(dims))
            return b.broadcast(b.parameter(shape.with_dims(dims[d] for d in placed)), dims, placed)
        return b.parameter(shape)

    def indices(self, dims):
        if self.rng.random() < 0.5:
            return self.b.parameter(Shape(S32, dims))
        return self.b.constant(np.reshape([self.rng.randint(-1, 3) for _ in range(math.prod(dims))], dims), S32)

    def broadcast(self, x):
        dims = [self.size() for _ in range(x.shape.rank + self.rng.randint(0, 1))]
        placed = self.shuffled(len(dims))[: x.shape.rank]
        for d, size in zip(placed, x.shape.dims, strict=True):
            dims[d] = dims[d] if size == 1 else size
        return self.b.add(ops.Broadcast(tuple(placed)), x, shape=x.shape.with_dims(dims))

    def reshape(self, x):
        dims = [size for size in x.shape.dims if size != 1 or self.rng.random() < 0.5]
        place = self.rng.randint(0, len(dims))
        dims[place : place + 2] = self.rng.choice(
            [[math.prod(dims[place : place + 2])], [1, *dims[place : place + 2]], dims[place : place + 2][::-1]]
        )
        return self.b.reshape(x, dims)

    def transpose(self, x):
        return self.b.add(ops.Transpose(tuple(self.shuffled(x.shape.rank))), x)

    def reverse(self, x):
        return self.b.add(ops.Reverse(self.subset(x.shape.rank)), x)

    def slice(self, x):
        starts = [self.rng.randrange(size or 1) for size in x.shape.dims]
        ends = [self.rng.randint(min(s + 1, n), n) for s, n in zip(starts, x.shape.dims, strict=True)]
        return self.b.add(
            ops.Slice(tuple((s, e, self.rng.randint(1, 3)) for s, e in zip(starts, ends, strict=True))), x
        )

    def pad(self, x):
        r = self.rng.randint
        padding = tuple((r(-min(size, 1), 2), r(0, 1), r(0, 1)) for size in x.shape.dims)
        return self.slice(self.b.add(ops.Pad(padding), x, self.value(())))

    def concatenate(self, x):
        if not x.shape.rank:
            return x
        axis, dims = self.rng.randrange(x.shape.rank), x.shape.dims
        pieces = [x, *(self.value((*dims[:axis], self.size(), *dims[axis + 1 :])) for _ in range(2))]
        return self.slice(self.b.add(ops.Concatenate((axis,)), *self.rng.sample(pieces, 3)))

    def elementwise(self, x):
        op = self.rng.choice([ops.Add, ops.Subtract, ops.Multiply, ops.Maximum, ops.Minimum])
        return self.b.add(op(), *self.rng.sample([x, self.value(x.shape.dims), x], 2))

    def reduce(self, x):
        return self.b.reduce(x, ops.Add(), 0, self.subset(x.shape.rank))

    def dot(self, x):
        order = self.shuffled(x.shape.rank)
        batch, summed = order[: (split := self.rng.randint(0, len(order)))], order[split:][: self.rng.randint(0, 1)]
        y = self.transpose(self.value([x.shape.dims[d] for d in batch + summed] + [self.size()]))
        places = [y.op.dimensions.index(d) for d in range(len(batch + summed))]
        op = ops.Dot(tuple(summed), tuple(places[split:]), tuple(batch), tuple(places[:split]))
        return self.transpose(self.b.add(op, x, y))

    def gather_and_scatter(self, x):
        rank = x.shape.rank
        if not x.shape.size:
            return x
        indexed, dropped = tuple(self.shuffled(rank)[: self.rng.randint(0, rank)]), self.subset(rank)
        sizes = tuple(1 if d in dropped else self.rng.randint(1, size) for d, size in enumerate(x.shape.dims))
        window, dims = tuple(range(1, rank - len(dropped) + 1)), (self.rng.choice([1, 1, 1, 2]), len(indexed))
        windows = self.b.add(ops.Gather(window, dropped, indexed, 1, sizes), x, self.indices(dims))
        op = ops.Scatter(window, dropped, indexed, 1, reducer(ops.Add(), self.dtype))
        return self.b.add(op, x, self.indices(dims), windows)

    def module(self):
        steps = [self.broadcast, self.reshape, self.transpose, self.elementwise] * 2
        steps += [self.reverse, self.slice, self.pad, self.concatenate, self.reduce, self.dot, self.gather_and_scatter]
        values = [self.value([self.size() for _ in range(self.rng.randint(0, 3))])]
        while len(values) < 7 and values[-1].shape.size < 500:
            values.append(self.rng.choice(steps)(values[-1]))
        self.b.computation.root = self.b.pack([values[-1], self.rng.choice(values)])
        return Module("chain", self.b.computation)


def random_loop(rng, b, inputs, depth):
    """A loop whose elements are at random invariant, permuted, constant, repeated or unread."""
    shape = Shape(S32, (20,))
    initial = [rng.choice([*inputs, b.full(shape, 2)]) for _ in range(rng.randint(1, 5))]
    start = b.pack([b.constant(0, S32), *initial])
    trips = rng.choice([0, 1, 2, 3, 9])

    def test(b, state):
        limit = b.constant(trips, S32)
        if rng.random() < 0.2:
            limit = b.add(ops.And(), limit, b.reshape(b.slice(b.element(state, 1), 0, 0, 1), ()))
        return b.add(ops.Compare("LT"), b.element(state, 0), limit)

    def step(b, state):
        counter, *old = b.unpack(state)
        values = [*old, b.broadcast(counter, shape.dims)]
        for _ in range(rng.randint(0, 4)):
            values.append(b.add(rng.choice([ops.Add, ops.Multiply, ops.Subtract])(), *rng.choices(values, k=2)))
        if depth and rng.random() < 0.4:
            values += random_loop(rng, b, values, depth - 1)
        new = [x if rng.random() < 0.4 else rng.choice(values) for x in old]
        return b.pack([b.add(ops.Add(), counter, b.constant(1, S32)), *new])

    loop = b.add(ops.While(define("test", [start.shape], test), define("step", [start.shape], step)), start)
    return [b.element(loop, i + 1) for i in rng.sample(range(len(initial)), rng.randint(1, len(initial)))]


def loops_module(rng):
    return Module("loops", define("main", [Shape(S32, (20,))] * 2, lambda b, *xs: b.pack(random_loop(rng, b, xs, 1))))


def check(module, *steps):
    rewritten = module.clone()
    run(rewritten, *steps)
    assert_same_values(module, rewritten, rounds=2)
    return rewritten


@pytest.mark.parametrize("batch", range(4))
def test_chains(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        check(Chain(random.Random(seed)).module(), *passes.standard.optimisations())


@pytest.mark.parametrize("batch", range(2))
def test_loops(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        module = loops_module(random.Random(seed))
        check(module, *passes.standard.optimisations())
        check(module, passes.hoist_invariants, passes.simplify_loops)
