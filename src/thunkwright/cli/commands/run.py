"""`thunkwright run`."""

import contextlib

import click

from thunkwright.cli import devices
from thunkwright.cli.group import backend_flag, command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.support.files import replacing
from thunkwright.tools import values


@command("run")
@input_flag
@seed_flag
@click.option("--output", metavar="OUT.npz", help="Save the results as arr_0, arr_1 and so on.")
@click.option("--check", is_flag=True, help="Compare the results with the interpreter's.")
@backend_flag
@click.option("--devices", "count", type=click.IntRange(min=1), metavar="N", help="Replicas, if FILE does not say.")
def run(job: Job, inputs: list[str], seed: int, output: str | None, check: bool, count: int | None) -> None:
    """Compile FILE, run it once and print its results."""
    job.options |= {"devices": count} if count else {}
    executable = devices.serve_host(job.compile(), job.module, seed)
    output = output and devices.output_path(executable, output)
    with replacing(output, job.files_read(inputs)) if output else contextlib.nullcontext() as saved:
        arguments = devices.arguments(executable, job.module, inputs, seed)
        # The interpreter goes first, since the program may overwrite donated arguments.
        expected = check and devices.run(devices.serve_host(job.oracle(), job.module, seed, quiet=True), arguments)
        results = devices.run(executable, arguments)
        for device, result in results.items():
            title = f"device {device}, result" if executable.devices > 1 else "result"
            click.echo(values.describe(values.flatten(result), title), nl=False)
        arrays = values.flatten(tuple(results.values()))
        if expected:
            values.require_agreement(arrays, values.flatten(tuple(expected.values())), "the interpreter")
            click.echo("check: the results agree with the interpreter's")
        if saved:
            values.save(saved, arrays)
