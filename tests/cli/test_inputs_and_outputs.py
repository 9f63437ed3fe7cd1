"""Which input reaches which parameter, which function runs, and what a command leaves on disk."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from thunkwright.cli import main
from thunkwright.passes import registry

NUMBERED = "ENTRY e { w.1 = f32[] parameter(0)  x.1 = f32[] parameter(1)  ROOT y = subtract(w.1, x.1) }"
TWO_FUNCTIONS = """
func.func @first() -> tensor<i32> { %c = stablehlo.constant dense<1> : tensor<i32>  return %c : tensor<i32> }
func.func @second() -> tensor<i32> { %c = stablehlo.constant dense<2> : tensor<i32>  return %c : tensor<i32> }
"""
ONE, TEN = np.float32(1), np.float32(10)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))


def invoke(line, program, status=0):
    Path("program").write_bytes(program if isinstance(program, bytes) else program.encode())
    result = CliRunner().invoke(main, [*line.split(), "program"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout.split()[-1]


@pytest.mark.parametrize("form", ["stablehlo", "hlo", "hlo with no metadata", "optimised", "bytecode"])
def test_the_names_of_a_jax_function_decide(form):
    jax = pytest.importorskip("jax")
    function, arguments = jax.jit(lambda p, x: p["w"] - x), ({"w": TEN}, ONE)
    lowered = function.lower(*arguments)
    program = {
        "stablehlo": lambda: lowered.as_text(debug_info=True),
        "hlo": lambda: lowered.as_text("hlo", debug_info=True),
        "hlo with no metadata": lambda: lowered.as_text("hlo"),
        "optimised": lambda: lowered.compile().as_text(),
        "bytecode": lambda: jax.export.export(function)(*arguments).mlir_module_serialized,
    }[form]()
    np.savez("in.npz", **{"x": ONE, "p['w']": TEN})
    assert invoke("run --input in.npz", program) == "9."


@pytest.mark.parametrize(
    "arrays", [{"x": ONE, "w": TEN}, {"x.1": ONE, "w.1": TEN}, {"x": ONE, "arr_0": TEN}, {"arr_1": ONE, "arr_0": TEN}]
)
def test_arrays_reach_their_parameters(arrays):
    np.savez("in.npz", **arrays)
    assert invoke("run --input in.npz", NUMBERED) == "9."


def test_the_elements_of_a_tuple_have_names():
    np.savez("in.npz", **{"p[1]": ONE, "p[0]": TEN})
    assert invoke("run --input in.npz", "e { p = (f32[], f32[]) parameter(0)  y = subtract(p#0, p#1) }") == "9."


def test_unknown_names_do_where_only_one_order_fits():
    np.savez("in.npz", a=TEN, b=np.int32(1))
    program = "e { w = f32[] parameter(0)  x = s32[] parameter(1)  y = subtract(w, f32[] convert(x)) }"
    assert invoke("run --input in.npz", program) == "9."


@pytest.mark.parametrize(
    ("names", "program", "words"),
    [
        (("x", "weights"), NUMBERED, "match only in part: no parameter is called weights"),
        (("a", "b"), NUMBERED, "a, b in in.npz could be in another order"),
        (("a", "arr_0"), NUMBERED, "could be in another order"),
        (("x", "x.1"), NUMBERED, "a second array for the parameter x: f32[]"),
        (("x", "x.1"), NUMBERED.replace("w.1", "x.2"), "the name x fits 2 parameters"),
    ],
)
def test_names_that_leave_a_doubt_are_refused(names, program, words):
    np.savez("in.npz", **dict.fromkeys(names, ONE))
    assert words in invoke("run --input in.npz", program, status=1)


@pytest.mark.parametrize("flag", ["run --output", "explain -o", "profile --trace", "bench --record-profile"])
@pytest.mark.parametrize(("given", "written"), [("in0.npz", "in0.npz"), ("in{}.npz", "link"), ("in0.npz", "plugin.py")])
def test_an_output_may_not_name_an_input(flag, given, written):
    np.savez("in0.npz", TEN, ONE)
    Path("link").symlink_to("in0.npz")
    Path("plugin.py").write_text("# no passes")
    before = Path(written).read_bytes()
    line = f"{flag} {written} --input {given} --plugin plugin.py" + " --seconds 0" * (not flag.startswith("run"))
    assert "would overwrite an input" in invoke(line, NUMBERED, status=1)
    assert Path(written).read_bytes() == before


def test_a_page_with_no_name_replaces_only_an_earlier_one():
    assert invoke("explain --no-run", NUMBERED) == invoke("explain --no-run", NUMBERED) == "program.html"
    Path("program.html").write_text("precious")
    assert "not an earlier report" in invoke("explain --no-run", NUMBERED, status=1)
    assert Path("program.html").read_text() == "precious"


def test_arrays_in_the_other_byte_order_are_not_misread():
    np.savez("in.npz", w=np.array(10, ">f4"), x=np.array(1, ">f4"))
    assert invoke("run --input in.npz", NUMBERED) == "9."


def test_entry_picks_a_function():
    error = invoke("run", TWO_FUNCTIONS, status=1)
    assert "is the entry: first, second" in error and "--entry NAME" in error
    assert invoke("run --entry first", TWO_FUNCTIONS) == "1" and invoke("run --entry @second", TWO_FUNCTIONS) == "2"
    assert "it has first, second" in invoke("run --entry third", TWO_FUNCTIONS, status=1)


def test_entry_picks_a_computation():
    program = """HloModule m, entry_computation_layout={()->s32[1]{0}}
    inner { ROOT c = s32[] constant(3) }
    ENTRY outer { c = s32[] call(), to_apply=inner  ROOT r = s32[1] reshape(c) }"""
    assert invoke("run --entry inner", program) == "3" and invoke("run --entry outer", program) == "[3]"


TERMINATING = """
import os, shutil, signal, sys
from thunkwright.cli import main
from thunkwright.tools import export, values

def terminate_in(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: (os.kill(os.getpid(), signal.SIGTERM), original(*args))[1])

terminate_in(eval(sys.argv[1]), sys.argv[2])
main(sys.argv[3:])
"""


@pytest.mark.parametrize(
    ("moment", "line", "written"),
    [
        ("values describe", "run --output out.npz", []),
        ("export build_object", "export -o out.o", []),
        ("shutil copyfileobj", "run --output out.npz", ["out.npz"]),
        ("shutil copyfileobj", "export -o out.o", ["out.h", "out.o"]),
        ("shutil copyfileobj", "explain --no-run -o out.html", ["out.html"]),
    ],
)
def test_sigterm_leaves_whole_files_or_none(moment, line, written):
    Path("program").write_text(NUMBERED)
    done = subprocess.run([sys.executable, "-c", TERMINATING, *moment.split(), *line.split(), "program"])
    assert done.returncode == -signal.SIGTERM
    assert sorted(os.listdir()) == [*written, "program"] and all(map(os.path.getsize, written))
