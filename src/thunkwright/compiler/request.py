"""What a backend is asked to compile."""

from collections.abc import Sequence
from dataclasses import dataclass

from thunkwright import text
from thunkwright.errors import ArgumentError, OptionError
from thunkwright.ir import Module, verify
from thunkwright.options import Options


@dataclass(frozen=True)
class Request:
    program: Module | str
    options: Options

    def __post_init__(self) -> None:
        if not isinstance(self.program, Module | str):
            raise ArgumentError(
                f"a {type(self.program).__name__} cannot be compiled",
                remedy="pass a module or its text; thunkwright.load reads a file",
            )

    @property
    def may_be_dynamic(self) -> bool:
        """Whether the entry may have dynamic dimensions. A text is only searched, since a cached one is not parsed."""
        if isinstance(self.program, str):
            return any(sign in self.program for sign in ("<=", "bounds<", "bounds ="))
        entry = self.program.entry
        return any(leaf.dynamic for x in (entry.root, *entry.parameters) for _, leaf in x.shape.leaves())

    def verified_module(self) -> Module:
        """A module of its own, which passes may edit."""
        module = text.parse(self.program) if isinstance(self.program, str) else self.program
        verify(module)
        _check_donations(self.options.donate, len(module.entry.parameters))
        return module if isinstance(self.program, str) else module.clone()


def parameter_names(module: Module) -> list[str]:
    return [parameter.name for parameter in module.entry.parameters]


def _check_donations(numbers: Sequence[int], count: int) -> None:
    if any(number >= count for number in numbers):
        raise OptionError(
            f"donate lists parameter {max(numbers)}, but the program has only {count}",
            remedy="list parameter numbers, counted from 0",
        )
