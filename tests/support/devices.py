"""Programs for several devices, and a launcher of MPI ranks that stays on this machine's loopback."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

needs_mpi = pytest.mark.skipif(not (find_spec("mpi4py") and MPIEXEC.exists()), reason="the mpi extra is not installed")
backends = pytest.mark.parametrize("backend", ["interpreter", "cpu"])


def mpiexec(ranks, *python_arguments, **variables):
    command = [MPIEXEC, "-iface", "lo", "-n", str(ranks), sys.executable, *python_arguments]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= variables | LOOPBACK | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240
    )


def reducer(dtype="f32", *lines):
    body = "\n".join(lines or [f"ROOT r = {dtype}[] add(a, b)"])
    return f"combine {{\na = {dtype}[] parameter(0)\nb = {dtype}[] parameter(1)\n{body}\n}}\n"


def program(*lines, replicas=1, partitions=1, before=None):
    header = f"HloModule m, replica_count={replicas}, num_partitions={partitions}\n"
    return header + (reducer() if before is None else before) + "ENTRY main {\n" + "\n".join(lines) + "\n}\n"


def branching(yes, no):
    """Two devices. Each runs one of two instructions on f32[4] `v`, as its pred says."""
    branches = "".join(f"{n} {{\nv = f32[4] parameter(0)\nROOT {line}\n}}\n" for n, line in (("yes", yes), ("no", no)))
    return program(
        "p = pred[] parameter(0)",
        "x = f32[4] parameter(1)",
        "ROOT c = f32[4] conditional(p, x, x), true_computation=yes, false_computation=no",
        replicas=2,
        before=reducer() + branches,
    )
