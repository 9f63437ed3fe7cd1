"""The commands and their flags. Each is a few lines over the Python API."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import click

import thunkwright as tw
from thunkwright import compiler, passes
from thunkwright.cli import devices, timing, values
from thunkwright.cli.job import Job, reporting_errors
from thunkwright.errors import UnsupportedError
from thunkwright.ir import verify
from thunkwright.options import Options

_backend = click.option("--backend", metavar="B", help=f"One of {', '.join(compiler.BACKENDS)}. [default: cpu]")
_inputs = click.option(
    "--input", "inputs", metavar="X.npy|X.npz", multiple=True, help="Arguments, in order. [default: random]"
)
_seed = click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the random arguments.")


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets one `--input` or `--set` take several values, which click does not."""
        spread: list[str] = []
        for word in args:
            flag = spread[-2] if len(spread) > 1 and not word.startswith("-") else ""
            is_more = word.endswith((".npy", ".npz")) if flag == "--input" else flag == "--set" and "=" in word
            spread += [flag, word] if is_more else [word]
        return super().parse_args(ctx, spread)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(tw.__version__, prog_name="thunkwright")
def main() -> None:
    """Compile and run HLO and StableHLO. A FILE of - is standard input."""


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Declares a command, whose function gets a `Job` in place of the flags that all commands share."""

    def declare(function: Callable[..., None]) -> click.Command:
        @main.command(name, cls=_Command)
        @click.argument("file")
        @click.option("--passes", metavar="A,B", default="", help="Passes to run, by name.")
        @click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="An option, or a field of a pass.")
        @click.option(
            "--plugin", "plugins", metavar="FILE.py", multiple=True, help="A Python file that defines passes."
        )
        @functools.wraps(function)
        def command(
            file: str, passes: str, settings: list[str], plugins: list[str], backend: str | None = None, **flags: Any
        ) -> None:
            with reporting_errors(file):
                function(Job.prepare(file, passes, settings, plugins, backend), **flags)

        return command

    return declare


@_command("run")
@_inputs
@_seed
@click.option("--output", metavar="OUT.npz", help="Save the results as arr_0, arr_1 and so on.")
@click.option("--check", is_flag=True, help="Compare the results with the interpreter's.")
@_backend
@click.option("--devices", "count", type=click.IntRange(min=1), metavar="N", help="Replicas, if FILE does not say.")
def run(job: Job, inputs: list[str], seed: int, output: str | None, check: bool, count: int | None) -> None:
    """Compile FILE, run it once and print its results."""
    job.options |= {"devices": count} if count else {}
    executable = devices.serve_host(job.compile(), job.module, seed)
    output = output and devices.output_path(executable, output)
    with values.replacing(output, keep=job.file) if output else contextlib.nullcontext() as saved:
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


@_command("opt")
def opt(job: Job) -> None:
    """Run the named passes on FILE, and no others, and print the module."""
    verify(job.module)
    pipeline = passes.Pipeline("opt", job.options["passes"], checkers=[verify])
    pipeline.run_on_group(passes.ModuleGroup(job.module.name, [job.module]), Options.resolve(**job.options))
    click.echo(str(job.module), nl=False)


@_command("compile")
@click.option("--emit", type=click.Choice([*compiler.STAGES, "ptx"]), default="hlo", help="[default: hlo]")
@_backend
def compile_(job: Job, emit: str) -> None:
    """Compile FILE and print one stage of the result."""
    click.echo(compiler.emit(job.module, emit, **job.options).rstrip("\n"))


@_command("bench")
@click.option("--against", type=click.Choice(["xla"]), help="Time XLA:CPU too. Needs JAX.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="How long to time each side. [default: 1]")
@click.option("--record-profile", "profile", metavar="OUT.json", help="Save times for the option latency_profile.")
@_inputs
@_seed
@_backend
def bench(job: Job, against: str | None, seconds: float, profile: str | None, inputs: list[str], seed: int) -> None:
    """Time the compile of FILE, and its calls."""
    xla = timing.load_xla() if against else None
    tw.compile(timing.WARM_UP, job.options.get("backend"))
    start = time.perf_counter()
    executable = job.compile()
    compile_time = time.perf_counter() - start
    if xla and executable.devices > 1:
        raise UnsupportedError("--against xla times programs for one device", remedy="leave it out")
    given, rank = devices.arguments(executable, job.module, inputs, seed), devices.own_rank(executable)

    def caller(compiled: tw.Executable) -> Callable[[], Any]:
        devices.serve_host(compiled, job.module, seed, quiet=True)
        return functools.partial(devices.run, compiled, given) if len(given) > 1 else lambda: compiled(*own)

    own = given[rank or 0]
    ours = timing.Contender("thunkwright", compile_time, caller(executable), executable.temp_bytes)
    contenders = [ours, xla(job.text, job.module, values.flatten(tuple(own)))] if xla else [ours]
    with values.replacing(profile, keep=job.file) if profile and not rank else contextlib.nullcontext() as saved:
        table = timing.race(contenders, seconds, in_step=rank is not None)
        if profile:
            from thunkwright.compiler.profiling import record_profile  # only this flag pays for the import

            recorded = record_profile(job.module, lambda compiled: caller(compiled)(), **job.options)
            if saved:
                saved.write(recorded.text().encode())
    if not rank:
        click.echo(table + (timing.prediction(executable.module) if executable.devices > 1 else ""))
