"""`thunkwright reduce`."""

import functools
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from thunkwright.cli.group import backend_flag, command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.support.files import require_no_input
from thunkwright.tools import values

_MOST_LINES_SHOWN = 60


@command("reduce")
@click.option("-o", "--output", metavar="SMALL.hlo", required=True, help="The result. Its arguments go in SMALL.npz.")
@click.option("--against", metavar="B|xla", help="The backend whose results are right, or XLA. [default: interpreter]")
@click.option(
    "--command",
    metavar="'LINE {}'",
    help="A shell command that fails on FILE, as the check. {} stands for the module, and {inputs} for its arguments.",
)
@click.option(
    "--slower-than", type=float, metavar="SHARE", help="Running at less than this share of XLA's speed fails."
)
@click.option("--tolerance", type=float, help="The relative error to allow. [default: as for run --check]")
@click.option("--timeout", type=float, metavar="SECONDS", help="When a check counts as a hang. [default: 60 at most]")
@input_flag
@seed_flag
@backend_flag
def reduce(job: Job, output: str, inputs: list[str], seed: int, **check: Any) -> None:
    """Shrink a failing FILE, and name the pass at fault.

    A failure is a wrong result, an error, a crash or a hang. Ctrl-C keeps the best so far.
    """
    from thunkwright.tools.reduce import reduce  # only this command pays for the import

    saved = Path(os.path.splitext(output)[0] + ".npz")
    for written in Path(output), saved:
        require_no_input(written, job.files_read(inputs))
    arguments, progress = values.arguments(job.module, inputs, seed), functools.partial(click.echo, err=True)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a check does not outlive us
    try:
        result = reduce(job.module, output, arguments, progress=progress, **check, **job.options)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    if (shown := str(result.module)).count("\n") <= _MOST_LINES_SHOWN:
        click.echo(shown)
    click.echo("\n".join(filter(None, [result.failure, result.explanation, f"wrote {output} and {saved}"])))
