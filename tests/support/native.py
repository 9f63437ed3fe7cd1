"""JAX functions as HLO, and native code beside the interpreter."""

import jax
import numpy as np

import thunkwright as tw
from thunkwright.thunks.tree import Copy, Launch


def whole_numbers(*dims, dtype=np.float32, seed=0):
    """Sums of these are exact in any order."""
    draw = np.random.default_rng([seed, *dims]).integers
    values = draw(-3, 4, dims) + (1j * draw(-3, 4, dims) if np.dtype(dtype).kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def as_hlo(function, *arguments):
    with jax.enable_x64(any(x.real.dtype.itemsize == 8 for x in arguments)):
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)


def agrees(program, *arguments, tolerance=0, **options):
    """Compiles a function or HLO text, compares it with the interpreter, and returns the executable."""
    text = program if isinstance(program, str) else as_hlo(program, *arguments)
    expected = jax.tree.leaves(tw.compile(text, backend="interpreter")(*arguments))
    executable = tw.compile(text, **options)
    for got, wanted in zip(jax.tree.leaves(executable(*(x.copy() for x in arguments))), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), rtol=tolerance, atol=tolerance)
    return executable


def launches(executable):
    return [thunk for thunk in executable.thunks.walk() if isinstance(thunk, Launch)]


def copies(thunk):
    return [inner for inner in thunk.walk() if isinstance(inner, Copy)]
