"""What every op has, and the checks that shape rules share."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

from thunkwright.errors import ShapeError
from thunkwright.ir.shapes import Shape
from thunkwright.support import provenance

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation

Dims = tuple[int, ...]
OPS: dict[str, type["Op"]] = provenance.Table()
FARTHEST = 2**48  # how far padding, strides and dilations may reach, so that index arithmetic fits in 64 bits


@dataclasses.dataclass(frozen=True)
class Op:
    """An opcode with its attributes. Fields carry XLA's attribute names, and drive parsing, printing and CSE."""

    opcode: ClassVar[str]
    arity: ClassVar[int | None] = None  # None: any number of operands
    callee_fields: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        fields = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
        return f"{type(self).__qualname__}({', '.join(fields)})"

    @property
    def has_side_effect(self) -> bool:
        return False

    @property
    def called(self) -> tuple["Computation", ...]:
        found: tuple[Computation, ...] = ()
        for name in self.callee_fields:
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else (value,)
        return found

    def map_called(self, change: Callable[["Computation"], "Computation"]) -> Self:
        """The same op, calling `change(c)` in place of each computation `c`."""
        values: dict[str, Any] = {name: getattr(self, name) for name in self.callee_fields}
        return dataclasses.replace(
            self, **{name: tuple(map(change, v)) if isinstance(v, tuple) else change(v) for name, v in values.items()}
        )

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        """The result's shape. `declared` supplies what operands and attributes leave open, as for `reshape`."""
        return self.needs(declared)

    def needs(self, declared: Shape | None) -> Shape:
        if declared is None:
            raise ShapeError(f"{self.opcode} needs its result shape", remedy="pass shape= to the builder")
        return declared

    def require(self, holds: object, problem: str, at: str = "", remedy: str = "") -> None:
        if not holds:
            raise ShapeError(f"{self.opcode} {problem}", at=at, remedy=remedy)

    def require_arrays(self, shapes: Iterable[Shape]) -> None:
        for shape in shapes:
            if not shape.is_array:
                raise ShapeError(f"{self.opcode} works on arrays, not on {shape}")

    def require_dims(self, dims: Sequence[int], rank: int, at: str) -> None:
        if len(set(dims)) != len(dims) or not all(0 <= d < rank for d in dims):
            raise ShapeError(
                f"{self.opcode} lists dimensions {list(dims)} of an array of rank {rank}",
                at=at,
                remedy=f"list distinct dimensions below {rank}",
            )

    def require_signature(self, at: str, callee: "Computation", takes: Sequence[Shape], gives: Shape | None) -> None:
        has = Shape.tuple_of(parameter.shape for parameter in callee.parameters)
        if not has.compatible(Shape.tuple_of(takes)):
            raise ShapeError(f"{self.opcode} passes {Shape.tuple_of(takes)} to {callee.name}, which takes {has}", at=at)
        if gives is not None and not callee.root.shape.compatible(gives):
            raise ShapeError(f"{self.opcode} needs {gives} from {callee.name}, which gives {callee.root.shape}", at=at)


OpClass = TypeVar("OpClass", bound=type[Op])


@dataclass_transform(frozen_default=True)
def op(opcode: str, arity: int | None = None) -> Callable[[OpClass], OpClass]:
    """Declare an op: a frozen dataclass, known to the parser as `opcode`."""

    def declare(cls: OpClass) -> OpClass:
        if "__annotations__" in vars(cls) or "__annotate_func__" in vars(cls):  # making a dataclass is slow
            dataclasses.dataclass(frozen=True, repr=False)(cls)
        cls.opcode = opcode
        cls.arity = cls.arity if arity is None else arity
        cls.callee_fields = tuple(f.name for f in dataclasses.fields(cls) if "Computation" in str(f.type))
        OPS[opcode] = cls
        return cls

    return declare


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """Variadic ops give a bare array for one input, and a tuple for several."""
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)
