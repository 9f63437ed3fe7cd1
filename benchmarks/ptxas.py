"""Assembles every GPU kernel of a suite of programs with NVIDIA's ptxas, and prints what each program needs."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.gpu import ROOT
from benchmarks.gpu.races import load_suite
from thunkwright.compiler import emit


def find_ptxas() -> str:
    """That of the package nvidia-cuda-nvcc, or else the one on the path."""
    packaged = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    if program := shutil.which("ptxas", path=os.pathsep.join([str(packaged), *os.get_exec_path()])):
        return program
    raise FileNotFoundError("there is no ptxas: put it on the path, or pip install nvidia-cuda-nvcc")


def assemble(ptx: str, architecture: str) -> list[tuple[int, int]]:
    """The registers and the spilled bytes of each module in the text. It raises if ptxas refuses one."""
    program, usage = find_ptxas(), []
    with tempfile.TemporaryDirectory() as folder:
        for module in ptx.split("\n.version")[1:]:
            Path(folder, "kernel.ptx").write_text(".version" + module)
            command = [program, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode or "warning" in done.stderr:
                raise RuntimeError(done.stderr)
            [registers] = re.findall(r"Used (\d+) registers", done.stderr)
            usage.append((int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))))
    return usage


def main() -> int:
    import jax

    parser = argparse.ArgumentParser(prog="python -m benchmarks.ptxas", description=__doc__)
    parser.add_argument("only", nargs="*", help="the programs; all by default")
    parser.add_argument("--suite", type=Path, default=ROOT / "benchmarks/programs.py", help="another file of programs")
    parser.add_argument("--gpu", action="append", help="an architecture; sm_80 and sm_90 by default")
    parser.add_argument("--gpu-libraries", default="auto", help="none leaves all the work to our kernels")
    options = parser.parse_args()
    suite = load_suite(options.suite.resolve())
    if unknown := set(options.only) - set(suite):
        parser.error(f"no program {', '.join(sorted(unknown))} in {options.suite}")
    print("| Program | GPU | Kernels | Most registers | Most bytes spilled |\n|---|---|---|---|---|")
    for name in options.only or suite:
        build, x64 = suite[name]
        with jax.enable_x64(x64):
            function, arguments = build()
            text = jax.jit(function).lower(*arguments).compiler_ir("hlo").as_hlo_text(print_large_constants=True)
        for gpu in options.gpu or ("sm_80", "sm_90"):
            usage = assemble(emit(text, "ptx", "cuda", gpu=gpu, gpu_libraries=options.gpu_libraries), gpu)
            registers, spilled = (max((each[k] for each in usage), default=0) for k in range(2))
            print(f"| {name} | {gpu} | {len(usage)} | {registers} | {spilled} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
