"""`python -m benchmarks.gpu`, on the simulator."""

import subprocess
import sys

from benchmarks.gpu import ROOT, checks


def test_the_driver_and_the_libraries_come_first_and_no_file_without_a_card():
    names = [file.name for file in checks.files_that_need_a_card()]
    assert names[:2] == ["test_calls.py", "test_on_device.py"]
    assert "test_skeletons.py" in names and "test_ptx.py" not in names


def test_it_goes_on_after_a_failure_and_ends_with_every_table(tmp_path):
    (broken := tmp_path / "test_broken.py").write_text("raise ValueError")
    command = [sys.executable, "-m", "benchmarks.gpu", "small_call", "--backend=cuda-sim", "--seconds=0", "--tests"]
    ended = subprocess.run([*command, broken], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stdout.count("FAILED") == 1, ended.stdout + ended.stderr
    for part in "| `test_broken.py` | FAILED", "| llvmlite |", "| of 1 in 1 |", "| One core (ms) |":
        assert part in ended.stdout
