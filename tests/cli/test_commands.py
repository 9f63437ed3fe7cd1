"""The commands, as a user runs them."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from thunkwright.cli import main
from thunkwright.passes import registry

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAM = """ENTRY main {
  x = f32[3] parameter(0)
  y = f32[3] parameter(1)
  unused = f32[3] add(x, y)
  difference = f32[3] subtract(x, y)
  ROOT both = (f32[3], f32[3]) tuple(difference, y)
}"""
PLUGIN = """
from dataclasses import dataclass
from thunkwright.ir import ops
from thunkwright.passes import GroupPass

def to_sum(module):
    for instr in module.instructions():
        if isinstance(instr.op, ops.Subtract):
            instr.parent.update(instr, op=ops.Add())
    return True

@dataclass
class Rename:
    to: str = "renamed"
    def __call__(self, module):
        module.name = self.to
        return True

@GroupPass
def count(group):
    print(len(group.modules), "in the group")
    return False

def show_scratch(program, context):
    print("allocations:", len(program.allocations))
    return False

def broken(module):
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    Path("p.hlo").write_text(PROGRAM)
    Path("plugin.py").write_text(PLUGIN)
    np.save("x.npy", np.float32([5, 6, 7]))
    np.save("y.npy", np.float32([1, 1, 2]))


def invoke(line, status=0, stdin=None):
    result = CliRunner().invoke(main, line.split(), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


@pytest.mark.parametrize(
    "inputs", ["--input x.npy --input y.npy", "--input x.npy y.npy", "--input named.npz", "--input ordered.npz"]
)
def test_run_reads_and_writes_arrays(inputs):
    np.savez("named.npz", y=np.load("y.npy"), x=np.load("x.npy"))
    np.savez("ordered.npz", np.load("x.npy"), np.load("y.npy"))
    assert "result 0: f32[3]\n[4., 5., 5.]" in invoke(f"run {inputs} p.hlo --output out --check")
    assert {name: x.tolist() for name, x in np.load("out").items()} == {"arr_0": [4, 5, 5], "arr_1": [1, 1, 2]}


def test_random_inputs_are_seeded():
    assert invoke("run p.hlo") == invoke("run -", stdin=PROGRAM) != invoke("run p.hlo --seed 1")


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f8e5m2", ml_dtypes.float8_e5m2), ("c64", np.complex64)]
)
def test_an_output_serves_as_the_next_input(name, dtype):
    text = f"""e {{
      p = ({name}[2], s4[]) parameter(0)
      x = get-tuple-element(p), index=0
      n = get-tuple-element(p), index=1
      r = tuple(add(x, x), n)
    }}"""
    invoke("run - --output a.npz --check", stdin=text)
    invoke("run - --input a.npz --output b.npz", stdin=text)
    first, second = (np.load(path)["arr_0"].view(dtype) for path in ("a.npz", "b.npz"))
    assert first.all() and (second == first + first).all()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--input x.npy", "takes 2 arrays"),
        ("--input x.npy missing.npy", "cannot read missing.npy"),
        ("--input p.hlo", "not a whole .npy"),
        ("--input x.npy wide.npy", "parameter 1 (y) is f32[3], but was given f64[3]"),
        ("--backend cuda-sim --set guard_pages=true", "error[unsupported]"),
        ("--set collective_timeout=0", "a number of seconds"),
        ("--set thread=1", "did you mean threads?"),
        ("--passes dec", "did you mean dce?"),
        ("--plugin missing.py", "cannot read the plugin"),
        ("--plugin p.hlo", "p.hlo:1:1: error[plugin]"),
        ("--plugin plugin.py --passes broken", "plugin.py:29:5: error[plugin]: ZeroDivisionError"),
        ("--plugin plugin.py --passes to_sum --check", "error[check]: result 0 differs"),
    ],
)
def test_a_failure_is_reported_and_keeps_the_old_output(flags, words):
    np.save("wide.npy", np.ones(3))
    Path("out.npz").write_text("precious")
    before = sorted(Path().iterdir())
    assert words in invoke(f"run p.hlo --output out.npz {flags}", status=1)
    assert Path("out.npz").read_text() == "precious" and sorted(Path().iterdir()) == before


@pytest.mark.parametrize("output", ["p.hlo", ".", "nowhere/out.npz"])
def test_outputs_that_are_refused(output):
    assert "error[file]" in invoke(f"run p.hlo --output {output}", status=1)
    assert Path("p.hlo").read_text() == PROGRAM


def test_errors_give_the_place_and_usage_errors_status_2():
    assert invoke("run -", 1, PROGRAM.replace("add(", "ad(")).startswith("<stdin>:4:19: error[syntax]: ")
    assert invoke("opt -", 1, PROGRAM.replace("unused = f32", "unused = s32")).startswith("<stdin>:4:3: error[shape]: ")
    assert invoke("run missing.hlo", 1).startswith("missing.hlo: error[file]: ")
    assert "Usage" in invoke("run", 2) and "Usage" in invoke("compile p.hlo --emit nothing", 2)


def test_opt_runs_only_the_named_passes():
    assert "unused" in invoke("opt p.hlo --passes cse") and "unused" not in invoke("opt p.hlo --passes=cse,dce")
    assert "unused" in invoke("opt p.hlo --passes dce --set disable_passes=dce threads=1")


def test_plugins():
    printed = invoke("opt p.hlo --plugin plugin.py --passes to-sum,rename,count --set to=other")
    assert printed.startswith("1 in the group\nHloModule other") and "subtract" not in printed
    assert "[6., 7., 9.]" in invoke("run p.hlo --input x.npy y.npy --plugin plugin.py --set passes=to_sum")


def test_a_thunk_pass_from_a_plugin():
    assert "allocations:" in invoke("run p.hlo --backend cpu --plugin plugin.py --set thunk_passes=show_scratch")


@pytest.mark.parametrize(
    ("stage", "word"),
    [
        ("hlo", "ENTRY"),
        ("buffers", "parameter"),
        ("thunks", "Launch"),
        ("loops", "for"),
        ("llvm", "fsub"),
        ("asm", "sub"),
    ],
)
def test_compile_prints_each_stage(stage, word):
    assert word in invoke(f"compile p.hlo --backend cpu --emit {stage}")


def test_bench():
    rows = [line.split()[0] for line in invoke("bench p.hlo --seconds 0").splitlines()]
    assert rows == ["compile", "thunkwright"]
    Path("fused.hlo").write_text(invoke("compile p.hlo --emit hlo"))
    command = [sys.executable, "-m", "thunkwright", "bench", "fused.hlo", "--seconds", "0", "--against", "xla"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout  # apart, as it turns x64 on
    assert [line.split()[0] for line in printed.splitlines()] == [*rows, "xla", "speed-up"]


@pytest.mark.parametrize(
    ("name", "words"), [("new_pass", "with the pass: [  -1.  -10. -100.]"), ("transformer", "tokens a second")]
)
def test_examples(name, words):
    assert (
        words
        in subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True, check=True).stdout
    )
