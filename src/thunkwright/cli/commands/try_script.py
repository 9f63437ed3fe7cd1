"""`thunkwright try`."""

import os
import sys
from importlib.util import find_spec

import click

from thunkwright.cli.group import main
from thunkwright.cli.job import reporting_errors
from thunkwright.errors import Error


@main.command("try", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def try_script(is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Say whether a JAX script gains from thunkwright.

    SCRIPT runs TWICE with ARGUMENTS, on XLA and then on thunkwright, so whatever it writes or sends happens twice. Its
    own output goes to standard error. The report gives each jitted function's run times, its compile times and how far
    its results differ, the losses first. The exit status is 0 only if both runs succeed and their results agree.
    """
    from thunkwright.tools.trial import report, runs  # the other commands do not pay for the import

    with reporting_errors("thunkwright try"):
        if find_spec("jax") is None:
            raise Error("this command needs JAX", cause="dependency", remedy="pip install 'thunkwright[jax]'")
        if not is_module and not os.path.exists(script):
            raise Error(f"there is no file {script}", cause="file", remedy="give a Python file, or -m and a module")
        xla, ours = runs.run_on_both([*["-m"] * is_module, script, *arguments])
    if xla.tallies or ours.tallies:
        click.echo(f"{report.table(xla, ours)}\n")
    verdict, is_sound = report.verdict(xla, ours)
    click.echo(verdict)
    sys.exit(not is_sound)
