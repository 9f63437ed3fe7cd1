"""`thunkwright profile`."""

import contextlib
import functools
from typing import Any

import click

import thunkwright as tw
from thunkwright.cli import devices
from thunkwright.cli.group import command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.compiler.profiling import profile_calls
from thunkwright.tools import values


@command("profile")
@click.option("--trace", metavar="OUT.json", help="Save a timeline that Perfetto opens.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="How long to keep calling. [default: 1]")
@click.option("--rows", type=click.IntRange(min=1), default=12, help="How many rows each table has. [default: 12]")
@input_flag
@seed_flag
def profile(job: Job, trace: str | None, seconds: float, rows: int, inputs: list[str], seed: int) -> None:
    """Run FILE, and show which lines, ops and kernels take the time."""
    from thunkwright.debugging.traces import trace_text  # the other commands do not pay for the import

    with contextlib.ExitStack() as stack:
        saved = []

        @functools.cache
        def arguments(executable: tw.Executable) -> dict[int, list[Any]]:
            if trace:
                saved.append(stack.enter_context(values.replacing(devices.output_path(executable, trace), job.file)))
            return devices.arguments(devices.serve_host(executable, job.module, seed, True), job.module, inputs, seed)

        found = profile_calls(job.module, lambda exe: devices.run(exe, arguments(exe)), seconds, **job.options)
        click.echo(found.table(rows))
        for file in saved:
            file.write(trace_text([found]).encode())
