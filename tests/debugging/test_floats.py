"""check_nan and check_inf."""

import ml_dtypes
import numpy as np
import pytest
from support import devices
from support.debugging import LEVELS, at, dense, draining, entry, loop, looping

import thunkwright as tw
from thunkwright.thunks.tree import Launch, While

X = "x = f32[4] parameter(0)"
ZEROS = "z = f32[] constant(0)\nzeros = f32[4] broadcast(z), dimensions={}"


def failure(text, *arguments, **options):
    with pytest.raises(FloatingPointError) as caught:
        tw.compile(text, **options or {"check_nan": "fail"})(*arguments)
    assert isinstance(caught.value, tw.Error)
    return str(caught.value)


def test_the_op_and_turn_are_named_in_a_loop_that_is_otherwise_one_kernel():
    plain = list(tw.compile(draining()).thunks.walk())
    assert [x.kernel.name for x in plain if isinstance(x, Launch)][-1] == "loop"
    assert not any(isinstance(x, While) for x in plain)
    text = failure(draining(), LEVELS)
    assert "sqrt made a NaN at model.py:3, in turn 37 of the loop at model.py:7" in text
    assert "element [1] of f32[3] root" in text
    assert "operand 0 is -0.5, from subtract at model.py:2" in text


@pytest.mark.parametrize(("width", "turns", "turn"), [(3, 5, 2), (8192, 41, 37)], ids=["short", "large"])
def test_turns_are_counted_in_loops_that_would_be_unrolled_or_are_updated_in_place(width, turns, turn):
    levels = np.full(width, 99, np.float32)
    levels[-1] = turn + 0.5
    text = failure(draining(width, turns), levels)
    assert f"in turn {turn} of" in text
    assert f"element [{width - 1}]" in text


def test_nested_loops_give_a_turn_each():
    row = ["f32[4]"]
    inner = loop("inner", row, 10, "y0 = f32[4] multiply(x0, x0)")
    outer = loop("outer", row, 3, looping("inner", row, "x0", line=5), "y0 = f32[4] get-tuple-element(inner), index=1")
    text = entry(
        X, looping("outer", row, "x", line=9), "ROOT y = f32[4] get-tuple-element(outer), index=1", before=inner + outer
    )
    start = np.float32(2 ** (1.5 / 64))  # 13 squarings pass 2**128
    found = failure(text, np.float32([1, 1, start, 1]), check_inf="fail")
    assert "in turn 2 of the loop at model.py:5, in turn 1 of the loop at model.py:9" in found


def test_a_clean_run_gives_the_same_bits():
    checked = tw.compile(draining(), check_nan="fail", check_inf="fail", guard_pages=True)
    assert checked(LEVELS + 100).tobytes() == tw.compile(draining())(LEVELS + 100).tobytes()


def test_a_nan_that_a_select_drops_is_not_blamed():
    text = entry(
        X,
        ZEROS,
        "positive = pred[4] compare(x, zeros), direction=GT",
        f"l = f32[4] log(x), {at(1)}",
        "safe = f32[4] select(positive, l, zeros)",
        f"ROOT r = f32[4] sqrt(safe), {at(2)}",
    )
    tw.compile(text, check_nan="fail")(np.float32([-1, 2, 3, 4]))
    assert "sqrt made a NaN at model.py:2\n  it is element [2]" in failure(text, np.float32([-1, 2, 0.5, 4]))


def test_an_operand_that_is_overwritten_is_shown_as_it_was():
    text = entry("x = f32[4096] parameter(0)", "ROOT y = f32[4096] log(x)")
    found = failure(text, np.full(4096, -3, np.float32), check_nan="fail", donate=[0])
    assert "operand 0 is -3.0, from argument 0 (x)" in found
    assert found.startswith("<text>:3:") or ":3:" in found.splitlines()[0]


