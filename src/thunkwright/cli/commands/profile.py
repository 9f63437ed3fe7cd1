"""`thunkwright profile`."""

import contextlib

import click

from thunkwright.cli import devices
from thunkwright.cli.group import backend_flag, command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.compiler.profiling import Measurement
from thunkwright.support.files import replacing


@command("profile")
@click.option("--trace", metavar="OUT.json", help="Save a timeline that Perfetto opens.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="How long to keep calling. [default: 1]")
@click.option("--rows", type=click.IntRange(min=1), default=12, help="How many rows each table has. [default: 12]")
@input_flag
@seed_flag
@backend_flag
def profile(job: Job, trace: str | None, seconds: float, rows: int, inputs: list[str], seed: int) -> None:
    """Run FILE, and show which lines, ops and kernels take the time."""
    from thunkwright.debugging.traces import trace_text  # the other commands do not pay for the import

    with Measurement(seconds, job.options) as measurement:
        executable = devices.serve_host(job.compile(), job.module, seed, quiet=True)
    arguments, rank = devices.arguments(executable, job.module, inputs, seed), devices.own_rank(executable)
    trace = trace and devices.output_path(executable, trace)
    with replacing(trace, job.files_read(inputs)) if trace else contextlib.nullcontext() as saved:
        found = measurement.repeat(lambda: devices.run(executable, arguments), in_step=rank is not None)
        if saved:
            saved.write(trace_text([found]).encode())
    if not rank:
        click.echo(found.table(rows))
