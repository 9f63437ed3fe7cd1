"""How much communication the latency-hiding scheduler hides, and how long it takes to schedule.

    python -m benchmarks.overlap link [--delay MS]   # two MPI ranks across a delayed link; needs root
    python -m benchmarks.overlap schedule

`link` makes two network namespaces and removes them again. It needs iproute2, vde-switch and vde-wirefilter.
"""

import argparse
import contextlib
import gc
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import thunkwright as tw
from thunkwright import passes
from thunkwright.compiler.latencies import Clocks, record_profile
from thunkwright.options import Options
from thunkwright.scheduling import collectives, predicted_waits
from thunkwright.scheduling.legalize import LegalizeSchedulingAnnotations
from thunkwright.scheduling.scheduler import LatencyHidingScheduler

LAYERS, BATCH, WIDTH = 16, 4096, 128
REPEATS = 8  # of each layer, in the programs that have no backward pass
ROWS, WEIGHTS = f"f32[{BATCH},{WIDTH}]", f"f32[{WIDTH},{WIDTH}]"
ROUNDS = 5
SUM = "sum {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}"
REDUCE, SWAP = "replica_groups={}, to_apply=sum", "source_target_pairs={{0,1},{1,0}}"


def module(lines: list[str], results: dict[str, str]) -> str:
    root = f"ROOT out = ({', '.join(results.values())}) tuple({', '.join(results)})"
    return "\n".join(["HloModule overlap, replica_count=2", SUM, "ENTRY main {", *lines, root, "}"])


def dot(x: str, y: str, left: int = 1, right: int = 0) -> str:
    return f"dot({x}, {y}), lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}}"


def layer(n: int, repeats: int = 1, mark: str = "") -> Iterator[str]:
    for x, y in itertools.pairwise([f"h{n - 1}", *(f"h{n}_{k}" for k in range(1, repeats)), f"h{n}"]):
        yield f"z{y} = {ROWS} {dot(x, f'w{n}')}{mark}"
        yield f"{y} = {ROWS} tanh(z{y}){mark}"


def data_parallel(alone: bool) -> str:
    """A training step: each layer's gradient is summed over the devices."""
    lines = [f"h0 = {ROWS} parameter(0)"]
    for n in range(1, LAYERS + 1):
        lines += [f"w{n} = {WEIGHTS} parameter({n})", *layer(n)]
    lines.append(f"g{LAYERS} = {ROWS} subtract(h{LAYERS}, h0)")
    for n in range(LAYERS, 0, -1):
        lines += [
            f"a{n} = {ROWS} multiply(g{n}, h{n})",
            f"b{n} = {ROWS} multiply(a{n}, h{n})",
            f"d{n} = {ROWS} subtract(g{n}, b{n})",
            f"dw{n} = {WEIGHTS} {dot(f'h{n - 1}', f'd{n}', 0, 0)}",
            f"g{n - 1} = {ROWS} {dot(f'd{n}', f'w{n}', 1, 1)}",
        ]
    for n in range(1, LAYERS + 1):
        total = f"add(dw{n}, dw{n})" if alone else f"all-reduce(dw{n}), {REDUCE}"
        lines += [f"sum{n} = {WEIGHTS} {total}", f"new{n} = {WEIGHTS} subtract(w{n}, sum{n})"]
    return module(lines, {f"new{n}": WEIGHTS for n in range(1, LAYERS + 1)})


def sharded_weights(alone: bool) -> str:
    """A forward pass in which each device stores half of each layer's weights."""
    lines = [f"h0 = {ROWS} parameter(0)"]
    for n in range(1, LAYERS + 1):
        whole = f"concatenate(half{n}, half{n})" if alone else f"all-gather(half{n})"
        lines += [f"half{n} = f32[{WIDTH // 2},{WIDTH}] parameter({n})", f"w{n} = {WEIGHTS} {whole}, dimensions={{0}}"]
        lines += layer(n, REPEATS)
    return module(lines, {f"h{LAYERS}": ROWS})


def annotated_ring(alone: bool) -> str:
    """Weights go round a ring. Each hop shares a scheduling group with the layer that uses what is being sent."""
    lines = [f"h0 = {ROWS} parameter(0)", f"w1 = {WEIGHTS} parameter(1)"]
    for n in range(1, LAYERS + 1):
        mark = f', frontend_attributes={{_scheduling_group_id="{n}"}}'
        hop = f"copy(w{n})" if alone else f"collective-permute(w{n}), {SWAP}"
        lines += [*layer(n, REPEATS, mark), f"w{n + 1} = {WEIGHTS} {hop}{mark}"]
    return module(lines, {f"h{LAYERS}": ROWS, f"w{LAYERS + 1}": WEIGHTS})


