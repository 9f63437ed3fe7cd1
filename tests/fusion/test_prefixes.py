"""Prefixes take linear work, whatever their reducer."""

import numpy as np
import pytest
from support.native import agrees, whole_numbers

import thunkwright as tw

# Composing x -> a * x + b is associative, and does not commute.
COMPOSE = """
compose {
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  c = s32[] parameter(2)
  d = s32[] parameter(3)
  ROOT composed = (s32[], s32[]) tuple(s32[] multiply(a, c), s32[] add(s32[] multiply(b, c), d))
}"""


def composition(dims, axis, size, low, high):
    sizes = "x".join(str(size if d == axis else 1) for d in range(len(dims)))
    pads = "x".join(f"{low}_{high}" if d == axis else "0_0" for d in range(len(dims)))
    given = f"s32{list(dims)}"
    result = f"s32{[n + low + high - size + 1 if d == axis else n for d, n in enumerate(dims)]}"
    return f"""{COMPOSE}
    ENTRY main {{
      a = {given} parameter(0)
      b = {given} parameter(1)
      one = s32[] constant(1)
      zero = s32[] constant(0)
      ROOT r = ({result}, {result}) reduce-window(a, b, one, zero), window={{size={sizes} pad={pads}}}, to_apply=compose
    }}"""


@pytest.mark.parametrize("is_backwards", [False, True])
@pytest.mark.parametrize(
    "dims, axis, size, low, high",
    [((9,), 0, 9, 8, 0), ((3, 65, 2), 1, 65, 64, 0), ((2, 200), 1, 200, 200, -1), ((70, 3), 0, 90, 80, -4)],
)
def test_a_reducer_that_does_not_commute(dims, axis, size, low, high, is_backwards):
    program = composition(dims, axis, size, *((high, low) if is_backwards else (low, high)))
    agrees(program, 2 * whole_numbers(*dims, dtype=np.int32) + 1, whole_numbers(*dims, dtype=np.int32, seed=1))


def test_a_long_prefix_has_no_windows_left():
    count = 300_000
    program = composition((count,), 0, count, count - 1, 0)
    assert "reduce-window" not in tw.compiler.emit(program, "hlo")
    steps = whole_numbers(count, dtype=np.int32)
    np.testing.assert_array_equal(tw.compile(program)(np.ones(count, np.int32), steps)[1], np.cumsum(steps))


@pytest.mark.parametrize("window", ["size=20x30 pad=19_0x0_29", "size=20x3 pad=20_0x1_0", "size=1x40 pad=0_0x39_0"])
def test_sums_from_an_end(window):
    rows, columns = (21, 29) if "x3 " in window else (20, 30)
    program = f"""
    add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    ENTRY main {{
      x = f32[20,30] parameter(0)
      zero = f32[] constant(0)
      ROOT r = f32[{rows},{columns}] reduce-window(x, zero), window={{{window}}}, to_apply=add
    }}"""
    agrees(program, whole_numbers(20, 30))


def test_a_reducer_with_a_branch():
    program = """
    first { x = f32[] parameter(0)  ROOT y = f32[] negate(f32[] negate(x)) }
    larger {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      wins = pred[] compare(a, b), direction=GT
      ROOT c = f32[] conditional(wins, a, b), true_computation=first, false_computation=first
    }
    ENTRY main {
      x = f32[100] parameter(0)
      least = f32[] constant(-inf)
      ROOT r = f32[100] reduce-window(x, least), window={size=100 pad=99_0}, to_apply=larger
    }"""
    values = np.sin(np.arange(100, dtype=np.float32) ** 2) * np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(tw.compile(program)(values), np.maximum.accumulate(values))
