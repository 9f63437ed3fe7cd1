"""Short seeded runs of the fuzzer, and proof that it notices what it is meant to."""

import numpy as np
import pytest

import thunkwright as tw
from fuzz import campaign, checks
from fuzz.cases import Tolerance, difference
from fuzz.checks import Settings, check
from fuzz.generate import generate
from thunkwright.ir import ops


@pytest.mark.parametrize(
    ("seeds", "mutants", "settings"),
    [
        (range(100), range(400), Settings()),
        (range(100, 160), (), Settings(passes=False, guard_pages=True)),
        (range(200, 280), (), Settings(passes=False, guard_pages=True, arbitrary_plans=True)),
        (range(160, 190), (), Settings(passes=False, native=False, xla=True)),
    ],
    ids=["native", "guard-pages", "arbitrary-plans", "xla"],
)
def test_a_short_run_finds_nothing(seeds, mutants, settings, tmp_path):
    if settings.xla:
        pytest.importorskip("jax")
    report = campaign.run(seeds, mutants, settings, tmp_path)
    assert not report.failures, "\n".join(path.read_text() for path in tmp_path.glob("*.hlo"))
    assert report.refused_by_xla < len(seeds) / 4


def test_mid_size_programs_agree_with_f64(tmp_path):
    judge = pytest.importorskip("fuzz.midsize.judge")
    report = judge.run(range(2 * len(judge.programs.FAMILIES)), Settings(), tmp_path, size=1 << 18)
    assert not report.failures, "\n".join(path.read_text()[:2000] for path in tmp_path.glob("*.hlo"))


def test_mid_size_programs_show_an_inaccurate_sum(monkeypatch):
    judge = pytest.importorskip("fuzz.midsize.judge")
    monkeypatch.setattr("thunkwright.fusion.loops.sums.RUN", 1 << 40)
    monkeypatch.setattr(judge.programs, "FAMILIES", [judge.programs.running_sum])
    assert next(filter(None, (judge.check(seed, Settings(), 1 << 20) for seed in range(30)))).kind == "wrong"


def test_every_op_and_type_is_reached():
    report = campaign.Report()
    for seed in range(1200):
        report.reached.update(campaign.reached_by(generate(seed)[1]))
    assert report.missed == []


def test_a_faulty_pass_is_named_and_its_case_shrunk(monkeypatch):
    def swap_subtraction(module):
        found = [x for x in module.entry.instructions if type(x.op) is ops.Subtract]
        for instr in found:
            module.entry.update(instr, operands=instr.operands[::-1])
        return bool(found)

    monkeypatch.setattr(checks.standard, "optimisations", lambda: [swap_subtraction])
    settings = Settings(native=False)
    case = next(case for case, _ in map(generate, range(200)) if check(case, settings))
    small = campaign.shrink(case, lambda smaller: check(smaller, settings) is not None)
    assert "after swap_subtraction" in check(small, settings).detail
    opcodes = [x.op.opcode for x in tw.parse(small.text).instructions() if x.op.opcode != "parameter"]
    assert opcodes == ["subtract", "tuple"]


@pytest.mark.parametrize(
    ("got", "expected", "tolerance", "agrees"),
    [
        (-0.0, 0.0, Tolerance(), False),
        (-0.0, 0.0, Tolerance(any_zero=True), True),
        (-np.nan, np.nan, Tolerance(), True),
        (np.nan, np.inf, Tolerance(ulps=8), False),
        (1 + 2**-23, 1, Tolerance(any_zero=True), False),
        (1 + 2**-23, 1, Tolerance(ulps=1), True),
        (-1, 1, Tolerance(ulps=8), False),
        (1.001, 1, Tolerance(spread=64), False),
    ],
)
def test_comparison(got, expected, tolerance, agrees):
    assert (difference(np.float32([got]), np.float32([expected]), tolerance) == "") == agrees
