"""Random numbers, as integer arithmetic. The bits, and their order in the result, are XLA's."""

import math
from collections.abc import Sequence

import ml_dtypes

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Builder, DType, Instr, dtypes, ops
from thunkwright.ir.arrays import Array, arrays, pack, positions, stack, where
from thunkwright.ir.dtypes import F32, S32, U32, U64
from thunkwright.ir.ops import Dims

# The constants of both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

_RNG_KEY = 0x243F6A8885A308D3  # any will do: each `rng` takes counters of its own


def threefry(key: Sequence[Array], counter: Sequence[Array]) -> list[Array]:
    """Threefry-2x32 with 20 rounds."""
    keys = [*key, key[0] ^ key[1] ^ _THREEFRY_PARITY]
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> 32 - distance)) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def philox(key: Sequence[Array], counter: Sequence[Array]) -> list[Array]:
    """Philox-4x32 with 10 rounds."""
    x = list(counter)
    for turn in range(10):
        keys = [k + turn * step % 2**32 for k, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
        low0, high0 = _halves(x[0].to(U64) * _PHILOX_MULTIPLIERS[0])
        low1, high1 = _halves(x[2].to(U64) * _PHILOX_MULTIPLIERS[1])
        x = [high1 ^ x[1] ^ keys[0], low1, high0 ^ x[3] ^ keys[1], low0]
    return x


def _halves(x: Array) -> list[Array]:
    return [x.to(U32), (x >> 32).to(U32)]


def _joined(low: Array, high: Array) -> Array:
    return low.to(U64) | (high.to(U64) << 32)


def _threefry_bits(key: Array, counter: Array, dims: Dims, word: DType) -> tuple[Array, Array]:
    """Returns the words and the next counter."""
    if word is U64:
        pair = threefry(_halves(key), _halves(positions(key.b, dims, U64) + counter))
        return _joined(*pair), counter + math.prod(dims)
    # A counter gives two words, which are neighbours along the first even dimension, or else the longest.
    full = dims or (1,)
    axis = next((d for d, size in enumerate(full) if size % 2 == 0), full.index(max(full)))
    half = (*full[:axis], (full[axis] + 1) // 2, *full[axis + 1 :])
    pair = threefry(_halves(key), _halves(positions(key.b, half, U64) + counter))
    words = stack(pair, axis + 1).reshape((*half[:axis], 2 * half[axis], *half[axis + 1 :]))
    return words.crop(full).reshape(dims), counter + math.prod(half)


def _add_wide(low: Array, high: Array, amount: Array | int) -> list[Array]:
    total = low + amount
    return [total, high + (total < low).to(U64)]


def _philox_blocks(size: int, word: DType) -> int:
    return -(-size * word.bits // 128)


def _philox_bits(key: Array, low: Array, high: Array, dims: Dims, word: DType) -> Array:
    size = math.prod(dims)
    counters = _add_wide(low, high, positions(key.b, (_philox_blocks(size, word),), U64))
    words = philox(_halves(key), [half for counter in counters for half in _halves(counter)])
    if word is U64:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    return stack(words, 1).flatten()[:size].reshape(dims)


def expand_bit_generator(b: Builder, instr: Instr) -> Instr:
    assert isinstance(instr.op, ops.RngBitGenerator)
    state, result = Array(b, instr.operands[0]), instr.shape.elements[1]
    if state.dtype is not U64 or state.dims not in ((2,), (3,)):
        raise UnsupportedError(f"rng-bit-generator needs a state of u64[2] or u64[3], not {state.shape}")
    if not result.dtype.is_integer and not result.dtype.is_float:
        raise UnsupportedError(f"rng-bit-generator cannot make {result}", remedy="ask for integers and convert them")
    key, word = state[0], U64 if result.dtype.bits == 64 else U32
    if instr.op.algorithm == "rng_three_fry":
        words, counter = _threefry_bits(key, state[1], result.dims, word)
        counters = [counter, *(state[i] for i in range(2, state.dims[0]))]
    else:
        low, high = state[1], state[2] if state.dims == (3,) else key
        words = _philox_bits(key, low, high, result.dims, word)
        counters = _add_wide(low, high, _philox_blocks(result.size, word))[: state.dims[0] - 1]
    bits = words.to(dtypes.unsigned(result.dtype.bits)).view(result.dtype)
    return pack(b, [stack([key, *counters], 0), bits])


def expand_rng(b: Builder, instr: Instr) -> Instr:
    """Philox, on counters drawn from the executable's state."""
    assert isinstance(instr.op, ops.Rng)
    dtype, dims = instr.shape.dtype, instr.shape.dims
    normal = instr.op.distribution == "rng_normal"
    if dtype.is_complex or (normal and not dtype.is_float):
        raise UnsupportedError(f"rng cannot draw {dtype} from {instr.op.distribution}")
    wide = dtype if dtype.bits >= 32 else F32 if dtype.is_float else S32
    word, drawn = dtypes.unsigned(wide.bits), (2, *dims) if normal else dims
    state = Array(b, b.add(ops.RngGetAndUpdateState(_philox_blocks(math.prod(drawn), word))))
    bits = _philox_bits(state.scalar(_RNG_KEY), state[0], state[1], drawn, word)
    first, second = (x.to(wide) for x in arrays(b, instr.operands))
    if dtype is dtypes.PRED:  # the upper bound cannot be one past true, so it is included
        second = second + 1
    if not dtype.is_float:
        span = (second.view(word) - first.view(word)).maximum(1)
        return (first + (bits % span).view(wide)).to(dtype).instr
    precision: int = ml_dtypes.finfo((wide if normal else dtype).numpy).nmant
    unit = (bits >> word.bits - precision).to(wide) * 2.0**-precision
    if normal:  # Box and Muller's transform
        radius = ((-unit[0] + 1).apply(ops.Log()) * -2).apply(ops.Sqrt())
        return (first + second * radius * (unit[1] * math.tau).apply(ops.Cos())).to(dtype).instr
    x = (first + (second - first) * unit).to(dtype)
    return where(x < second.to(dtype), x, first.to(dtype)).instr  # rounding may reach the excluded bound
