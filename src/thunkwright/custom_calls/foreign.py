"""Calls of handlers that were written for XLA. A front end says which there are, and opens each call site."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from thunkwright.custom_calls.config import config_bytes
from thunkwright.errors import ShapeError
from thunkwright.ir import Instr, Shape
from thunkwright.ir.groups import DeviceGrid

# A symbol is this and then its call in hexadecimal, so stored code holds all that a load needs, and no address.
# At the symbol lies a word that points to `void run(void *symbol, void **buffers, void *run)`.
SYMBOL_PREFIX = "foreign_call."

_ALIAS = re.compile(r"\{([\d, ]*)\}: *\((\d+), *\{([\d, ]*)\}\)")

Fill = Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]
Leaf = tuple[str, tuple[int, ...]]  # an element type's name, and dimensions


@dataclass(frozen=True)
class ForeignCall:
    """The handler sees the program's own memory, which `expand_foreign_layouts` has put in the order that it wants."""

    target: str
    name: str  # of the instruction, since each has a state of its own
    api_version: str
    config: str  # its bytes, as Latin-1
    operands: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    gives_tuple: bool
    aliases: tuple[tuple[int, int], ...]  # (result leaf, operand leaf)
    grid: tuple[int, int] = DeviceGrid()

    @property
    def symbol(self) -> str:
        return SYMBOL_PREFIX + json.dumps(astuple(self)).encode().hex()

    @classmethod
    def from_symbol(cls, symbol: str) -> Self:
        return cls(*_as_tuples(json.loads(bytes.fromhex(symbol.removeprefix(SYMBOL_PREFIX)))))

    @functools.cached_property
    def _site(self) -> Fill:
        return _front_end.open(self)

    def __call__(self, operands: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        for result, operand in self.aliases:
            results[result].reshape(-1).view("u1")[:] = operands[operand].reshape(-1).view("u1")
        self._site(operands, results)


class FrontEnd(NamedTuple):
    has: Callable[[str], bool]
    open: Callable[[ForeignCall], Fill]


_front_end = FrontEnd(lambda target: False, lambda call: call)


def provide(front_end: FrontEnd) -> None:
    """The front end also has to provide the symbols, by the time that it first says that it has a target."""
    global _front_end
    _front_end = front_end


def bind(target: str, instr: Instr) -> ForeignCall | None:
    if not _front_end.has(target):
        return None

    def leaves(*instrs: Instr) -> tuple[Leaf, ...]:
        return tuple((leaf.dtype.name, leaf.dims) for x in instrs for _, leaf in x.shape.leaves())

    return ForeignCall(
        target=target,
        name=instr.name,
        api_version=instr.attributes.get("api_version", ""),
        config=config_bytes(instr).decode("latin-1"),
        operands=leaves(*instr.operands),
        results=leaves(instr),
        gives_tuple=instr.shape.is_tuple,
        aliases=declared_aliases(instr),
    )


def declared_aliases(instr: Instr) -> tuple[tuple[int, int], ...]:
    """(result leaf, operand leaf) for each result that starts as an operand."""
    results = Shape.tuple_of([instr.shape])
    operands = Shape.tuple_of(x.shape for x in instr.operands)
    aliases: list[tuple[int, int]] = []
    for result_path, operand_number, operand_path in _ALIAS.findall(
        instr.attributes.get("output_to_operand_aliasing", "")
    ):
        new, old = _leaves_at(results, f"0,{result_path}"), _leaves_at(operands, f"{operand_number},{operand_path}")
        if not new or [leaf.bytes for leaf in new.values()] != [leaf.bytes for leaf in old.values()]:
            problem = f"a result of {instr.name} aliases operand {operand_number}, but they are not of one size"
            raise ShapeError(problem, location=instr.location)
        aliases += zip(new, old, strict=True)
    if any(len(set(side)) < len(side) for side in zip(*aliases, strict=True)):
        raise ShapeError(f"{instr.name} has a buffer in more than one alias", location=instr.location)
    return tuple(aliases)


def _leaves_at(shape: Shape, path: str) -> dict[int, Shape]:
    """Those under the element that `path` leads to, by their numbers."""
    prefix = tuple(map(int, re.findall(r"\d+", path)))
    return {number: leaf for number, (index, leaf) in enumerate(shape.leaves()) if index[: len(prefix)] == prefix}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
