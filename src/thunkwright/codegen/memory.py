"""Typed pointers. A mask turns lanes off: those touch no memory, and load as zero."""

from __future__ import annotations

from thunkwright.codegen.values import ADDRESS, Operand, Value, llvm_type, pair, type_suffix
from thunkwright.ir.dtypes import PRED, S64, U8, DType


class Pointer:
    """With `frozen_at`, the memory does not change within the scope of that depth, so loads are shared and hoisted."""

    __slots__ = ("address", "dtype", "fn", "frozen_at")

    def __init__(self, address: Value, dtype: DType, frozen_at: int | None = None) -> None:
        self.fn = address.fn
        self.address = address
        self.dtype = dtype
        self.frozen_at = frozen_at

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype, self.frozen_at)

    def frozen(self) -> Pointer:
        """A promise that nothing read through the result is written before the present scope ends."""
        return Pointer(self.address, self.dtype, self.fn.depth)

    def __add__(self, elements: int | Value) -> Pointer:
        """Several lanes of offsets give a pointer per lane, through which loads gather."""
        if isinstance(elements, int) and not elements:
            return self
        offset = self.fn.index(elements)
        text = f"getelementptr [{self.dtype.size} x i8], {self.address}, {offset}"
        lanes = max(offset.lanes, self.address.lanes)
        return Pointer(self.fn.pure(ADDRESS, lanes, text, self.address, offset), self.dtype, self.frozen_at)

    def __getitem__(self, offset: int | Value) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: int | Value, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else self.fn.constant(self.dtype, value))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        dtype, fn, address = self.dtype, self.fn, self.address
        if dtype is PRED:
            return self.cast(U8).load(lanes, mask).ne(0)
        if dtype.is_complex:
            real = self.cast(dtype.real)
            if address.lanes > 1 or lanes == 1:
                return pair(real.load(lanes, mask), (real + 1).load(lanes, mask))
            both = real.load(2 * lanes, _doubled(mask))
            return pair(both.shuffle(range(0, 2 * lanes, 2)), both.shuffle(range(1, 2 * lanes, 2)))
        lanes = max(lanes, address.lanes)
        if mask is None and address.lanes == 1:
            text = f"load {llvm_type(dtype, lanes)}, {address}, align 1"
            mask = address
        else:
            assert lanes > 1, "guard a scalar load with Function.when"
            mask = (fn.constant(PRED, True) if mask is None else mask).splat(lanes)
            kind, pointers = ("gather", f"v{lanes}p0") if address.lanes > 1 else ("load", "p0")
            name = f"llvm.masked.{kind}.{type_suffix(dtype, lanes)}.{pointers}"
            text = fn.call_text(name, llvm_type(dtype, lanes), address, mask, fn.constant(dtype, 0, lanes))
        if self.frozen_at is None:
            return fn.effect(dtype, lanes, text)
        return fn.pure(dtype, lanes, text, address, mask, floor=self.frozen_at)

    def store(self, value: Value, mask: Value | None = None) -> None:
        """Through a pointer per lane, the lanes are stored in order."""
        fn, address = self.fn, self.address
        assert value.dtype is self.dtype, f"storing {value.dtype} as {self.dtype}"
        value = value.splat(max(value.lanes, address.lanes, 1 if mask is None else mask.lanes))
        lanes = value.lanes
        if self.dtype is PRED:
            self.cast(U8).store(value.to(U8), mask)
        elif value.parts:
            real = self.cast(self.dtype.real)
            if address.lanes > 1 or lanes == 1:
                real.store(value.parts[0], mask)
                (real + 1).store(value.parts[1], mask)
            else:
                woven = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
                real.store(value.parts[0].shuffle(woven, value.parts[1]), _doubled(mask))
        elif mask is None and address.lanes == 1:
            fn.line(f"store {value}, {address}, align 1")
        elif address.lanes == 1 and (lane := _only_lane(mask)) is not None:
            # LLVM would make this a scalar store too, but it drops a narrowing of the value and writes too much.
            (self + lane).store(value.lane(lane))
        else:
            assert lanes > 1, "guard a scalar store with Function.when"
            mask = (fn.constant(PRED, True) if mask is None else mask).splat(lanes)
            kind, pointers = ("scatter", f"v{lanes}p0") if address.lanes > 1 else ("store", "p0")
            fn.call(f"llvm.masked.{kind}.{type_suffix(self.dtype, lanes)}.{pointers}", None, value, address, mask)

    def prefetch(self, locality: int = 3) -> None:
        """Locality 3 asks for the nearest cache and 2 for the next. It never faults."""
        self.fn.declare("llvm.prefetch.p0", "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.fn.line(f"call void @llvm.prefetch.p0({self.address}, i32 0, i32 {locality}, i32 1)")

    def clear(self, count: int | Value) -> None:
        """Sets `count` elements to zero."""
        size, volatile = self.fn.index(count * self.dtype.size), self.fn.constant(PRED, False)
        self.fn.call("llvm.memset.p0.i64", None, self.address, self.fn.constant(U8, 0), size, volatile)

    def copy_from(self, source: Pointer, count: int | Value) -> None:
        """`count` elements, which must not overlap."""
        size = self.fn.index(count * self.dtype.size)
        self.fn.call(
            "llvm.memcpy.p0.p0.i64", None, self.address, source.address, size.to(S64), self.fn.constant(PRED, 0)
        )


def _only_lane(mask: Value | None) -> int | None:
    """Of a constant mask with one lane on."""
    flags = mask.ref.strip("<>").split(", ") if mask is not None else []
    return flags.index("i1 true") if flags.count("i1 true") == 1 else None


def _doubled(mask: Value | None) -> Value | None:
    return None if mask is None else mask.shuffle([i // 2 for i in range(2 * mask.lanes)])
