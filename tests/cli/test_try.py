"""`thunkwright try`."""

import math
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from thunkwright.tools.trial import report, samples
from thunkwright.tools.trial.records import Tally
from thunkwright.tools.trial.runs import Run

pytest.importorskip("jax")

_COMMAND = [sys.executable, "-m", "thunkwright", "try"]
_DRIFTING = """
import os, sys
os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
import jax, jax.numpy as jnp, numpy as np
from thunkwright.jax import is_active

def unlike(x):
    return jax.pure_callback(lambda x: np.asarray(x) + is_active(), x, x)

def step(state, key):
    key, used = jax.random.split(key)
    return jnp.sin(state) + jax.random.uniform(used, state.shape), key

def loud(x):
    jax.debug.print("said once")
    return x * 2

state, key = jax.jit(unlike)(np.ones(4)), jax.random.key(0)
donating = jax.jit(step, donate_argnums=(0, 1))
for _ in range(12):
    given = state
    state, key = donating(state, key)
    assert given.is_deleted()
jax.jit(loud).lower(state).compile()(state + 1)
print("script:", is_active(), state.dtype, sys.argv[1:], sys.stdin.read())
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, which has to end up empty."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    assert os.listdir(folder) == []


def try_script(folder, source, *arguments):
    (folder.parent / "script.py").write_text(source)
    (text := folder.parent / "input").write_text("typed")
    with text.open() as stdin:
        return subprocess.run([*_COMMAND, *arguments], stdin=stdin, capture_output=True, text=True)


def test_only_the_function_that_differs_is_blamed(scratch):
    done = try_script(scratch, _DRIFTING, "script.py", "-m", "--help")
    lines = done.stdout.splitlines()
    rows = {cells[7]: cells for line in lines[1:-2] if (cells := re.split(r"\s{2,}", line.strip()))}
    assert next(iter(rows)) == "unlike"
    assert rows["unlike"][6] == "1 !"
    assert rows["step"][0] == "12"
    assert float(rows["step"][6]) < 1e-12
    assert rows["loud"][6] == "-"  # its arguments differ, and a second call would print again
    assert set(rows) == {"unlike", "step", "loud", "(eager ops)", "total"}
    assert lines[-1].startswith("Check before you switch")
    assert done.returncode == 1
    assert done.stderr.count("said once") == 2
    assert re.findall("script: (.*)", done.stderr) == [f"{x} float64 ['-m', '--help'] typed" for x in (False, True)]


def test_a_module_whose_results_agree(scratch):
    done = try_script(scratch, "import jax; jax.jit(lambda x: x + 1)(2)", "-m", "script")
    assert "<lambda>  script.py:1" in done.stdout
    assert done.stdout.endswith("Results agree.\n")
    assert done.returncode == 0


def test_a_script_that_fails_on_one_side(scratch):
    source = "import jax, thunkwright.jax as tw; jax.numpy.ones(3); assert not tw.is_active(), 'refused'"
    done = try_script(scratch, source, "script.py")
    assert "AssertionError: refused" in done.stderr
    assert "(eager ops)" in done.stdout
    assert done.stdout.endswith("Do not switch: the script fails on thunkwright (exit status 1), but not on XLA.\n")
    assert done.returncode == 1


def test_a_missing_script(scratch):
    done = try_script(scratch, "", "other.py")
    assert done.stderr.startswith("thunkwright try: error[file]: there is no file other.py")
    assert done.returncode == 1


def test_termination_ends_the_script_too(scratch):
    (scratch.parent / "script.py").write_text("import os, signal; print(os.getpid(), flush=True); signal.pause()")
    with subprocess.Popen([*_COMMAND, "script.py"], stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        script = int(process.stderr.readline())
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert not os.path.exists(f"/proc/{script}")


@pytest.mark.parametrize(
    ("ours", "start"),
    [
        (Run(0, {"f": Tally(1, 1, 1)}), "Switch: on thunkwright it runs 2.00x as fast, and 2.00x with its compiles"),
        (Run(0, {"f": Tally(1, 1, 9)}), "Switch for longer runs"),
        (Run(0, {"f": Tally(1, 3, 0.1)}), "Switch for short runs only"),
        (Run(0, {"f": Tally(1, 1.9, 1.9)}), "Little to gain"),
        (Run(0, {"f": Tally(1, 3, 2)}), "Stay with XLA"),
        (Run(0, {}), "No verdict"),
        (Run(-signal.SIGSEGV, {}), "Do not switch: the script fails on thunkwright (Segmentation fault)"),
    ],
)
def test_the_verdict(ours, start):
    assert report.verdict(Run(0, {"f": Tally(1, 2, 2)}), ours)[0].startswith(start)


def test_losses_come_first():
    xla = Run(0, {name: Tally(1, 2) for name in ("gains", "loses", "differs")})
    ours = Run(0, {"gains": Tally(1, 1), "loses": Tally(1, 3), "differs": Tally(1, 0.1, compared=1, disagreed=1)})
    names = [line.split()[-1] for line in report.table(xla, ours).splitlines()]
    assert names == ["function", "differs", "loses", "gains", "total"]


@pytest.mark.parametrize(
    ("got", "wanted", "difference", "disagreed"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0, 0),
        ([np.nan], [1.0], math.inf, 1),
        ([1, 4], [2, 4], 0.25, 1),
        ([1e-40], [0.0], 1e-40, 0),
        ([], [], 0, 0),
    ],
)
def test_how_far_results_differ(got, wanted, difference, disagreed):
    found = samples.compare([np.array(got), None], [np.array(wanted), None])
    assert (found.difference, found.disagreed) == (difference, disagreed)
