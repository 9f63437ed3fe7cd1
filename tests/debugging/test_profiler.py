"""The profiler. Nothing here depends on how long anything takes."""

import collections
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from support import devices
from support.debugging import LEVELS, at, dense, draining, entry, halving, loop, looping

import thunkwright as tw
from thunkwright.analysis import instr_cost
from thunkwright.cli import main
from thunkwright.compiler.profiling import profile_calls
from thunkwright.debugging.profile import Work
from thunkwright.debugging.trees import branches, pruned
from thunkwright.text.sources import SourceLine
from thunkwright.tools.profile import profile

ONES = np.ones((64, 48), np.float32), np.ones((48, 70), np.float32)


def test_work_is_counted_by_line_and_by_op():
    found = profile(dense(), *ONES, seconds=0, threads=1)
    assert found.by_line[SourceLine("model.py", 1)].flops == pytest.approx(2 * 64 * 48 * 70)
    assert found.by_op["log"].flops == pytest.approx(64 * 70)
    assert found.by_op["log"].bytes == pytest.approx(4 * 64 * 70)
    assert 0 < sum(work.seconds for work in found.by_line.values()) <= found.seconds * 1.0001
    assert min(found.ceilings) > 0
    assert "model.py:1" in str(found)


def test_a_loop_that_is_one_kernel_is_divided_among_its_lines():
    found = profile(draining(), LEVELS, seconds=0, threads=1)
    assert found.by_line[SourceLine("model.py", 3)].flops == pytest.approx(300)


def test_a_loop_whose_turns_depend_on_data_has_no_rate():
    found = profile(halving(), np.ones(8, "f"), seconds=0, threads=1)
    assert not found.by_line[SourceLine("model.py", 2)].is_counted
    assert re.search(r"\? +\? +model.py:2", str(found)) and "is not counted" in str(found)
    assert "?" not in str(profile(draining(), LEVELS, seconds=0, threads=1))


def test_a_rate_is_over_the_time_whose_work_is_known():
    work = Work.total([Work(3, flops=30), Work(1, uncounted_seconds=1)])
    assert work.is_counted and work.per_second(work.flops) == 10


def test_a_kernels_row_has_its_shape():
    kernels = str(profile(dense(), *ONES, seconds=0, threads=1)).partition("kernel\n")[2]
    assert re.search(r"f32\[64,70\]  (dot|log)", kernels)


def test_a_tree_adds_up_its_branches_and_joins_its_chains():
    times = {("f", "g", "h", "exp"): 5, ("f", "k", "dot"): 4, ("f", "k"): 3, (): 2}
    rows = branches({path: Work(seconds) for path, seconds in times.items()})
    assert [(x.depth, x.names, x.work.seconds, x.rank) for x in rows] == [
        (0, ("f",), 12, 0),
        (1, ("k",), 7, 1),
        (2, ("dot",), 4, 1),
        (1, ("g", "h", "exp"), 5, 0),
    ]


def test_a_pruned_tree_skips_the_rows_that_say_little():
    times = {("f", "g", "dot"): 60, ("f", "g", "exp"): 39, ("f", "add"): 1}
    rows = pruned(branches({path: Work(seconds) for path, seconds in times.items()}), 2)
    assert [(x.depth, x.names, x.work.seconds) for x in rows] == [
        (0, ("f", "g"), 99),
        (1, ("dot",), 60),
        (1, ("exp",), 39),
    ]


def test_every_run_is_counted_though_few_are_timed():
    row, steps = ["f32[4]"], [f"a{n} = f32[4] negate(x{n})\nx{n + 1} = f32[4] opt-barrier(a{n})" for n in range(70)]
    body = loop("w", row, 1000, *steps, "y0 = f32[4] abs(x70)")
    text = entry(
        "x = f32[4] parameter(0)", looping("w", row, "x"), "ROOT y = f32[4] get-tuple-element(w), index=1", before=body
    )
    results = []
    found = profile_calls(text, lambda executable: results.append(executable(-np.ones(4, "f"))), 0.01, threads=1)
    assert found.calls == len(results) - 1
    assert [time.runs for time in found.thunks if time.thunk.annotation.startswith("a")] == [1000] * 70
    assert np.all(np.array(results) == 1)


def test_calls_to_python_are_timed_too():
    tw.register_custom_call("slow", lambda x: x + 1)
    body = loop("w", ["f32[4]"], 20, f'y0 = f32[4] custom-call(x0), custom_call_target="slow", {at(4)}')
    text = entry("x = f32[4] parameter(0)", looping("w", ["f32[4]"], "x"), before=body)
    found = profile(text, np.ones(4, "f"), seconds=0, threads=1)
    assert found.calls == 1
    assert [(x.runs, x.shares[0].source.line) for x in found.thunks if x.shares[0].op == "slow"] == [(20, 4)]


def test_each_device_has_a_lane():
    text = devices.program("x = f32[4] parameter(0)", "ROOT r = f32[4] all-reduce(x), to_apply=combine", replicas=2)
    found = profile(text, np.ones(4, "f"), seconds=0, threads=1)
    assert found.calls == 1
    assert {event.lane for event in found.events} == {"device 0", "device 1"}
    assert {time.runs for time in found.thunks} == {1}


def test_the_command_writes_a_trace_whose_slices_nest(tmp_path, cache_folder):
    (tmp_path / "model.hlo").write_text(dense(512, 256, 256))
    words = ["profile", str(tmp_path / "model.hlo"), "--seconds=0.01", f"--trace={tmp_path}/t.json", "--set=threads=2"]
    for _ in range(2):  # the second must not come from the cache
        assert "model.py:1" in CliRunner().invoke(main, words).output
    trace, lanes = json.loads((tmp_path / "t.json").read_text()), collections.defaultdict(list)
    assert trace["otherData"]["version"] == 1
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert {event["cat"] for event in slices} == {"call", "thunk", "task"}
    for event in slices:
        start, end, open_ends = round(event["ts"] * 1e3), round((event["ts"] + event["dur"]) * 1e3), lanes[event["tid"]]
        open_ends[:] = [other for other in open_ends if other > start]
        assert all(end <= other for other in open_ends)
        open_ends.append(end)


def test_lines_survive_inlining():
    helper = "helper {\nv = f32[4] parameter(0)\nROOT e = f32[4] exponential(v)\n}\n"
    middle = "middle {\nv = f32[4] parameter(0)\nROOT c = f32[4] call(v), to_apply=helper\n}\n"
    calls = [f"y{n} = f32[4] call(y{n - 1}), to_apply=middle, {at(n)}" for n in (1, 2)]
    found = profile(
        entry("y0 = f32[4] parameter(0)", *calls, before=helper + middle), np.ones(4, "f"), seconds=0, threads=1
    )
    assert set(found.by_line) == {SourceLine("model.py", 1), SourceLine("model.py", 2)}


@pytest.mark.parametrize(
    ("window", "flops"), [("size=99 pad=98_0", 99), ("size=99 pad=0_98", 99), ("size=3 pad=1_1", 297)]
)
def test_a_cumulative_window_costs_one_op_an_element(window, flops):
    summed = f"ROOT y = f32[99] reduce-window(x, z), window={{{window}}}, to_apply=combine"
    module = tw.parse(entry("x = f32[99] parameter(0)", "z = f32[] constant(0)", summed, before=devices.reducer()))
    assert instr_cost(module.entry.root).flops == flops


def test_other_backends_are_refused():
    with pytest.raises(tw.Error, match="has no profiler"):
        profile(dense(), *ONES, backend="interpreter")
