"""`thunkwright bench`."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import click

import thunkwright as tw
from thunkwright.cli import devices, timing
from thunkwright.cli.group import backend_flag, command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.compiler import GPU_BACKENDS
from thunkwright.errors import UnsupportedError
from thunkwright.options import Options
from thunkwright.support.files import replacing
from thunkwright.tools import values


@command("bench")
@click.option("--against", type=click.Choice(["xla"]), help="Time XLA too, on the same device. Needs JAX.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="How long to time each side. [default: 1]")
@click.option("--record-profile", "profile", metavar="OUT.json", help="Save times for the option latency_profile.")
@input_flag
@seed_flag
@backend_flag
def bench(job: Job, against: str | None, seconds: float, profile: str | None, inputs: list[str], seed: int) -> None:
    """Time the compile of FILE, and its calls."""
    xla = timing.load_xla() if against else None
    tw.compile(timing.WARM_UP, job.options.get("backend"))
    start = time.perf_counter()
    executable = job.compile()
    compile_time = time.perf_counter() - start
    if xla and executable.devices > 1:
        raise UnsupportedError("--against xla times programs for one device", remedy="leave it out")
    given, rank = devices.arguments(executable, job.module, inputs, seed), devices.own_rank(executable)
    options = Options.resolve(**job.options)

    def caller(compiled: tw.Executable) -> Callable[[], Any]:
        devices.serve_host(compiled, job.module, seed, quiet=True)
        if options.backend in GPU_BACKENDS:
            return devices.call_on_gpus(compiled, given, options)
        return functools.partial(devices.run, compiled, given) if len(given) > 1 else lambda: compiled(*own)

    own = given[rank or 0]
    ours = timing.Contender("thunkwright", compile_time, caller(executable), executable.temp_bytes)
    contenders = [ours, xla(job.text, job.module, values.flatten(tuple(own)), options)] if xla else [ours]
    with replacing(profile, job.files_read(inputs)) if profile and not rank else contextlib.nullcontext() as saved:
        table = timing.race(contenders, seconds, in_step=rank is not None)
        if profile:
            from thunkwright.compiler.latencies import record_profile  # only this flag pays for the import

            recorded = record_profile(job.module, lambda compiled: caller(compiled)(), **job.options)
            if saved:
                saved.write(recorded.text().encode())
    if not rank:
        click.echo(table + (timing.prediction(executable.module) if executable.devices > 1 else ""))
