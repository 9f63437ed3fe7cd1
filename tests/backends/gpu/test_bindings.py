"""The `cuda` backend through NVIDIA's real Python packages, over stand-ins for its shared libraries."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FILES = [
    "over_stand_ins.py", "test_bench.py", "test_cache.py", "test_calls.py", "test_collectives.py", "test_custom.py",
    "test_graphs.py", "test_profiler.py", "test_under_jax.py", "vendor/test_factorisations.py",
    "vendor/test_on_device.py",
]  # fmt: skip


@pytest.mark.skipif(not importlib.util.find_spec("nvmath"), reason="the dev extra installs NVIDIA's Python packages")
def test_over_stand_ins():
    path = os.pathsep.join(filter(None, [str(ROOT / "tests/stand_ins/site"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "THUNKWRIGHT_TEST_GPU": "cuda"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *FILES]
    ended = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
