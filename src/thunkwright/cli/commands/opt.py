"""`thunkwright opt`."""

import click

from thunkwright import passes
from thunkwright.cli.group import command
from thunkwright.cli.job import Job
from thunkwright.ir import verify
from thunkwright.options import Options


@command("opt")
def opt(job: Job) -> None:
    """Run the named passes on FILE, and no others, and print the module."""
    verify(job.module)
    pipeline = passes.Pipeline("opt", job.options["passes"], checkers=[verify])
    pipeline.run_on_group(passes.ModuleGroup(job.module.name, [job.module]), Options.resolve(**job.options))
    click.echo(str(job.module), nl=False)
