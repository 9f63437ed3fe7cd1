"""Whole programs: the order of reducers, the shortcuts that must not show, state and refusals."""

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.errors import UnsupportedError
from thunkwright.interpreter import Interpreter, check_supported

pytestmark = pytest.mark.filterwarnings("error")


def run(text, *args):
    return Interpreter(tw.parse(text)).run(args)


def binary(body, dtype="s32"):
    return f"f {{ a = {dtype}[] parameter(0)  b = {dtype}[] parameter(1)  {body} }}\n"


HORNER = binary("twice = s32[] add(a, a)  ROOT r = s32[] subtract(b, twice)")  # neither associative nor commutative


def horner(total, values):
    for value in values:
        total = (int(value) - 2 * total + 2**31) % 2**32 - 2**31
    return total


@pytest.mark.parametrize("length", [0, 1, 7, 200])
def test_an_unknown_reducer_runs_in_index_order_from_one_initial_value(length):
    x = np.arange(length, dtype=np.int32)
    entry = f"x = s32[{length}] parameter(0)  i = s32[] constant(5)  ROOT r = s32[] reduce(x, i), dimensions={{0}}"
    assert run(f"{HORNER} ENTRY e {{ {entry}, to_apply=f }}", x) == horner(5, x)


def test_scatter_applies_repeated_indices_in_order_and_skips_those_outside():
    text = f"""{HORNER} ENTRY e {{ x = s32[2] constant({{3, 4}})  i = s32[5] constant({{1, 2, 1, -1, 1}})
      u = s32[5] constant({{10, 20, 30, 40, 50}})
      ROOT r = s32[2] scatter(x, i, u), update_window_dims={{}}, inserted_window_dims={{0}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=f }}"""
    assert run(text).tolist() == [3, horner(4, [10, 30, 50])]


@pytest.mark.parametrize("body", ["ROOT r = s32[] add(a, b)", "n = s32[] negate(b)  ROOT r = s32[] subtract(a, n)"])
def test_windows_skip_padding_and_holes(body):
    text = f"""{binary(body)} ENTRY e {{ x = s32[3] constant({{1, 10, 100}})  i = s32[] constant(1000)
      ROOT r = s32[5] reduce-window(x, i), window={{size=3 pad=2_0 lhs_dilate=2}}, to_apply=f }}"""
    assert run(text).tolist() == [1001, 1001, 1011, 1010, 1110]


def test_a_reducer_with_control_flow_runs_element_by_element():
    text = """
    more { s = s32[] parameter(0)  n = s32[] constant(10)  ROOT r = pred[] compare(s, n), direction=LT }
    double { s = s32[] parameter(0)  ROOT r = s32[] add(s, s) }
    f { a = s32[] parameter(0)  ROOT r = s32[] while(a), condition=more, body=double }
    ENTRY e { x = s32[3] constant({1, 3, 11})  ROOT r = s32[3] map(x), dimensions={0}, to_apply=f }"""
    assert run(text).tolist() == [16, 12, 11]


def test_a_narrow_sum_accumulates_wider():
    text = f"""{binary("ROOT r = f16[] add(a, b)", "f16")} ENTRY e {{ x = f16[4096] parameter(0)  z = f16[] constant(0)
      ROOT r = f16[] reduce(x, z), dimensions={{0}}, to_apply=f }}"""
    assert run(text, np.ones(4096, np.float16)) == 4096


@pytest.mark.parametrize("length", [0, 1, 2, 13, 100])
def test_sort_by_any_comparator_is_stable(length):
    key = "m = s32[] constant(7)  p = s32[] and(a, m)  q = s32[] and(b, m)  ROOT r = pred[] compare(p, q), direction=LT"
    x, shape = np.random.default_rng(0).integers(0, 99, (3, length), np.int32), f"s32[3,{length}]"
    text = (
        f"{binary(key)} ENTRY e {{ x = {shape} parameter(0)  ROOT r = {shape} sort(x), dimensions={{1}}, to_apply=f }}"
    )
    assert run(text, x).tolist() == [sorted(row, key=lambda n: n & 7) for row in x.tolist()]


