import operator
import random

import pytest
from support.passes import assert_same_values, opcodes, run

from thunkwright import Error, analysis, passes, text
from thunkwright.analysis.loops import count_steps
from thunkwright.ir import dtypes, ops, verify

COMPARE = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def counted(trips, work="negate(x)", test="", elements=""):
    state = "(s32[], f32[2,2])"
    return text.parse(f"""
        test {{
          s = {state} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          n = s32[] constant({trips})
          {test}
          ROOT more = pred[] compare(i, n), direction=LT
        }}
        step {{
          s = {state} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          x = f32[2,2] get-tuple-element(s), index=1
          one = s32[] constant(1)
          j = s32[] add(i, one)
          y = f32[2,2] {work}
          {elements}
          ROOT t = {state} tuple(j, y)
        }}
        ENTRY main {{
          x = f32[2,2] parameter(0)
          zero = s32[] constant(0)
          start = {state} tuple(zero, x)
          loop = {state} while(start), condition=test, body=step
          ROOT y = f32[2,2] get-tuple-element(loop), index=1
        }}""")


def the_loop(module):
    (loop,) = module.entry.callers
    return loop


@pytest.mark.parametrize("dtype", [dtypes.S8, dtypes.U8, dtypes.S4], ids=str)
def test_trip_counts_match_a_simulation(dtype):
    rng, modulus = random.Random(0), 1 << dtype.bits
    least = -modulus // 2 if dtype.kind == "signed" else 0
    for _ in range(3000):
        start, step, limit = (
            rng.choice([least, least + modulus - 1, 1, least + rng.randrange(modulus)]) for _ in "abc"
        )
        direction = rng.choice(list(COMPARE))
        values = ((start + k * step - least) % modulus + least for k in range(modulus + 1))
        expected = next((k for k, value in enumerate(values) if not COMPARE[direction](value, limit)), None)
        assert count_steps(start, step, direction, limit, dtype) == expected, (start, step, direction, limit)


@pytest.mark.parametrize(("trips", "remains"), [(0, False), (1, False), (2, True)])
def test_a_loop_with_a_dot_goes_only_below_two_trips(trips, remains):
    module = counted(trips, "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}")
    before = module.clone()
    run(module, *passes.standard.optimisations())
    assert ("while" in opcodes(module)) == remains
    assert_same_values(before, module)


@pytest.mark.parametrize("place", ["test", "elements"])
def test_side_effects_stay_in_the_loop(place):
    module = counted(2, **{place: "r = u64[2] rng-get-and-update-state(), delta=1"})
    run(module, *passes.standard.optimisations())
    assert "while" in opcodes(module) and "rng-get-and-update-state" in opcodes(module)
    assert not any(isinstance(instr.op, ops.RngGetAndUpdateState) for instr in module.entry.instructions)


@pytest.mark.parametrize(("trips", "factor"), [(10, 2), (11, 2), (11, 3), (2, 5), (4, 1)])
def test_unroll_peels_the_remainder(trips, factor):
    module = counted(trips, "add(x, x)")
    before = module.clone()
    run(module, passes.record_trip_counts)
    loop = passes.loops.unroll(the_loop(module), factor)
    verify(module)
    assert loop is the_loop(module) and analysis.known_trip_count(loop) == trips // factor
    assert_same_values(before, module)
    run(module, passes.simplify)
    assert analysis.trip_count(loop) == trips // factor


def test_unroll_needs_a_known_count():
    with pytest.raises(Error, match="record_trip_counts"):
        passes.loops.unroll(the_loop(counted(9)), 2)


def test_each_loop_gets_its_own_computations():
    module = counted(9)
    first = the_loop(module)
    module.entry.replace_uses(first, module.entry.add(first.op, [first], first.shape))
    assert run(module, passes.privatise_control_flow)
    assert len(module.computations()) == 5
    assert not run(module, passes.privatise_control_flow)
