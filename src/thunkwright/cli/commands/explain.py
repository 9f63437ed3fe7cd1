"""`thunkwright explain`."""

import functools
from pathlib import Path
from typing import Any

import click

import thunkwright as tw
from thunkwright.cli import devices
from thunkwright.cli.group import backend_flag, command, input_flag, seed_flag
from thunkwright.cli.job import Job
from thunkwright.errors import Error
from thunkwright.support.files import replacing

_END_OF_TITLE = " · thunkwright</title>".encode()
_HEAD_BYTES = 1 << 14


@command("explain")
@click.option(
    "-o", "--output", metavar="OUT.html", help="Where to write the page. [default: NAME.html, for FILE NAME.hlo]"
)
@click.option("--no-run", is_flag=True, help="Only compile. The page then has no profile.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="How long to keep calling. [default: 1]")
@input_flag
@seed_flag
@backend_flag
def explain(job: Job, output: str | None, no_run: bool, seconds: float, inputs: list[str], seed: int) -> None:
    """Write one HTML page that explains FILE.

    It shows where the time goes, the graph and why ops were not fused, what each pass changed, who holds memory, how
    communication overlaps compute, and each kernel's assembly. It needs no network.
    """
    from thunkwright.tools.explain import page_of  # the other commands do not pay for the import

    path = output or f"{'report' if job.file == '-' else Path(job.file).stem}.html"
    if not output and Path(path).is_file() and not _is_a_report(path):
        problem = f"{path} is not an earlier report, and would be overwritten"
        raise Error(problem, cause="file", remedy="name the page with -o")

    @functools.cache
    def arguments(executable: tw.Executable) -> dict[int, list[Any]]:
        nonlocal path
        path = devices.output_path(executable, path)
        return devices.arguments(devices.serve_host(executable, job.module, seed, True), job.module, inputs, seed)

    def call(executable: tw.Executable) -> object:
        return devices.run(executable, arguments(executable))

    page = page_of(job.module, None if no_run else call, seconds, job.options)
    with replacing(path, job.files_read(inputs)) as file:
        file.write(page.encode())
    click.echo(f"wrote {path}")


def _is_a_report(path: str) -> bool:
    with open(path, "rb") as file:
        return _END_OF_TITLE in file.read(_HEAD_BYTES)
