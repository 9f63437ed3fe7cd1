import os
import subprocess
import sys
from unittest import mock

from click.testing import CliRunner
from support.gpu import entry

from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.cli import main

DOT = "ROOT y = f32[16,16] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
PROGRAM = entry("x = f32[16,16] parameter(0)", DOT)


def test_its_data_is_copied_once(gpu_backend):
    driver = find_gpu(gpu_backend).driver
    with (
        mock.patch.object(driver, "upload", wraps=driver.upload) as upload,
        mock.patch.object(driver, "download") as download,
    ):
        flags = ["--backend", gpu_backend, "--seconds", "0", "--set", "donate=0"]
        ended = CliRunner().invoke(main, ["bench", "-", *flags], input=PROGRAM)
    assert (ended.exit_code, upload.call_count, download.call_count) == (0, 1, 0), ended.output


def test_against_xla_at_equal_precision(gpu_backend, no_stand_ins, tmp_path):
    command = [sys.executable, "-m", "thunkwright", "bench", "-", "--backend", gpu_backend, "--against", "xla"]
    settings = {"JAX_PLATFORMS": "cuda" if gpu_backend == "cuda" else "cpu", "XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    ended = subprocess.run(
        [*command, "--seconds=0"], input=PROGRAM, env=os.environ | settings, capture_output=True, text=True
    )
    assert "speed-up" in ended.stdout, ended.stderr
    assert any("{highest,highest}" in file.read_text() for file in tmp_path.glob("*before_optimizations.txt"))
