"""The group of commands, and the flags that they share."""

import functools
from collections.abc import Callable
from typing import Any

import click

import thunkwright as tw
from thunkwright import compiler
from thunkwright.cli.job import Job, reporting_errors

backend_flag = click.option("--backend", metavar="B", help=f"One of {', '.join(compiler.BACKENDS)}. [default: cpu]")
input_flag = click.option(
    "--input", "inputs", metavar="X.npy|X.npz", multiple=True, help="Arguments, by name or in order. [default: random]"
)
seed_flag = click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the random arguments.")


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


def command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Declares a command, whose function gets a `Job` in place of the flags that all commands share."""

    def declare(function: Callable[..., None]) -> click.Command:
        @main.command(name, cls=_Command)
        @click.argument("file")
        @click.option("--entry", metavar="NAME", help="The function or computation to run. [default: main]")
        @click.option("--passes", metavar="A,B", default="", help="Passes to run, by name.")
        @click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="An option, or a field of a pass.")
        @click.option(
            "--plugin", "plugins", metavar="FILE.py", multiple=True, help="A Python file that defines passes."
        )
        @functools.wraps(function)
        def wrapper(
            file: str,
            passes: str,
            settings: list[str],
            plugins: list[str],
            entry: str | None,
            backend: str | None = None,
            **flags: Any,
        ) -> None:
            with reporting_errors(file):
                function(Job.prepare(file, passes, settings, plugins, backend, entry), **flags)

        return wrapper

    return declare
