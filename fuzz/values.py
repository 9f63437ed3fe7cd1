"""Random arrays that favour the values at which compilers go wrong."""

import ml_dtypes
import numpy as np

from thunkwright.interpreter.numbers import convert, from_bits, integer_range, make_complex
from thunkwright.ir import DType, dtypes


def exact_limit(dtype: DType) -> int:
    """Every whole number up to this size is a value of `dtype`."""
    if dtype is dtypes.F8E8M0FNU:
        return 0
    info = ml_dtypes.finfo(dtype.real.numpy)
    return min(2 ** (info.nmant + 1), int(info.max))


def whole_numbers(rng: np.random.Generator, dtype: DType, dims: tuple[int, ...], bound: int) -> np.ndarray:
    parts = rng.integers(-bound, bound + 1, (2, *dims), np.int8).astype(np.float32)
    return convert(make_complex(*parts) if dtype.is_complex else parts[0], dtype)


def awkward(rng: np.random.Generator, dtype: DType, dims: tuple[int, ...], subnormals: bool) -> np.ndarray:
    """A mixture of ordinary values, edge cases and random bits."""
    if dtype is dtypes.PRED:
        return np.asarray(rng.random(dims) < 0.5)
    if dtype.is_complex:
        return make_complex(*(awkward(rng, dtype.real, dims, subnormals) for _ in range(2)))
    with np.errstate(all="ignore"):
        count = min(int(np.prod(dims)), 4093)  # a prime, so that a repeat never lines up with rows or tiles
        noise = from_bits(rng.integers(0, 2**64, count, np.uint64), dtype)
        if dtype.is_integer:
            lowest, highest = integer_range(dtype)
            edges = [lowest, lowest + 1, highest, highest - 1, -1, 0, 1, dtype.bits, dtype.bits - 1]
            special = from_bits(np.array([edge % 2**64 for edge in edges], np.uint64), dtype)
            ordinary = convert(rng.integers(-4, 12, count), dtype)
        else:
            info = ml_dtypes.finfo(dtype.numpy)
            edges = [np.nan, np.inf, 0, 0, 0.5, 1, 1.5, 2.5, 128, 2**31, 2**63, float(info.max)]
            edges += [float(info.tiny), float(info.smallest_subnormal)] if subnormals else []
            special = convert(np.array(edges + [-edge for edge in map(float, edges)]), dtype)
            ordinary = convert(rng.normal(0, 3, count), dtype)
            noise = noise if subnormals else convert(rng.normal(0, 1000, count), dtype)
        share, dice = rng.choice([0, 0.02, 0.3, 0.3]), rng.random(count)
        mixed = np.where(dice < share, special[rng.integers(0, len(special), count)], ordinary)
        return np.resize(np.where(dice > 1 - share, noise, mixed), dims)
