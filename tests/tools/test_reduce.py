"""The reducer, on planted faults."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import thunkwright as tw
from thunkwright.cli import main
from thunkwright.ir import ops
from thunkwright.passes import Rules
from thunkwright.thunks.tree import Launch
from thunkwright.tools.reduce import checks, reduce
from thunkwright.tools.worker import Failure, Worker

LOOP = """HloModule loop, entry_computation_layout={((f32[6], s32[]), pred[])->(f32[6], f32[6])}
yes { v = f32[6] parameter(0)  w = f32[6] sine(v)  ROOT r = f32[6] minimum(w, f32[6] cosine(v)) }
no { v = f32[6] parameter(0)  ROOT r = f32[6] negate(v) }
more {
  s = (s32[], f32[6], f32[6], pred[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  ROOT c = pred[] compare(i, s32[] constant(20)), direction=LT
}
step {
  s = (s32[], f32[6], f32[6], pred[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  a = f32[6] get-tuple-element(s), index=1
  b = f32[6] get-tuple-element(s), index=2
  p = pred[] get-tuple-element(s), index=3
  c = f32[6] conditional(p, a, a), true_computation=yes, false_computation=no
  d = f32[6] tanh(f32[6] add(f32[6] exponential(b), b))
  ROOT n = (s32[], f32[6], f32[6], pred[]) tuple(s32[] add(i, s32[] constant(1)), c, d, p)
}
ENTRY main {
  pair = (f32[6], s32[]) parameter(0)
  p = pred[] parameter(1)
  x = f32[6] get-tuple-element(pair), index=0
  start = (s32[], f32[6], f32[6], pred[]) tuple(s32[] constant(0), x, f32[6] sqrt(x), p)
  end = (s32[], f32[6], f32[6], pred[]) while(start), condition=more, body=step
  a = f32[6] get-tuple-element(end), index=1
  b = f32[6] get-tuple-element(end), index=2
  ROOT both = (f32[6], f32[6]) tuple(a, b)
}"""
LOOP_ARGUMENTS = [(np.linspace(0.1, 0.6, 6, dtype=np.float32), np.int32(1)), np.True_]
PLUGIN = """
from thunkwright.ir import ops
from thunkwright.passes import Rules

tidy = Rules("tidy")

@tidy.rule(ops.Minimum)
def turn_over(b, instr):
    return b.add(ops.Maximum(), *instr.operands)
"""
exec(PLUGIN, plugin := {})
tidy = plugin["tidy"]


def chain(length):
    """Every fifth value is read twice, and one `minimum` lies a third of the way along."""
    lines = ["v0 = f32[8,4] parameter(0)", "v1 = f32[8,4] parameter(1)"]
    for i in range(2, length):
        call = f"add(v{i - 1}, v{max(i - 5, 0)})" if i % 5 == 0 else f"{('sine', 'negate')[i % 2]}(v{i - 1})"
        lines.append(f"v{i} = f32[8,4] " + (f"minimum(v{i - 1}, v1)" if i == length // 3 else call))
    results = f"v{length - 1}, v{length // 3 + 1}"
    return "\n".join(["ENTRY main {", *lines, f"ROOT all = (f32[8,4], f32[8,4]) tuple({results})", "}"])


def opcodes(module):
    return [x.op.opcode for x in module.instructions() if x.op.opcode != "parameter"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tw.compile("ENTRY main { ROOT x = f32[] parameter(0) }")  # so that no fork has to build the runtime


def test_two_thousand_instructions_become_three_and_the_files_repeat_the_failure():
    Path("big.hlo").write_text(chain(2000))
    Path("plugin.py").write_text(PLUGIN)
    flags = ["--plugin", "plugin.py", "--passes", "tidy"]
    result = CliRunner().invoke(main, ["reduce", "big.hlo", "-o", "small.hlo", "--backend", "interpreter", *flags])
    assert result.exit_code == 0, result.output
    assert "2,001 instructions" in result.output
    assert "the first pass that changes the result is tidy (by turn_over)" in result.output
    small = tw.load("small.hlo")
    assert (opcodes(small), len(small.entry), small.entry.root.shape.dims) == (["minimum"], 3, (1, 1))
    again = ["run", "small.hlo", "--input", "small.npz", "--check"]
    assert [CliRunner().invoke(main, again + extra).exit_code for extra in (flags, [])] == [1, 0]


def test_a_fault_is_lifted_out_of_a_branch_in_a_loop():
    result = reduce(LOOP, "small.hlo", LOOP_ARGUMENTS, passes=[tidy])
    assert (opcodes(result.module), result.culprit) == (["minimum"], "tidy")


def test_a_fault_that_needs_its_loop_keeps_little_else():
    only_in_loops = Rules("only_in_loops")

    @only_in_loops.rule(ops.While)
    def never_run(b, instr):
        return instr.operands[0] if "tanh" in [x.op.opcode for x in instr.op.body.instructions] else None

    result = reduce(LOOP, "small.hlo", LOOP_ARGUMENTS, backend="interpreter", passes=[only_in_loops])
    assert result.culprit == "only_in_loops"
    plumbing = ("tuple", "get-tuple-element", "constant", "broadcast")
    assert sorted(x for x in opcodes(result.module) if x not in plumbing) == ["add", "compare", "tanh", "while"]


@pytest.mark.parametrize(
    ("mishap", "said", "explained"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "ended with SIGKILL", "crashes in the pass risky"),
        (signal.pause, "no answer in 1 s", "hangs in the pass risky"),
        (lambda: {}["key"], "KeyError", "fails in the pass risky"),
    ],
)
def test_a_check_that_crashes_hangs_or_raises(mishap, said, explained):
    def risky(module):
        return "minimum" in opcodes(module) and mishap()

    text = "ENTRY main { x = f32[] parameter(0)  y = f32[] minimum(x, x)  ROOT z = f32[] sine(y) }"
    timeout = 1 if mishap is signal.pause else None
    result = reduce(text, "small.hlo", backend="interpreter", passes=[risky], timeout=timeout)
    assert said in result.failure
    assert explained in result.explanation
    assert "minimum" in opcodes(result.module)


def test_a_thunk_pass_is_named():
    def swap_inputs(program, context):
        for thunk in program.root.walk():
            if isinstance(thunk, Launch):
                thunk.inputs.reverse()
        return True

    text = "ENTRY main { x = f32[4] parameter(0)  y = f32[4] parameter(1)  ROOT z = f32[4] sine(subtract(x, y)) }"
    result = reduce(text, "small.hlo", thunk_passes=[swap_inputs], donate=[1])
    assert (opcodes(result.module), result.culprit) == (["subtract"], "swap_inputs")


def test_an_op_keeps_its_source_line_and_gains_none():
    text = """HloModule m
FileNames
1 "model.py"
FunctionNames
1 "f"
FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=1 end_column=2}
StackFrames
1 {file_location_id=1 parent_frame_id=1}
ENTRY main {
  x = f32[] parameter(0), metadata={op_name="x"}
  y = f32[] parameter(1)
  ROOT z = f32[] minimum(x, y), metadata={op_name="min" stack_frame_id=1}
}"""
    module = reduce(text, "small.hlo", backend="interpreter", passes=[tidy]).module
    assert not module.preamble
    found = [x.attributes.get("metadata") for x in module.entry.instructions]
    assert found == ['{op_name="x"}', None, '{op_name="min" source_file="model.py" source_line=7}']


def test_against_xla():
    pytest.importorskip("jax")
    text = chain(12).replace("sine(v5)", "fusion(v5), kind=kLoop, calls=fused")
    fused = "fused { x = f32[8,4] parameter(0)  ROOT y = f32[8,4] sine(x) }\n"
    result = reduce(fused + text, "small.hlo", against="xla", passes=[tidy])
    assert (opcodes(result.module), result.culprit) == (["minimum"], "tidy")
    assert "that of XLA" in result.failure


def test_slower_than_xla(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(checks.Slowness, "_time", lambda _, case, announce: 1e6 if "minimum(" in case.text else 1e-12)
    result = reduce(chain(12), "small.hlo", slower_than=0.9)
    assert (opcodes(result.module), result.culprit) == (["minimum"], None)
    assert "of XLA's speed" in result.failure


def test_a_command_keeps_its_exit_status_even_on_what_nothing_here_can_run():
    text = chain(30).replace("minimum(v9, v1)", 'custom-call(v9, v1), custom_call_target="theirs"')
    command = "test -s {inputs} && if grep -q theirs {}; then exit 7; else ! grep -q sine {}; fi"
    result = reduce(text, "small.hlo", command=command)
    assert (opcodes(result.module), result.culprit) == (["custom-call"], None)
    assert "status 7" in result.failure


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_the_best_so_far(interruption):
    Path("big.hlo").write_text(chain(60))
    command = (
        "! grep -q minimum {} || { [ $(wc -l < {}) -gt 30 ] || { echo $$ > pid; mv pid stuck; sleep 60; }; false; }"
    )
    line = [sys.executable, "-m", "thunkwright", "reduce", "big.hlo", "-o", "small.hlo", "--command", command]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        while not Path("stuck").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(interruption)
        assert "the best so far is in small.hlo and small.npz" in process.stderr.read()
    assert process.returncode == 130
    assert not Path("/proc", Path("stuck").read_text().strip()).exists()
    small = tw.load("small.hlo")
    assert "minimum" in opcodes(small)
    assert len(np.load("small.npz")) == len(small.entry.parameters) < len(small.entry) < 61


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "does not fail"),
        ({"command": "no-such-program {}"}, "(?s)even on a program that does nothing.*no-such-program"),
        ({"command": "true"}, "never given the module"),
        ({"slower_than": 0.9, "against": "xla"}, "a check of its own"),
        ({"against": "xal"}, "did you mean xla"),
        ({"disable_passes": ["no_such_pass"]}, "no pass named"),
        ({"arguments": [np.zeros(3), np.zeros(3)]}, r"parameter 0 \(v0\) is f32\[8,4\]"),
    ],
)
def test_nothing_to_reduce(keywords, message):
    with pytest.raises(tw.Error, match=message):
        reduce(chain(12), "small.hlo", **keywords)
    assert os.listdir() == []


@pytest.mark.parametrize("mine", ["small.hlo", "small.npz"])
def test_it_overwrites_nothing_of_the_users(mine):
    Path(mine).write_text("mine")
    with pytest.raises(tw.Error, match="would be overwritten"):
        reduce(chain(12), "small.hlo", passes=[tidy])
    assert Path(mine).read_text() == "mine"


def test_a_worker_carries_on_after_a_crash_and_a_hang():
    def job(action, announce):
        announce(action)
        return {"crash": lambda: os._exit(3), "hang": signal.pause, "answer": lambda: 42}[action]()

    with Worker(job) as worker:
        assert worker.run("crash") == Failure("crash", "crash 3", "the process ended with status 3")
        assert worker.run("hang", timeout=0.1).kind == "hang"
        assert worker.run("answer") == 42
