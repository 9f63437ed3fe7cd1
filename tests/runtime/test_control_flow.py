"""Each program runs in the native driver, in the plain executor, and with guard pages."""

import numpy as np
import pytest
from support.programs import Sketch, elementwise, shape

import thunkwright as tw
from thunkwright.thunks.tree import CommandBuffer, Conditional, Copy, HostCall, Sequential, While

S32 = shape("s32")


@pytest.fixture(params=[{}, {"disable_passes": ["convert_to_command_buffers"]}, {"guard_pages": True}], ids=str)
def mode(request):
    return request.param


def update(where, formula):
    return elementwise(formula, [where], where)


@pytest.mark.parametrize("turns", [0, 1, 7])
def test_a_counted_loop_never_runs_its_condition(mode, turns):
    s = Sketch()
    x, y = s.parameter(S32), s.buffer("result", S32)
    inner = While(Sequential([]), Sequential([update(y, lambda a: a + 1)]), None, 3)
    loop = While(Sequential([update(y, lambda a: a + 1000)]), Sequential([inner]), None, turns)
    exe = s.load([Copy(x, y), loop], y, **mode)
    assert [exe(5), exe(6)] == [5 + 3 * turns, 6 + 3 * turns]


def test_a_loop_tests_its_predicate_first(mode):
    s = Sketch()
    x, y, more = s.parameter(S32), s.buffer("result", S32), s.buffer("temp", shape("pred"))
    loop = While(
        Sequential([elementwise(lambda a: a < 100, [y], more)]), Sequential([update(y, lambda a: a * 2)]), more
    )
    exe = s.load([Copy(x, y), loop], y, **mode)
    assert [exe(3), exe(100)] == [192, 100]


@pytest.mark.parametrize(
    ("dtype", "choices"), [("pred", {True: 0, False: 1}), ("s32", {0: 0, 1: 1, 2: 2, 3: 2, -1: 2, -(2**31): 2})]
)
def test_branches(mode, dtype, choices):
    s = Sketch()
    selector, y = s.parameter(shape(dtype)), s.buffer("result", S32)
    branches = [Sequential([Copy(s.constant(np.int32(n)), y)]) for n in range(max(choices.values()) + 1)]
    exe = s.load([Conditional(selector, branches), update(y, lambda a: a + 10)], y, **mode)
    assert {choice: exe(choice) - 10 for choice in choices} == choices


@pytest.mark.parametrize("size", [0, 1, 262_143, 262_145, 1_000_003])
def test_copies(mode, size):
    s = Sketch()
    x, y = s.parameter(shape("u8", size)), s.buffer("result", shape("u8", size))
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    np.testing.assert_array_equal(s.load([Copy(x, y)], y, threads=3, **mode)(data), data)


def test_state_lasts_between_calls_and_starts_afresh_in_each_executable(mode):
    s = Sketch()
    counter, y = s.constant(np.int32(40), "state"), s.buffer("result", S32)
    for _ in range(2):
        exe = s.load([update(counter, lambda a: a + 1), Copy(counter, y)], y, **mode)
        assert [exe(), exe()] == [41, 42]


def test_host_calls_run_inside_loops_between_native_thunks(mode):
    seen = []

    def double(inputs, outputs):
        seen.append((int(inputs[0]), inputs[0].flags.writeable))
        outputs[0][...] = 2 * inputs[0]

    s = Sketch()
    x, t, y = s.parameter(S32), s.buffer("temp", S32), s.buffer("result", S32)
    body = Sequential([elementwise(lambda a: a + 1, [y], t), HostCall(double, [t], [y])])
    exe = s.load([Copy(x, y), While(Sequential([]), body, None, 3)], y, **mode)
    assert exe(0) == 14
    assert seen == [(1, False), (3, False), (7, False)]


def test_an_exception_in_a_host_call_reaches_the_caller():
    s = Sketch()
    x, y = s.parameter(S32), s.buffer("result", S32)
    exe = s.load([HostCall(lambda inputs, outputs: outputs[0].fill(6 // int(inputs[0])), [x], [y])], y)
    with pytest.raises(ZeroDivisionError):
        exe(0)
    assert exe(2) == 3


def test_conversion_takes_every_run_that_needs_no_python():
    s = Sketch()
    x, y = s.parameter(S32), s.buffer("result", S32)
    native = While(Sequential([]), Sequential([Copy(x, y)]), None, 2)
    mixed = While(Sequential([]), Sequential([HostCall(print, [], []), Copy(x, y)]), None, 0)
    kinds = [line.split("(")[0].rstrip() for line in s.load([Copy(x, y), native, mixed], y).thunks.lines()]
    assert kinds == [
        "Sequential",
        "  CommandBuffer",
        "    Sequential",
        "      Copy",
        "      While x2",
        "        Sequential",
        "        Sequential",
        "          Copy",
        "  While x0",
        "    Sequential",
        "    Sequential",
        "      HostCall",
        "      CommandBuffer",
        "        Sequential",
        "          Copy",
    ]


def test_a_users_pass_can_allocate_and_add_thunks():
    def through_scratch(program, context):
        [copy] = program.root.thunks
        scratch = type(copy.source)(program.allocate(64), 0, S32, 4)
        program.root.thunks = [Copy(copy.source, scratch), elementwise(lambda a: -a, [scratch], copy.destination)]
        return True

    s = Sketch()
    x, y = s.parameter(S32), s.buffer("result", S32)
    exe = s.load([Copy(x, y)], y, thunk_passes=[through_scratch])
    assert (exe(4), exe.temp_bytes) == (-4, 64)
    assert [type(thunk) for thunk in exe.thunks.thunks] == [CommandBuffer]


def test_a_pass_must_report():
    with pytest.raises(tw.Error, match="returned None"):
        Sketch().load([], [], thunk_passes=[lambda program, context: None])
