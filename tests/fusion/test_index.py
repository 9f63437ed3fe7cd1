import itertools
import math
import random

import numpy as np
import pytest

from thunkwright.fusion.loops.index import ZERO, Var, flatten, reshape


def value(index, point):
    result = index.where({var: ZERO + number for var, number in point.items()})
    assert not result.terms
    return result.constant


@pytest.mark.parametrize("seed", range(20))
def test_simplified_arithmetic_keeps_values_and_bounds(seed):
    draw = random.Random(seed)
    for _ in range(20):
        variables = [Var(name, draw.choice([2, 3, 4, 8])) for name in "ijk"]
        points = list(itertools.product(*(range(var.extent) for var in variables)))
        index, numbers = ZERO, np.zeros(len(points), int)
        for _ in range(8):
            n, which = draw.choice([-3, -1, 1, 2, 3, 4, 6, 8, 16]), draw.randrange(3)
            step = draw.choice(["add", "add", "shift", "divide", "modulo", "guard"])
            if step == "add":
                index, numbers = index + variables[which].index * n, numbers + np.array(points)[:, which] * n
            elif step == "shift":
                index, numbers = index + n, numbers + n
            elif step == "divide":
                index, numbers = index // abs(n), numbers // abs(n)
            elif step == "modulo":
                index, numbers = index % abs(n), numbers % abs(n)
            elif numbers.min() >= 0:
                index = index.guarded(int(numbers.max()) + 1)
        assert [value(index, dict(zip(variables, point, strict=True))) for point in points] == numbers.tolist()
        assert index.low <= numbers.min() and numbers.max() <= index.high


@pytest.mark.parametrize(
    ("dims", "new_dims"),
    [((24,), (2, 3, 4)), ((6, 4), (4, 6)), ((2, 1, 12), (2, 3, 1, 4)), ((5, 6), (30,)), ((1,), ())],
)
def test_a_reshape_of_memory_is_contiguous(dims, new_dims):
    variables = [Var("i", size) for size in dims]
    index = tuple(var.index for var in variables)
    assert flatten(reshape(index, dims, new_dims), new_dims) == flatten(index, dims)
    for number in range(math.prod(dims)):
        point = dict(zip(variables, map(int, np.unravel_index(number, dims)), strict=True))
        assert tuple(value(i, point) for i in reshape(index, dims, new_dims)) == np.unravel_index(number, new_dims)


def test_lanes_stay_contiguous_under_a_quotient_that_they_cannot_cross():
    step, lane = Var("step", 12), Var("lane", 16)
    position = step.index * 16 + lane.index
    assert (position // 64 * 1000 + position % 64).stride(lane) == 1
    assert (position // 40 * 1000 + position % 40).stride(lane) is None
