"""What the rewriter asks of a library."""

from collections.abc import Sequence
from typing import ClassVar

from thunkwright.codegen.kernel import Implementation
from thunkwright.errors import Error, OptionError
from thunkwright.fusion.loops.definitions import reduction_size
from thunkwright.ir import Computation, DType, Instr, ops
from thunkwright.options import Options, unknown
from thunkwright.target import Target

_FUSION_TYPES = {"dot": ops.Dot, "convolution": ops.Convolution, "reduce": ops.Reduce, "eltwise": ops.Elementwise}


class Refusal(Error):
    """A library will not load, or will not run a subgraph."""

    cause = "library"


def fusion_type(instr: Instr) -> str | None:
    """The type of fusion that an instruction could start."""
    return next((name for name, cls in _FUSION_TYPES.items() if isinstance(instr.op, cls)), None)


class Library:
    """A subclass gives `name`, `supports` and `implement`. The rest has defaults."""

    name: ClassVar[str]
    fusion_types: Sequence[str] = ("dot",)  # what may start a fusion; they do not limit what it absorbs
    grows_up: ClassVar[bool] = True  # into producers, as well as consumers
    merges: ClassVar[bool] = True  # with neighbouring fusions of its own
    most_absorbed: ClassVar[int | None] = None  # the starter and merged fusions do not count
    longest_sum: ClassVar[int | None] = None  # terms, in 32 bits or more, that it adds as accurately as the rules ask

    def __init__(self, target: Target, options: Options) -> None:
        self.target = target
        self.options = options

    def prefix(self) -> str:
        """The name of its fusions. Their kind is this after two underscores."""
        return f"{self.name}_fusion"

    def load(self) -> None:
        """Called before `implement`, and maybe often. Raises `Refusal` if the library cannot be used."""

    def supports(self, instr: Instr) -> bool:
        """Whether `instr` can be in a fusion. It and its operands are static, row-major arrays, and none is empty."""
        return False

    def starts(self, instr: Instr) -> bool:
        return fusion_type(instr) in self.fusion_types

    def absorbs(self, instr: Instr, members: Sequence[Instr]) -> bool:
        """Whether a supported instruction may join the fusion so far, whose first member started it."""
        return True

    def takes_broadcast(self, broadcast: Instr, starter: Instr) -> bool:
        """Whether a binary op may read a parameter through this broadcast, which keeps the order of dimensions."""
        return False

    def is_accurate(self, instr: Instr) -> bool:
        """Whether `auto` may give it an instruction that it supports."""
        is_wide = any(x.shape.dtype.bits >= 32 and not x.shape.dtype.is_integer for x in instr.operands)
        return self.longest_sum is None or not is_wide or reduction_size(instr) <= self.longest_sum

    def result_type(self, instr: Instr) -> DType:
        """The type that the library really gives. Where that differs, a `convert` follows the op in the fusion."""
        return instr.shape.dtype

    def implement(self, body: Computation) -> Implementation:
        """Kernels for the body of a fusion. Raising `Refusal` leaves those instructions to our own kernels."""
        raise Refusal(f"{self.name} does not define implement")


def edited_types(defaults: Sequence[str], items: Sequence[str]) -> list[str]:
    """`items` replace the default fusion types, or edit them if they all begin with + or -."""
    edits = [item.startswith(("+", "-")) for item in items]
    if any(edits) and not all(edits):
        raise OptionError(f"{','.join(items)} mixes fusion types with edits", remedy="put + or - before all, or none")
    types = list(defaults) if all(edits) else []
    for item, is_edit in zip(items, edits, strict=True):
        if (name := item[is_edit:]) not in _FUSION_TYPES:
            raise unknown("fusion type", name, _FUSION_TYPES)
        types = [other for other in types if other != name] + [name] * (not item.startswith("-"))
    return types
