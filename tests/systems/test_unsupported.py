import os
import platform
import subprocess
import sys

import pytest

import thunkwright as tw

NEGATE = "ENTRY main { x = s32[] parameter(0)  ROOT y = s32[] negate(x) }"


def test_another_system_is_refused_before_anything_needs_posix():
    code = """
import ctypes, os, pathlib, sys
sys.platform, sys.modules["resource"] = "win32", None
del os.fork, os.register_at_fork
import thunkwright
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "UnsupportedError" in errors and "runs on Linux and macOS, and this system is win32" in errors


def test_another_processor_is_refused_and_can_still_interpret(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(tw.Error, match="this machine is riscv64"):
        tw.compile(NEGATE)
    assert tw.compile(NEGATE, backend="interpreter")(3) == -3


def test_a_misspelt_choice_of_system():
    command, environment = [sys.executable, "-m", "thunkwright", "run", "-"], os.environ | {"THUNKWRIGHT_SYSTEM": "psx"}
    done = subprocess.run(command, input=NEGATE, env=environment, capture_output=True, text=True)
    assert done.returncode and "THUNKWRIGHT_SYSTEM is 'psx'" in done.stderr and "Traceback" not in done.stderr
