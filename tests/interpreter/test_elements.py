"""Elementwise rules, against values that Python's integers and fractions give."""

import math
from fractions import Fraction

import numpy as np
import pytest

from thunkwright.interpreter import evaluate
from thunkwright.ir import Shape, define, dtypes, ops
from thunkwright.ir.dtypes import BF16, C64, F8E4M3FN, F8E8M0FNU, F16, F32, F64, S4, S8, S32, S64, U4, U8, U32, U64

pytestmark = pytest.mark.filterwarnings("error")
NAN, INF = math.nan, math.inf


def run(op, dtype, *operands, result=None):
    arrays = [np.array(x, dtype.numpy) for x in operands]
    shapes = [Shape(dtype, x.shape) for x in arrays]
    shape = op.infer(shapes, result and Shape(result))
    return evaluate(define("f", shapes, lambda b, *inputs: b.add(op, *inputs, shape=shape)), arrays)


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "expected"),
    [
        (ops.Divide(), S32, ([7, -7, 5, -(2**31)], [-2, 2, 0, -1]), [-3, -3, -1, -(2**31)]),
        (ops.Divide(), U4, ([7, 9], [0, 2]), [15, 4]),
        (ops.Remainder(), S32, ([7, -7, 5, -(2**31)], [-2, 2, 0, -1]), [1, -1, 5, 0]),
        (ops.Add(), S4, ([7, -8], [1, -1]), [-8, 7]),
        (ops.Power(), S32, ([2, 1, -1, -1, 0, 3], [-1, -5, -3, -2, 0, 21]), [0, 1, -1, 1, 1, 3**21 % 2**32]),
        (ops.Power(), F32, ([-0.0, -INF, NAN], [0.5, 0.5, 0]), [0.0, INF, 1.0]),
        (ops.Power(), F8E8M0FNU, ([2.0**-100, 2.0**-70, 4], [2, 2, 2]), [NAN, 2.0**-127, 16.0]),
        (ops.Atan2(), F8E8M0FNU, ([2.0**-100, 2.0**-100], [2.0**100, 4]), [NAN, 2.0**-102]),
        (ops.ShiftLeft(), S8, ([1, 1, 1], [7, 8, -1]), [-128, 0, 0]),
        (ops.ShiftRightLogical(), S4, ([-1, -1], [1, 4]), [7, 0]),
        (ops.ShiftRightArithmetic(), U8, ([128, 128, 127], [1, 200, 200]), [192, 255, 0]),
        (ops.Clz(), S4, ([0, 1, -1],), [4, 3, 0]),
        (ops.Clz(), U64, ([0, 2**53 + 1, 2**63 - 1],), [64, 10, 1]),
        (ops.PopCount(), S8, ([-1, -128],), [8, 1]),
        (ops.Maximum(), F32, ([-0.0, 0.0, NAN, 1], [0.0, -0.0, 1, NAN]), [0.0, 0.0, NAN, NAN]),
        (ops.Minimum(), BF16, ([-0.0, 0.0, NAN], [0.0, -0.0, 1]), [-0.0, -0.0, NAN]),
        (ops.Sign(), F16, ([-0.0, NAN, -3],), [-0.0, NAN, -1.0]),
        (ops.RoundAway(), F32, ([0.49999997, -0.25, -2.5, 2**23 + 1, INF],), [0.0, -0.0, -3.0, 2.0**23 + 1, INF]),
        (ops.Compare("LT", True), F32, ([-0.0, INF, -NAN, 1], [0.0, NAN, -INF, 1]), [True, True, True, False]),
        (ops.ReducePrecision(5, 10), F32, ([65520, 1e-5, 1 + 2**-11, NAN],), [INF, 0.0, 1.0, NAN]),
        (ops.Sqrt(), C64, ([complex(-4, 0.0), complex(-4, -0.0)],), [2j, complex(0, -2)]),
        (ops.Divide(), C64, ([1 + 1j, 1], [0, complex(INF, INF)]), [complex(INF, INF), complex(0, -0.0)]),
        (ops.Fma(), F32, ([1 + 2**-12], [1 + 2**-12], [2**-70]), [1 + 2**-11 + 2**-23]),
        (ops.Fma(), F64, ([1e308, 1e308, -0.0], [2, 2, 1], [-1e308, -INF, -0.0]), [1e308, -INF, -0.0]),
    ],
)
def test_edge_cases(op, dtype, operands, expected):
    assert repr(run(op, dtype, *operands).astype(np.array(expected).dtype).tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("source", "values", "target", "expected"),
    [
        (F32, [NAN, INF, -INF, 2**31, -1.9], S32, [0, 2**31 - 1, -(2**31), 2**31 - 1, -1]),
        (F64, [2.0**64, -1, 2.0**63], U64, [2**64 - 1, 0, 2**63]),
        (F32, [9, -9], S4, [7, -8]),
        (S32, [17, -1], U4, [1, 15]),
        (F64, [1 + 2**-8 + 2**-40], BF16, [1 + 2**-7]),  # through f32, each of these would tie and round down
        (S64, [2**60 + 2**52 + 1], BF16, [2.0**60 + 2**53]),
        (U32, [2**30 + 2**22 + 1], BF16, [2.0**30 + 2**23]),
        (F64, [1 + 2**-4 + 2**-40, 1000], F8E4M3FN, [1.125, NAN]),
        (F32, [NAN, -0.0], dtypes.PRED, [True, False]),
    ],
)
def test_convert(source, values, target, expected):
    got = run(ops.Convert(), source, values, result=target)
    np.testing.assert_array_equal(got.astype(np.array(expected).dtype if target is not U64 else np.uint64), expected)


def test_bitcast_across_widths_puts_the_low_end_first():
    assert run(ops.BitcastConvert(), U32, 0x04030201, result=U8).tolist() == [1, 2, 3, 4]
    assert run(ops.BitcastConvert(), U8, [0xF1], result=S4).astype(int).tolist() == [[1, -1]]
    assert run(ops.BitcastConvert(), S4, [[1, -1]], result=U8).tolist() == [0xF1]


@pytest.mark.parametrize("dtype", [S64, U64, S32, U32], ids=str)
def test_multiply_high(dtype):
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 200), np.uint64).astype(dtype.numpy).tolist()
    assert run(ops.MulHi(), dtype, a, b).tolist() == [x * y >> dtype.bits for x, y in zip(a, b, strict=True)]


def test_fma_in_double_precision_rounds_once():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 500)) * 2.0 ** rng.integers(-530, 500, (2, 500))
    c = -a * b * rng.choice([1, 1 + 2**-30, 2**-53, 3], 500)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    assert run(ops.Fma(), F64, a, b, c).tolist() == exact
