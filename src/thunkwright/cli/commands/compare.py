"""`thunkwright compare`."""

import sys
from pathlib import Path

import click

from thunkwright.cli.group import main
from thunkwright.cli.job import reporting_errors


@main.command("compare")
@click.argument("first", type=click.Path(path_type=Path))
@click.argument("second", type=click.Path(path_type=Path))
def compare(first: Path, second: Path) -> None:
    """Find the first thunk at which two runs differ.

    FIRST and SECOND are logs that the option checksums_to wrote, or two of its folders. The exit status is 0 only if
    the runs agree.
    """
    from thunkwright.debugging import differences  # the other commands do not pay for the import

    with reporting_errors("thunkwright compare"):
        agreed, difference = differences.compare(first, second)
    count = f"{agreed:,} thunk run{'s' * (agreed != 1)}"
    click.echo(f"{difference}\n  Before it, {count} agreed." if difference else f"the runs agree, over {count}")
    sys.exit(bool(difference))
