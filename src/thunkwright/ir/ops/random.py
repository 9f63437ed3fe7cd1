"""Random numbers."""

from collections.abc import Sequence

from thunkwright.ir.dtypes import U64
from thunkwright.ir.ops.base import Op, op
from thunkwright.ir.shapes import Shape


class _Stateful(Op):
    @property
    def has_side_effect(self) -> bool:
        return True


@op("rng", 2)
class Rng(_Stateful):
    """`rng_uniform` between two scalars, or `rng_normal` with their mean and deviation."""

    distribution: str

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays([result := self.needs(declared)])
        known = self.distribution in ("rng_uniform", "rng_normal")
        self.require(known, f"has no distribution {self.distribution}", "distribution")
        drawn = result.dtype.is_float or (self.distribution == "rng_uniform" and not result.dtype.is_complex)
        self.require(drawn, f"cannot draw {result.dtype} from {self.distribution}")
        self.require(all(x.compatible(Shape(result.dtype)) for x in operands), f"needs two {result.dtype} scalars")
        return result


@op("rng-bit-generator", 1)
class RngBitGenerator(Op):
    """From a state to (the next state, bits), by `rng_three_fry`, `rng_philox` or `rng_default`."""

    algorithm: str

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        result = self.needs(declared)
        known = self.algorithm in ("rng_default", "rng_three_fry", "rng_philox")
        self.require(known, f"has no algorithm {self.algorithm}", "algorithm")
        self.require(len(result.elements) == 2, f"gives a state and an array, not {result}")
        self.require_arrays([*operands, *result.elements])
        state, bits = operands[0], result.elements[1]
        lengths = ((2,),) if self.algorithm == "rng_three_fry" else ((2,), (3,))
        remedy = "give it u64[2], or for Philox u64[3]"
        self.require(state.dtype is U64 and state.dims in lengths, f"cannot have a state of {state}", remedy=remedy)
        self.require(bits.dtype.is_integer or bits.dtype.is_float, f"gives integers or floats, not {bits}")
        return Shape.tuple_of([state, bits])


@op("rng-get-and-update-state", 0)
class RngGetAndUpdateState(_Stateful):
    """The executable's 128-bit counter, low word first, which then grows by `delta`."""

    delta: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return Shape(U64, (2,))
