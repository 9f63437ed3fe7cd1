"""The `thunkwright` command."""

from thunkwright.cli.commands import main

__all__ = ["main"]
