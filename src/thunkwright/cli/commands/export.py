"""`thunkwright export`."""

import shlex

import click

from thunkwright.cli.group import command
from thunkwright.cli.job import Job
from thunkwright.support.files import require_no_input


@command("export")
@click.option("-o", "--output", metavar="libNAME.so", required=True, help="The library, or NAME.o for an object file.")
@click.option("--cpu", metavar="NAME", help="The oldest CPU that has to run it, such as x86-64-v3. [default: this one]")
def export(job: Job, output: str, cpu: str | None) -> None:
    """Compile FILE to a shared library and a C header.

    The header is NAME.h, and declares NAME_run, which needs no Python.
    """
    from thunkwright.tools.export import export  # only this command pays for the import

    require_no_input(output, job.files_read())
    library, header = export(job.module, output, **job.options | ({"cpu": cpu} if cpu else {}))
    click.echo(f"wrote {library} and {header}")
    if library.suffix == ".o" and not output.endswith(".o"):
        click.echo(
            f"There is no linker for this CPU here, so that is an object file and {output} was not written.\n"
            f"Link it into your program: cc main.c {shlex.quote(str(library))} -pthread -lm",
            err=True,
        )
