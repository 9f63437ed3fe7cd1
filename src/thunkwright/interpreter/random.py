"""Rules for random bits: Threefry-2x32 and Philox-4x32 (Salmon et al., 2011), laid out as XLA lays them out."""

import math

import numpy as np

from thunkwright.interpreter.devices import current_number
from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.numbers import Array, from_bits
from thunkwright.ir import Shape, ops

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_LOW_32 = 0xFFFFFFFF


def _words(value: int) -> list[int]:
    return [value % 2**64, (value >> 64) % 2**64]


@rule(ops.RngGetAndUpdateState)
def _get_and_update_state(op: ops.RngGetAndUpdateState, step: Step) -> Array:
    return np.array(_words(step.machine.advance_rng(current_number(), op.delta)), np.uint64)


@rule(ops.RngBitGenerator)
def _bit_generator(op: ops.RngBitGenerator, step: Step, state: Array) -> Value:
    shape = step.shape.elements[1]
    key, *rest = words = state.tolist()
    if op.algorithm == "rng_three_fry":
        bits, used = _threefry_bits(key, rest[0], shape)
        words[1] = (rest[0] + used) % 2**64
    else:
        counter = rest[0] | (rest[1] if len(rest) > 1 else key) << 64
        bits, used = _philox_bits(key, counter, shape)
        words[1:3] = _words(counter + used)[: len(rest)]
    return np.array(words, np.uint64), from_bits(bits, shape.dtype).reshape(shape.dims)


def _threefry_bits(key: int, counter: int, shape: Shape) -> tuple[Array, int]:
    if shape.dtype.bits == 64:
        low, high = _threefry(key, np.arange(shape.size, dtype=np.uint64) + counter)
        return low | high.astype(np.uint64) << 32, shape.size
    # Each counter gives two neighbours along one dimension: the first even one, or else the longest.
    dims = list(shape.dims or (1,))
    axis = next((d for d, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    before, pairs, after = math.prod(dims[:axis]), (dims[axis] + 1) // 2, math.prod(dims[axis + 1 :])
    counters = np.arange(before * pairs * after, dtype=np.uint64).reshape(before, pairs, after) + counter
    return np.stack(_threefry(key, counters), 2).reshape(before, 2 * pairs, after)[:, : dims[axis]], counters.size


def _threefry(key: int, counters: Array) -> tuple[Array, Array]:
    keys = [key & _LOW_32, key >> 32, (key ^ key >> 32 ^ 0x1BD11BDA) & _LOW_32]
    a: Array = counters.astype(np.uint32) + keys[0]
    b: Array = (counters >> 32).astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << distance | b >> (32 - distance))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _philox_bits(key: int, counter: int, shape: Shape) -> tuple[Array, int]:
    wide = shape.dtype.bits == 64
    blocks = -(-shape.size // (2 if wide else 4))
    first_low, first_high = _words(counter)
    low = np.arange(blocks, dtype=np.uint64) + first_low
    high = (low < first_low).astype(np.uint64) + first_high
    a, b, c, d = low & _LOW_32, low >> 32, high & _LOW_32, high >> 32
    for number in range(10):
        key_low, key_high = (key + number * 0x9E3779B9) & _LOW_32, ((key >> 32) + number * 0xBB67AE85) & _LOW_32
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = from_c >> 32 ^ b ^ key_low, from_c & _LOW_32, from_a >> 32 ^ d ^ key_high, from_a & _LOW_32
    words = np.stack([a, b, c, d], 1).astype(np.uint32).reshape(-1)
    return (words.view(np.uint64) if wide else words)[: shape.size], blocks
