"""Who runs a subgraph, and what happens when a library is missing or refuses."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.handover import (
    EACH_LIBRARY,
    MATRIX,
    YNNPACK_PATH,
    check,
    contents,
    dense_layer,
    needs,
    program,
    recurrence,
)

import thunkwright as tw
from thunkwright import libraries
from thunkwright.codegen.native import installed
from thunkwright.compiler import library_choice
from thunkwright.libraries import choice, graphs, onednn
from thunkwright.options import Options

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_library.py"
LAYER = dense_layer(200, 160, 200)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("THUNKWRIGHT_OPTIONS")
    monkeypatch.setattr(library_choice, "_measurements", {})
    monkeypatch.setattr(installed, "registered", {})


@pytest.fixture
def stopwatch(monkeypatch):
    """Says that each library takes `share` of our time, and keeps the programs that it was given."""
    watch = SimpleNamespace(share=0.5, races=[])

    def race(programs, arguments):
        watch.races.append(programs)
        return [1e-3] + [1e-3 * watch.share] * (len(programs) - 1)

    monkeypatch.setattr(choice, "race", race)
    return watch


def test_with_no_library_nothing_of_them_is_imported():
    script = (
        "import sys, thunkwright as tw\n"
        "from thunkwright.codegen.native import installed\n"
        "installed._from_wheel = lambda name: ''\n"
        "tw.compile(sys.stdin.read())\n"
        "assert 'thunkwright.libraries' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], input=LAYER, text=True, check=True)


@pytest.mark.parametrize(("library", "wheel"), [("onednn", "onednn-cpu-gomp"), ("xnnpack", "--no-deps executorch")])
def test_forcing_a_missing_library_says_how_to_install_it(library, wheel, monkeypatch):
    monkeypatch.setattr(installed, "_from_wheel", lambda name: "")
    with pytest.raises(tw.Error, match=f"{library} is not installed(.|\n)*pip install {wheel}"):
        tw.compile(LAYER, libraries=library)


def test_ynnpack_is_used_only_with_a_path_to_it():
    with pytest.raises(tw.Error, match="ynnpack is not installed(.|\n)*set ynnpack_path"):
        tw.compile(LAYER, libraries="ynnpack", ynnpack_path="")
    assert "ynnpack" not in installed.candidates(Options())
    assert "ynnpack" in installed.candidates(Options(ynnpack_path="libynnpack.so"))


@pytest.mark.parametrize(("names", "message"), [("onedn", "did you mean onednn"), ("none,onednn", "no library named")])
def test_unknown_names(names, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(LAYER, libraries=names)


def test_a_library_that_will_not_load_costs_no_result(tmp_path):
    (path := tmp_path / "libdnnl.so").write_text("not a library")
    with pytest.warns(UserWarning, match="onednn will not load"):
        assert contents(check(LAYER, onednn_path=path).module) == []
    with pytest.raises(tw.Error, match="onednn will not load"):
        tw.compile(LAYER, libraries="onednn", onednn_path=path)


@needs("onednn", "xnnpack")
def test_a_path_to_the_wrong_library():
    with pytest.raises(tw.Error, match="has no function xnn_initialize"):
        tw.compile(LAYER, libraries="xnnpack", xnnpack_path=installed.path("onednn", Options()))


@pytest.mark.parametrize("chosen", ["picky", "auto"])
def test_a_refusal_costs_no_result(chosen, monkeypatch, capsys):
    @libraries.register
    class Picky(libraries.Library):
        name = "picky"

        def supports(self, instr):
            return True

        def implement(self, body):
            raise libraries.Refusal("not this shape")

    monkeypatch.setattr(installed, "_from_wheel", lambda name: "")
    assert contents(check(LAYER, libraries=chosen, report_libraries=True).module) == []
    assert ("picky not run" if chosen == "auto" else "not picky: not this shape") in capsys.readouterr().err


@needs("xnnpack")
def test_the_pass_runs_alone_from_the_command_line():
    flags = ["--passes", "dot-library-rewriter", "--set", "libraries=xnnpack", "xnnpack_fusions=-dot"]
    command = [sys.executable, "-m", "thunkwright", "opt", "-", *flags]
    shown = subprocess.run(command, input=LAYER, capture_output=True, text=True, check=True).stdout
    assert contents(tw.parse(shown)) == [("broadcast dot add", 3)]  # the add starts it


def test_the_example_library(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    shown = capsys.readouterr().out
    assert shown.count("__libm_fusion") == 1
    assert shown.endswith(f"{np.float32([2, 12, 80])}\n")


@needs("onednn")
@pytest.mark.parametrize(("share", "winner"), [(0.5, "onednn"), (0.97, "ours"), (2, "ours")])
def test_a_library_needs_a_clear_margin(share, winner, stopwatch, capsys):
    stopwatch.share = share
    executable = check(LAYER, report_libraries=True)
    assert bool(contents(executable.module)) == (winner == "onednn")
    setting = "with its neighbours" if winner == "onednn" else "alone"
    reason = f"dot(x, w): {winner}: {setting}, ours 1000 us, onednn {1000 * share:.0f} us"
    assert reason in capsys.readouterr().err


@needs("onednn")
def test_a_library_must_also_win_with_the_neighbours_that_we_would_fuse(monkeypatch):
    def race(programs, arguments):
        return [1, 2 if all("maximum(" in str(x.module) for x in programs) else 0.5]

    monkeypatch.setattr(choice, "race", race)
    assert contents(check(LAYER).module) == []
    assert contents(check(LAYER.replace("maximum(sum, zeros)", "add(sum, bias)")).module)


@needs("onednn")
def test_weights_that_a_loop_keeps_stay_with_our_kernels(stopwatch, capsys):
    assert contents(tw.compile(recurrence(160), report_libraries=True).module) == []
    assert "a loop keeps an operand" in capsys.readouterr().err


@needs("onednn")
def test_long_sums_stay_with_our_kernels(stopwatch, capsys):
    deep = dense_layer(64, 4000, 64)
    assert contents(tw.compile(deep, report_libraries=True).module) == []
    assert "no library adds so many terms accurately" in capsys.readouterr().err
    assert contents(tw.compile(deep, fast_math=True).module)


@needs("onednn")
def test_a_real_measurement_is_reported(capsys):
    check(LAYER, report_libraries=True)
    assert re.search(r"ours \d+ us, onednn \d+ us", capsys.readouterr().err)


@needs("onednn")
def test_a_choice_is_made_once(stopwatch, cache_folder):
    tw.compile(LAYER)
    stopwatch.share = 2
    assert contents(tw.compile(LAYER.replace("bias", "offset")).module)
    library_choice._measurements.clear()  # as in another process
    assert contents(tw.compile(LAYER.replace("bias", "shift")).module)
    assert len(stopwatch.races) == 2  # alone, and with its neighbours


@needs("onednn")
def test_small_dots_and_other_processors_are_not_measured(stopwatch):
    tw.compile(dense_layer())
    tw.compile(LAYER, cpu="x86-64-v2")
    assert not stopwatch.races


@needs("onednn")
def test_equal_layers_share_a_measurement(stopwatch):
    shape = "f32[160,160]"
    lines = [
        f"d = {shape} dot(a, b), {MATRIX}",
        f"e = {shape} dot(c, f), {MATRIX}",
        f"t = ({shape}, {shape}) tuple(d, e)",
    ]
    assert len(contents(tw.compile(program(dict.fromkeys("abcf", shape), *lines)).module)) == 2
    assert len(stopwatch.races) == 1


@needs("onednn", "xnnpack")
def test_xnnpack_is_a_candidate_only_when_subnormals_may_be_flushed():
    assert installed.candidates(Options()) == ["onednn"]
    assert installed.candidates(Options(flush_subnormals=True)) == ["onednn", "xnnpack"]


def test_noise_favours_our_kernels(monkeypatch):
    times = {"ours": iter([10] * 15), "lucky": iter([5, 11, 11] * 5), "faster": iter([8] * 14 + [50])}
    monkeypatch.setattr(choice, "_best_time", lambda program, arguments: next(times[program()]))
    assert choice.race([lambda name=name: name for name in times], []) == pytest.approx([10, 11, 8])


@pytest.mark.parametrize("library", EACH_LIBRARY)
def test_a_stored_program_rebuilds_its_graphs(library, cache_folder, monkeypatch):
    options = {"libraries": library, "ynnpack_path": YNNPACK_PATH}
    tw.compile(LAYER, **options)
    graphs._graph.cache_clear()
    monkeypatch.setattr(choice, "hand_over", None)
    check(LAYER, **options)


@needs("onednn")
def test_a_stored_program_outlives_its_library(stopwatch, cache_folder, monkeypatch):
    def refuse(path):
        raise libraries.Refusal("libgomp has gone")

    assert contents(tw.compile(LAYER).module)
    graphs._graph.cache_clear()
    monkeypatch.setattr(onednn, "_open", refuse)
    with pytest.warns(UserWarning, match="libgomp has gone"):
        assert contents(check(LAYER).module) == []
