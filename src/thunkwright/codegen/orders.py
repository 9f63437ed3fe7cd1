"""Turning elements into words that sort alike."""

from typing import NamedTuple

from thunkwright.analysis.orders import Key
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir import dtypes, ops
from thunkwright.ir.dtypes import BF16, F16, F32, F64, S32, S64, DType
from thunkwright.ir.graph import Instr

_INFINITY_BITS = {F16: 0x7C00, BF16: 0x7F80, F32: 0xFF << 23, F64: 0x7FF << 52}


class Encoding(NamedTuple):
    """A one-to-one map from elements to signed words, which rise in total order, or fall if `descending`."""

    dtype: DType
    descending: bool

    @staticmethod
    def covers(dtype: DType) -> bool:
        return dtype in _INFINITY_BITS or (dtype.kind in ("pred", "signed", "unsigned") and dtype.bits >= 8)

    @property
    def word(self) -> DType:
        return S64 if self.dtype.size == 8 else S32

    @property
    def keeps_size(self) -> bool:
        return self.dtype.size == self.word.size

    @property
    def storage(self) -> DType:
        """The integer type as which elements are loaded and stored."""
        is_signed = self.dtype.kind in ("signed", "float")
        return (dtypes.signed if is_signed else dtypes.unsigned)(self.dtype.bits)

    @property
    def magnitude(self) -> int:
        return (1 << self.dtype.bits - 1) - 1

    def load(self, elements: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        return self.encode(elements.load(lanes, mask))

    def encode(self, stored: Value) -> Value:
        bits = self._flip(stored.to(self.word))
        return ~bits if self.descending else bits

    def store(self, elements: Pointer, words: Value, mask: Value | None = None) -> None:
        elements.store(self._flip(~words if self.descending else words).to(self.storage), mask)

    def merge_ties(self, words: Value) -> Value:
        """The words of floats, with one word for both zeros and one for all NaNs."""
        infinity = _INFINITY_BITS[self.dtype]
        zero, nan = self.tied_words
        return select((words > infinity) | (words < ~infinity), nan, select(words.eq(~zero), zero, words))

    @property
    def tied_words(self) -> tuple[int, int]:
        """What `merge_ties` gives: the words of +0 and of the usual NaN."""
        nan = _INFINITY_BITS[self.dtype] | _INFINITY_BITS[self.dtype] >> 1
        return (~0, ~nan) if self.descending else (0, nan)

    def _flip(self, bits: Value) -> Value:
        if self.dtype.is_float:
            return bits ^ (bits >> self.word.bits - 1 & self.magnitude)
        return bits ^ ~self.magnitude if self.dtype.kind == "unsigned" and self.dtype.size >= 4 else bits


def own_key(instr: Instr, keys: list[Key] | None) -> Key | None:
    """The key, if this sorts one array by nothing but its elements."""
    match keys:
        case [Key(Instr(ops.Parameter())) as key] if len(instr.operands) == 1 and Encoding.covers(instr.shape.dtype):
            return key
    return None