def test_a_nan_from_an_infinity_names_both_ops():
    text = entry(X, f"e = f32[4] exponential(x), {at(1)}", f"ROOT y = f32[4] divide(e, e), {at(2)}")
    found = failure(text, np.float32([1, 100, 1, 1]))
    assert "divide made a NaN at model.py:2" in found
    assert "the infinity was made by exponential at model.py:1:\n    operand 0 is 100.0" in found


def test_a_mask_of_infinities_is_nobodys_fault_but_a_chosen_nan_is():
    def masked(fill):
        fills = f"c = f32[] constant({fill})\nfills = f32[4] broadcast(c), dimensions={{}}"
        return entry(
            X, ZEROS, fills, "p = pred[4] compare(x, zeros), direction=GT", "ROOT y = f32[4] select(p, x, fills)"
        )

    x = np.float32([1, -1, 1, 1])
    assert tw.compile(masked("-inf"), check_inf="fail")(x)[1] == -np.inf
    assert "select made a NaN" in failure(masked("nan"), x)


def test_a_nan_in_an_argument_blames_no_op():
    text = entry(X, "ROOT y = f32[4] log(x)")
    assert "argument 0 (x) of" in failure(text, np.float32([1, np.nan, 1, 1]))
    assert "element [3]" in failure(text, np.float32([1, np.nan, 1, -1]))
    tw.compile(entry(X, "ROOT y = pred[4] compare(x, x), direction=NE"), check_nan="fail")(np.full(4, np.nan, "f"))


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("bf16", ml_dtypes.bfloat16), ("f64", np.float64)])
def test_a_packed_operand_is_read_by_its_layout(name, dtype):
    x, w = np.ones((64, 48), dtype), np.ones((48, 70), dtype)
    w[5, 69] = -100
    found = failure(dense(dtype=name), x, w)
    assert "log made a NaN at model.py:2\n  it is element [0, 69]" in found
    assert "operand 0 is -53" in found


def test_a_custom_call_is_blamed_whole_and_not_run_again():
    calls = []
    tw.register_custom_call("spoil", lambda x: calls.append(1) or x * np.float32(np.nan))
    found = failure(entry(X, 'ROOT y = f32[4] custom-call(x), custom_call_target="spoil"'), np.float32([1, 2, 3, 4]))
    assert "spoil made a NaN" in found
    assert "operand 0 is f32[4] (finite from 1.0 to 4.0)" in found
    assert calls == [1]


def test_warn_reports_each_op_once_and_finishes():
    executable = tw.compile(draining(), check_nan="warn")
    with pytest.warns(RuntimeWarning, match="sqrt made a NaN .* turn 37") as caught:
        first, second = executable(LEVELS), executable(LEVELS)
    assert len(caught) == 1
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, tw.compile(draining())(LEVELS))


def test_the_device_is_named():
    text = devices.program(X, "l = f32[4] log(x)", "ROOT r = f32[4] all-reduce(l), to_apply=combine", replicas=2)
    with pytest.raises(tw.Error, match=r"log made a NaN \(on device 1\)"):
        tw.compile(text, check_nan="fail").run_replicated([(np.ones(4, "f"),), (-np.ones(4, "f"),)])


def test_the_cache_serves_no_unchecked_code(cache_folder):
    for _ in range(2):
        assert np.isnan(tw.compile(draining())(LEVELS)).any()
        assert "turn 37" in failure(draining(), LEVELS)


@pytest.mark.parametrize("options", [{"check_nan": "warn"}, {"checksums_to": "x"}, {"profile_to": "x"}])
def test_the_interpreter_refuses(options):
    with pytest.raises(tw.Error, match="use the cpu backend"):
        tw.compile(draining(), "interpreter", **options)


@pytest.mark.parametrize(("width", "turns"), [(3, 100), (8192, 41)])
def test_the_check_works_on_the_simulated_gpu(width, turns):
    found = failure(draining(width, turns), np.full(width, 7.5, np.float32), backend="cuda-sim", check_nan="fail")
    assert "sqrt made a NaN at model.py:3, in turn 7 of" in found
