"""What has to be brought to a machine with no network, which has NVIDIA's libraries, JAX, llvmlite and pytest."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.gpu import ROOT

FOLDER = ROOT / "gpu-wheels"
_BROUGHT = ("cuda-bindings", "cuda-pathfinder", "nvmath-python", "nvidia-cudnn-frontend", "cuda-cccl", "nccl4py")
_NEEDED_BY_CUB = "cuda-core"  # it refuses a cuda-bindings that is older than itself, so both are brought
_PLATFORMS = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)]


def _pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
        raise SystemExit(f"pip {arguments[0]} has failed")


def pack(python_version: str) -> None:
    """Our own wheel is among them for its entry point, by which JAX finds us. The code that runs is the checkout's."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [x for extra in ("cuda", "cub", "nccl") for x in extras[extra] if re.match(r"[\w-]+", x)[0] in _BROUGHT]
    shutil.rmtree(FOLDER, ignore_errors=True)  # two versions of one package would stop the install
    target = "--only-binary=:all:", f"--python-version={python_version}", *_PLATFORMS
    _pip("download", "--no-deps", *target, "--dest", FOLDER, *wanted, _NEEDED_BY_CUB)
    _pip("wheel", "--no-deps", "--wheel-dir", FOLDER, ROOT)
    print(f"{FOLDER} holds {sum(wheel.stat().st_size for wheel in FOLDER.iterdir()) / 2**20:.0f} MiB")


def unpack(site: Path) -> None:
    """The machine's own packages stay as they are."""
    if wheels := sorted(FOLDER.glob("*.whl")):
        _pip("install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", site, *wheels)
