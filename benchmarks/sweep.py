"""Looks for cliffs: single ops over sizes, ranks, transposes and types, each beside its floor and XLA.

python -m benchmarks.sweep [dot convolution reduce transpose gather scatter] [--all]
"""

import argparse
import functools
import itertools
import os
import sys
from collections.abc import Iterator

os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", THUNKWRIGHT_CACHE="off")

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from benchmarks import timing
from benchmarks.programs import Program, labels, noise

Point = tuple[str, Program]
FAR_OFF = 8  # times the floor
OTHER_TYPES = np.float64, ml_dtypes.bfloat16, np.int8


def _array(dims, dtype=np.float32) -> np.ndarray:
    return noise(*dims, dtype=dtype, spread=3 if np.dtype(dtype).kind == "i" else 1)


def dot() -> Iterator[Point]:
    sizes = [(1, 1, 2000, 2000), (1, 2, 1000, 2000), (1, 7, 1000, 1000), (1, 20_000, 3, 3), (1, 5, 100_000, 5)]
    sizes += [(1, 20_000, 60, 2), (1, 700, 3, 700), (1, 257, 257, 257), (1, 30, 20_000, 30), (5000, 4, 4, 4)]
    sizes += [(1000, 13, 13, 13), (500, 1, 40, 40), (40, 50, 70, 30)]
    specs = ["bmk,bkn->bmn", "bmk,bnk->bmn", "bkm,bkn->bmn"]
    typed = itertools.product([sizes[0], sizes[2], sizes[7]], specs[:2], OTHER_TYPES)
    for size, spec, dtype in [*itertools.product(sizes, specs, [np.float32]), *typed]:
        extents = dict(zip("bmkn", size, strict=True))
        operands = tuple(_array([extents[letter] for letter in side], dtype) for side in spec[:7].split(","))
        yield f"{spec} {size} {np.dtype(dtype)}", (functools.partial(jnp.einsum, spec), operands)


def convolution() -> Iterator[Point]:
    cases = [(3, 16, 3, 1, 1), (32, 32, 3, 2, 1), (64, 1, 3, 1, 1), (1, 1, 7, 1, 1), (48, 48, 3, 1, 48)]
    cases += [(32, 32, 3, 2, 32), (32, 64, 3, 1, 8), (20, 40, 1, 1, 1)]
    for case, channels_last, extents in itertools.product(cases, (True, False), [(5000,), (70, 70), (17, 17, 17)]):
        inputs, outputs, taps, stride, groups = case
        spatial = "XYZ"[: len(extents)]
        image = f"N{spatial}C" if channels_last else f"NC{spatial}"
        x = _array((4, *extents, inputs) if channels_last else (4, inputs, *extents))
        function = functools.partial(
            lax.conv_general_dilated,
            window_strides=[stride] * len(extents),
            padding="SAME",
            dimension_numbers=(image, f"{spatial}IO", image),
            feature_group_count=groups,
        )
        yield f"{image} {case}", (function, (x, _array((*[taps] * len(extents), inputs // groups, outputs))))


def reduce() -> Iterator[Point]:
    cases = [((1_000_003,), 0), ((300_000, 3), 0), ((300_000, 3), 1), ((3, 300_000), 0), ((3, 300_000), 1)]
    cases += [((50_000, 21), 1), ((1001, 1001), 0), ((100, 100, 100), 1), ((100, 100, 100), (0, 2)), ((9000, 9, 9), 1)]
    typed = itertools.product([cases[0], cases[5], cases[6]], [jnp.sum], OTHER_TYPES)
    for (dims, axis), op, dtype in [*itertools.product(cases, [jnp.sum, jnp.max, jnp.argmax], [np.float32]), *typed]:
        if op is not jnp.argmax or isinstance(axis, int):
            program = functools.partial(op, axis=axis), (_array(dims, dtype),)
            yield f"{op.__name__} {dims} over {axis} {np.dtype(dtype)}", program


def transpose() -> Iterator[Point]:
    cases = [((1024, 1024), (1, 0)), ((1001, 999), (1, 0)), ((300_000, 3), (1, 0)), ((3, 300_000), (1, 0))]
    cases += [((7, 100_000), (1, 0)), ((100_000, 7), (1, 0)), ((100, 100, 100), (2, 1, 0)), ((30_000, 5, 5), (0, 2, 1))]
    cases += [((500, 500, 3), (1, 0, 2)), ((10,) * 6, (4, 2, 5, 0, 3, 1))]
    for (dims, order), dtype in [*itertools.product(cases, [np.float32]), *itertools.product(cases[:4], OTHER_TYPES)]:
        yield (
            f"{dims} to {order} {np.dtype(dtype)}",
            (functools.partial(jnp.transpose, axes=order), (_array(dims, dtype),)),
        )


_TABLES = [((100_000,), 0), ((50_000, 3), 0), ((10_000, 100), 0), ((100, 10_000), 1), ((30, 1000, 30), 1), ((50,), 0)]


def _picks(dims, axis) -> np.ndarray:
    return labels(dims[axis], 600_000 * dims[axis] // int(np.prod(dims)))


def gather() -> Iterator[Point]:
    for (dims, axis), dtype in itertools.product(_TABLES, [np.float32, np.float64, np.int8]):
        program = functools.partial(jnp.take, axis=axis), (_array(dims, dtype), _picks(dims, axis))
        yield f"{dims} along {axis} {np.dtype(dtype)}", program


def scatter() -> Iterator[Point]:
    for (dims, axis), how in itertools.product(_TABLES, ["add", "max"]):
        picks = _picks(dims, axis)

        def update(x, picks, updates, axis=axis, how=how):
            return getattr(x.at[(*[slice(None)] * axis, picks)], how)(updates)

        updates = _array((*dims[:axis], len(picks), *dims[axis + 1 :]))
        yield f"{how} {dims} along {axis}", (update, (_array(dims), picks, updates))


def main() -> int:
    families = {family.__name__: family for family in (dot, convolution, reduce, transpose, gather, scatter)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="the ops to sweep")
    parser.add_argument("--all", action="store_true", help="print every point, not only those that are flagged")
    options = parser.parse_args()
    count = far_off = behind = 0
    for family in options.only or families:
        for name, program in families[family]():
            contest = timing.prepare(*program)
            ours, xla = timing.median_times([contest.ours, contest.xla], rounds=1, seconds=0.01)
            ratio = ours / timing.floor_seconds(contest)
            count, far_off, behind = count + 1, far_off + (ratio > FAR_OFF), behind + (xla < 0.8 * ours)
            if options.all or ratio > FAR_OFF or xla < 0.8 * ours:
                print(
                    f"{family} {name:52}{ours * 1e3:9.3f} ms {ratio:6.1f}x the floor {xla / ours:7.2f}x XLA", flush=True
                )
    print(f"{count} points: {far_off} over {FAR_OFF}x their floor, {behind} under 0.8x XLA's speed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