def measure(build: Callable[[bool], str], profile: Path, delay: float, world: Any) -> Iterator[str]:
    """Each figure is the best of several calls, since whatever else runs on the machine only adds time."""
    text, noise = build(False), np.random.default_rng(world.rank)
    shapes = [parameter.shape.dims for parameter in tw.parse(text).entry.parameters]
    arguments = [noise.standard_normal(dims, np.float32) / WIDTH**0.5 for dims in shapes]
    options = {"threads": 1, "link_latency": round(2000 * delay)}  # MPI asks before it sends a large message
    recorded = record_profile(text, lambda executable: executable(*arguments), **options)
    if world.rank == 0:
        profile.write_text(recorded.text())
    world.Barrier()
    settings = {
        "no communication": (build(True), {"latency_hiding": False}),
        "scheduler off": (text, {"latency_hiding": False}),
        "on": (text, {}),
        "on, with a profile": (text, {"latency_profile": profile}),
    }
    clocks = {side: Clocks() for side in settings}
    sides = {
        side: tw.compile(program, **options, **more, thunk_passes=[clocks[side].insert])
        for side, (program, more) in settings.items()
    }
    _, expected, *others = (executable(*arguments) for executable in sides.values())
    for results in others:
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)
    calls, waits = dict.fromkeys(sides, np.inf), dict.fromkeys(sides, np.inf)
    for _, (side, executable) in itertools.product(range(ROUNDS), sides.items()):
        world.Barrier()
        start = time.perf_counter()
        executable(*arguments)
        calls[side] = min(calls[side], time.perf_counter() - start)
        # The rank that computes faster also waits for the other to catch up, which is not the link's doing.
        own = sum(clocks[side].samples[key][-1] for key in clocks[side].waiting)
        waits[side] = min(waits[side], *world.allgather(own))
    for side, executable in sides.items():
        predicted = predicted_waits(executable.module)
        hidden = f"{1 - waits[side] / waits['scheduler off']:.0%} | {predicted[1] * 1e3:.0f} ms" if predicted else " | "
        yield f"| {build.__name__} | {side} | {calls[side] * 1e3:.0f} ms | {waits[side] * 1e3:.1f} ms | {hidden} |"


def rank_main(folder: Path, delay: float) -> None:
    from mpi4py import MPI  # importing it starts MPI, which only the ranks may do

    rows = ["| Program | Compiled with | Call | In collectives | Hidden | Predicted |", "|---" * 6 + "|"]
    for build in data_parallel, sharded_weights, annotated_ring:
        rows += measure(build, folder / "profile.json", delay, MPI.COMM_WORLD)
    if MPI.COMM_WORLD.rank == 0:
        print("\n".join(rows))


@contextlib.contextmanager
def delayed_link(milliseconds: float, folder: Path) -> Iterator[list[str]]:
    """Two namespaces whose only link passes through a process that holds each packet back."""
    near, far = spaces = [f"thunkwright-{os.getpid()}-{side}" for side in ("near", "far")]
    with contextlib.ExitStack() as undo:

        def ip(*words: str) -> None:
            subprocess.run(["ip", *words], check=True)

        def serve(*command: str) -> None:
            process = subprocess.Popen(["ip", "netns", "exec", near, *command], stdin=subprocess.PIPE)
            undo.enter_context(process)
            undo.callback(process.terminate)
            time.sleep(1)

        for space, tap in zip(spaces, ("near", "far"), strict=True):
            ip("netns", "add", space)
            undo.callback(ip, "netns", "delete", space)
            ip("-n", near, "tuntap", "add", tap, "mode", "tap")
        serve("vde_switch", "--hub", "--tap", "near", "--sock", f"{folder}/hub")
        serve("wirefilter", "-v", f"{folder}/hub:tap://far", "-d", str(milliseconds))
        ip("-n", near, "link", "set", "far", "netns", far)
        for number, (space, tap) in enumerate(zip(spaces, ("near", "far"), strict=True), 1):
            ip("-n", space, "address", "add", f"10.77.0.{number}/24", "dev", tap)
            ip("-n", space, "link", "set", tap, "up")
            ip("-n", space, "link", "set", "lo", "up")
        yield spaces


def link(delay: float) -> None:
    over_tcp = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}  # and not shared memory
    with tempfile.TemporaryDirectory() as folder, delayed_link(delay, Path(folder)) as spaces:
        rank = [sys.executable, "-m", "benchmarks.overlap", "rank", "--folder", folder, "--delay", str(delay)]
        first, second = (["-n", "1", "ip", "netns", "exec", space, *rank] for space in spaces)
        mpiexec = Path(sys.executable).with_name("mpiexec")
        subprocess.run([mpiexec, *first, ":", *second], env=os.environ | over_tcp, check=True, timeout=900)


def large_module(size: int) -> str:
    """One instruction in ten is a collective, and one in five is in a group."""
    chance, shape = random.Random(0), "f32[256,256]"
    lines = [f"v0 = {shape} parameter(0)"]
    for n in range(1, size):
        x, y = (f"v{max(n - chance.randint(1, reach), 0)}" for reach in (8, 200))
        op = chance.choices([f"all-reduce({x}), {REDUCE}", dot(x, y), f"add({x}, {y})"], [1, 3, 6])[0]
        mark = f', frontend_attributes={{_scheduling_group_id="{n // 20}"}}' if n % 20 < 4 else ""
        lines.append(f"v{n} = {shape} {op}{mark}")
    return module(lines, {f"v{size - 1}": shape})


def schedule(size: int = 10_000) -> None:
    gc.disable()  # as `compile` does
    legalize = LegalizeSchedulingAnnotations()
    steps = [legalize, collectives.combine_collectives, collectives.order_collectives, collectives.keep_groups_together]
    pipeline = passes.Pipeline(
        "schedule", [*steps, collectives.make_collectives_asynchronous, LatencyHidingScheduler()]
    )
    for label, limit in ("no memory limit", None), ("a memory limit", 40 << 20):
        parsed = tw.parse(large_module(size))
        start = time.perf_counter()
        pipeline.run(parsed, Options(memory_limit=limit))
        seconds = time.perf_counter() - start
        before, after = (round(wait * 1e3) for wait in predicted_waits(parsed) or ())
        print(f"{size} instructions, {label}: {seconds:.2f} s; predicted waits fall from {before} to {after} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["link", "schedule", "rank"])
    parser.add_argument("--delay", type=float, default=3.0, help="of each packet, one way, in milliseconds")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.what == "link":
        link(given.delay)
    elif given.what == "rank":
        rank_main(given.folder, given.delay)
    else:
        schedule()
