"""The `thunkwright` command."""

import importlib
import pkgutil

from thunkwright.cli import commands
from thunkwright.cli.group import main

__all__ = ["main"]

for _module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    importlib.import_module(_module.name)
