"""`thunkwright compile`."""

import click

from thunkwright import compiler
from thunkwright.cli.group import backend_flag, command
from thunkwright.cli.job import Job


@command("compile")
@click.option(
    "--emit", type=click.Choice([*compiler.STAGES, "ptx"]), default="hlo", help="The stage to print. [default: hlo]"
)
@backend_flag
def compile_(job: Job, emit: str) -> None:
    """Compile FILE and print one stage of the result."""
    click.echo(compiler.emit(job.module, emit, **job.options).rstrip("\n"))