@pytest.mark.parametrize(("second", "expected"), [("y", [0, 0, 0]), ("x", [1, 1, 0]), ("new", [1, 1, 1])])
def test_a_loop_that_updates_its_state_spoils_no_other_value(second, expected):
    state = "(s32[], s32[3], s32[3])"
    text = f"""
    more {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(3)
      ROOT r = pred[] compare(i, n), direction=LT }}
    step {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0
      x = s32[3] get-tuple-element(s), index=1  y = s32[3] get-tuple-element(s), index=2
      one = s32[] constant(1)  row = s32[1] reshape(one)  next = s32[] add(i, one)
      new = s32[3] dynamic-update-slice(x, row, i)  ROOT r = {state} tuple(next, new, {second}) }}
    ENTRY e {{ x = s32[3] parameter(0)  i = s32[] constant(0)  s = {state} tuple(i, x, x)
      ROOT r = {state} while(s), condition=more, body=step }}"""
    x = np.zeros(3, np.int32)
    _, updated, other = run(text, x)
    assert (x.tolist(), updated.tolist(), other.tolist()) == ([0, 0, 0], [1, 1, 1], expected)


@pytest.mark.parametrize(
    ("algorithm", "state", "expected"),
    [  # the generators' known answers for a zero key and counter
        ("rng_three_fry", [0, 1], [0x6B200159, 0x99BA4EFE]),
        ("rng_philox", [0, 1, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ],
)
def test_random_bits(algorithm, state, expected):
    shape = f"u64[{len(state)}]"
    text = f"""ENTRY e {{ s = {shape} parameter(0)
      ROOT r = ({shape}, u32[{len(expected)}]) rng-bit-generator(s), algorithm={algorithm} }}"""
    assert [x.tolist() for x in run(text, np.zeros(len(state), np.uint64))] == [state, expected]


def test_the_random_counter_carries_over_between_runs():
    interpreter = Interpreter(tw.parse("ENTRY e { ROOT r = u64[2] rng-get-and-update-state(), delta=7 }"))
    first, second = interpreter.run([]), interpreter.run([])
    assert (second - first).tolist() == [7, 0]


def test_scan_and_shuffle():
    text = f"""{binary("s = s32[] add(a, b)  ROOT r = (s32[], s32[]) tuple(s, s)")}
    ENTRY e {{ x = s32[3] constant({{1, 10, 100}})  z = s32[] constant(0)
      y = s32[3] shuffle(x), dimensions={{0}}, mode=rotate, shifts={{1}}
      ROOT r = (s32[3], s32[]) scan(y, z), dimensions={{0}}, num_carries=1, is_reverse=true, to_apply=f }}"""
    assert [x.tolist() for x in run(text)] == [[111, 101, 1], 111]


def test_ragged_dot_leaves_rows_past_the_last_group_zero():
    text = """ENTRY e { x = s32[4,1] constant({{1}, {2}, {3}, {4}})  w = s32[2,1,1] constant({{{10}}, {{100}}})
      g = s32[2] constant({2, 1})
      ROOT r = s32[4,1] ragged-dot(x, w, g), lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0},
        rhs_group_dims={0} }"""
    assert run(text).tolist() == [[10], [20], [300], [0]]


def test_old_dumps_give_starts_as_one_vector():
    text = """ENTRY e { x = s32[2,2] constant({{1, 2}, {3, 4}})  i = s32[2] parameter(0)
      ROOT r = s32[1,1] dynamic-slice(x, i), dynamic_slice_sizes={1,1} }"""
    starts = np.array([9, 0], np.int32)
    assert run(text, starts).tolist() == tw.compile(text, backend="interpreter")(starts).tolist() == [[3]]


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        ("constant({...})", "constant r"),
        ('custom-call(), custom_call_target="n0"', "n0"),
    ],
)
def test_what_cannot_run_is_named_before_anything_runs(instruction, named):
    with pytest.raises(UnsupportedError, match=named):
        check_supported(tw.parse(f"ENTRY e {{ ROOT r = u32[2] {instruction} }}"))
