"""Integer ops that never trap. Those that take `bits` act on numbers of that width, which may be held in a byte."""

from thunkwright.codegen.maths import avx512
from thunkwright.codegen.values import Value, aligned, any_lane, intrinsic, select, type_suffix
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import F32, F64, PRED, S32, U64

_LOW_HALF = (1 << 32) - 1


def _is_signed(x: Value) -> bool:
    return x.dtype.kind == "signed"


def _as_unsigned(x: Value) -> Value:
    return x.bitcast(dtypes.unsigned(x.dtype.bits))


def _low_bits(bits: int, x: Value) -> Value:
    return _as_unsigned(x) if bits == x.dtype.bits else _as_unsigned(x) & ((1 << bits) - 1)


def _known_bits(x: Value) -> int | None:
    """A constant, read as unsigned."""
    return None if x.uniform is None else int(x.uniform) % (1 << x.dtype.bits)


def maximum(a: Value, b: Value) -> Value:
    return intrinsic("smax" if _is_signed(a) else "umax", a, b)


def minimum(a: Value, b: Value) -> Value:
    return intrinsic("smin" if _is_signed(a) else "umin", a, b)


def absolute(x: Value) -> Value:
    return abs(x) if _is_signed(x) else x


def sign(x: Value) -> Value:
    return minimum(maximum(x, x.like(-1)) if _is_signed(x) else x, x.like(1))


def _divides_by_floats(a: Value, b: Value) -> bool:
    """No target divides vectors of integers. For 64 bits, only AVX-512 converts and multiplies quickly enough."""
    return max(a.lanes, b.lanes) > 1 and (a.dtype.bits < 64 or avx512.available(a))


def _is_left_to_llvm(a: Value, b: Value) -> bool:
    """Whether b is a safe constant. LLVM multiplies by those, but lane by lane where they have 64 bits."""
    known = _known_bits(b)
    if known is None or known in (0, (1 << b.dtype.bits) - 1):
        return False
    return b.dtype.bits < 64 or known.bit_count() == 1 or not _divides_by_floats(a, b)


def _short_quotient(a: Value, b: Value) -> Value:
    """Through floats of twice the width. The inverse, which a loop can hoist, is a shade too large to fall short."""
    wide, excess = (F64, 2.0**-50) if a.dtype.bits == 32 else (F32, 2.0**-21)
    quotient = a.to(wide) * ((1 + excess) / b.to(wide))
    return (quotient if wide is F64 else quotient.to(S32)).to(a.dtype)


def _long_quotient(a: Value, b: Value) -> Value:
    """Of u64s: an estimate, then one for what that leaves. The inverse is a shade too small, so neither overshoots."""
    inverse = (1 - 2.0**-50) / b.to(F64)
    first = (a.to(F64) * inverse).to(U64)
    rest = a - first * b
    second = (rest.to(F64) * inverse).to(U64)
    return select(rest - second * b >= b, first + second + 1, first + second)


def _quotient(a: Value, b: Value) -> Value:
    """Anything where b is zero. The one quotient that overflows wraps."""
    unsafe = b.eq(0) | b.eq(-1) if _is_signed(b) else b.eq(0)
    divisor = select(unsafe, 1, b)
    if not _divides_by_floats(a, b):
        quotient = a / divisor
    elif a.dtype.bits < 64:
        quotient = _short_quotient(a, divisor)
    else:
        size = _long_quotient(*(_as_unsigned(absolute(x)) for x in (a, divisor))).bitcast(a.dtype)
        quotient = select((a ^ divisor) < 0, -size, size) if _is_signed(a) else size
    return select(unsafe, -a, quotient) if _is_signed(b) else quotient


def divide(a: Value, b: Value) -> Value:
    """Division by zero sets every bit."""
    return a / b if _is_left_to_llvm(a, b) else select(b.eq(0), -1, _quotient(a, b))


def remainder(a: Value, b: Value) -> Value:
    """Division by zero leaves the dividend."""
    return a % b if _is_left_to_llvm(a, b) else a - _quotient(a, b) * b


def power(base: Value, exponent: Value) -> Value:
    """A negative exponent gives zero, unless the base is 1 or -1."""
    fn = base.fn
    base, exponent = aligned(base, exponent)
    result, square = fn.variable(base.like(1).splat(base.lanes)), fn.variable(base)
    remaining = fn.variable(_as_unsigned(select(exponent < 0, exponent & 1, exponent)))
    with fn.repeat() as leave_if:
        bits, factor, product = remaining.get(), square.get(), result.get()
        leave_if(~any_lane(bits.ne(0)))
        result.set(select((bits & 1).ne(0), product * factor, product))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return select((exponent < 0) & abs(base).ne(1), 0, result.get()) if _is_signed(base) else result.get()


def _zero_if_wide(bits: int, amount: Value, shifted: Value) -> Value:
    known = _known_bits(amount)
    if known is None:
        return select(_as_unsigned(amount) < bits, shifted, 0)
    return shifted if known < bits else shifted.like(0)


def shift_left(bits: int, x: Value, amount: Value) -> Value:
    return _zero_if_wide(bits, amount, x << amount)


def shift_right_logical(bits: int, x: Value, amount: Value) -> Value:
    return _zero_if_wide(bits, amount, _low_bits(bits, x) >> _as_unsigned(amount)).bitcast(x.dtype)


def shift_right_arithmetic(bits: int, x: Value, amount: Value) -> Value:
    signed, spare, known = x.bitcast(dtypes.signed(x.dtype.bits)), x.dtype.bits - bits, _known_bits(amount)
    if spare:
        signed = signed << spare >> spare
    if known is not None:
        return (signed >> min(known, bits - 1)).bitcast(x.dtype)
    return (signed >> intrinsic("umin", amount, bits - 1).bitcast(signed.dtype)).bitcast(x.dtype)


def leading_zeros(bits: int, x: Value) -> Value:
    name, zero_is_poison = f"llvm.ctlz.{type_suffix(x.dtype, x.lanes)}", x.fn.constant(PRED, False)
    count = x.fn.call(name, x.dtype, _low_bits(bits, x), zero_is_poison, lanes=x.lanes, pure=True)
    return count - (x.dtype.bits - bits)


def population(bits: int, x: Value) -> Value:
    return intrinsic("ctpop", _low_bits(bits, x)).bitcast(x.dtype)


def multiply_high(bits: int, a: Value, b: Value) -> Value:
    dtype = a.dtype
    if bits < 64:
        double = (dtypes.signed if _is_signed(a) else dtypes.unsigned)(2 * dtype.bits)
        return ((a.to(double) * b.to(double)) >> bits).to(dtype)
    if max(a.lanes, b.lanes) > 1:
        high = _multiply_high_by_halves(_as_unsigned(a), _as_unsigned(b)).bitcast(dtype)
        return high - ((a >> 63) & b) - ((b >> 63) & a) if _is_signed(a) else high

    def step(text: str) -> Value:  # no element type has 128 bits, so only the last step has the type that it claims
        return a.fn.pure(dtype, 1, text, a, b)

    x, y = (step(f"{'sext' if _is_signed(a) else 'zext'} {operand} to i128").ref for operand in (a, b))
    high = step(f"lshr i128 {step(f'mul i128 {x}, {y}').ref}, 64")
    return step(f"trunc i128 {high.ref} to i64")


def _multiply_high_by_halves(a: Value, b: Value) -> Value:
    """Of u64s. Vectors only have products of 32 bits by 32."""
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & _LOW_HALF) for x in (a, b))
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & _LOW_HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)
