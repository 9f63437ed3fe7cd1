"""Matrix products and solves of cuBLAS, cuBLASLt and cuSOLVER."""

import math
from collections.abc import Callable

from thunkwright.ir import Layout, Shape, ops
from thunkwright.ir.arrays import Array
from thunkwright.ir.dtypes import F32
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands, largest_magnitude, product, scaled


def _gelu(z: Array) -> Array:
    return z * ((((z + z * z * z * 0.044715) * math.sqrt(2 / math.pi)).apply(ops.Tanh()) + 1) * 0.5)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "": lambda z: z,
    "DEFAULT": lambda z: z,
    "RELU": lambda z: z.maximum(0),
    "GELU": _gelu,
    "SILU": lambda z: z * z.apply(ops.Logistic()),
}


@expands("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8")
def _matmul(call: LibraryCall) -> list[Array]:
    """z = alpha * a.b + beta * c + bias. Operands are a, b, [c], [a_scale, b_scale], [bias], [d_scale]."""
    config, result = call.config.section("gemm_backend_config"), call.results[0]
    epilogue = config.text("epilogue", "DEFAULT")
    activation = epilogue.removeprefix("BIAS").removesuffix("_AUX").strip("_")
    if activation not in _ACTIVATIONS:
        raise call.refusal(f"epilogue {epilogue}")
    a, b, *rest = call.operands
    c = rest.pop(0) if config.number("beta") else None
    z = product(config.dot("dot_dimension_numbers"), a, b).reshape(result.dims)
    z = z.to(F32) if z.dtype.is_integer and result.dtype.is_float else z
    is_f8 = call.target.endswith("$f8")
    if is_f8:
        z = z * (rest.pop(0).reshape(()) * rest.pop(0).reshape(()))
    z = scaled(z, complex(config.number("alpha_real"), config.number("alpha_imag")))
    if c is not None:
        z = z + scaled(c.to(z.dtype), config.number("beta"))
    if epilogue.startswith("BIAS"):
        z = z + _along_rows(rest.pop(0).to(z.dtype), result)
    d = _ACTIVATIONS[activation](z)
    extras = [z] if epilogue.endswith("_AUX") else [largest_magnitude(d)] if config.number("damax_output") else []
    if is_f8 and rest:
        d = d * rest.pop(0).reshape(())
    if rest and call.target != "__cublas$gemm":  # which may have a `c` that a beta of 0 ignores
        raise call.refusal(f"{len(call.operands)} operands for epilogue {epilogue}")
    return [d, *extras]


def _along_rows(bias: Array, result: Shape) -> Array:
    """The bias runs along the dimensions that are last in memory."""
    order = list((result.layout or Layout.row_major(result.rank)).minor_to_major)
    count = next(
        (n for n in range(result.rank) if math.prod(result.dims[d] for d in order[:n]) == bias.shape.size), None
    )
    minor = order[:count][::-1]
    return bias.reshape(result.dims[d] for d in minor).broadcast(result.dims, minor)


@expands("__cudnn$blockScaledDot", "__op$block_scaled_dot")
def _block_scaled_dot(call: LibraryCall) -> list[Array]:
    """Both sides contract their last dimension, which has one scale for each block. A last operand scales it all."""
    a, b, a_scale, b_scale, *overall = (x.to(F32) for x in call.operands)

    def dequantised(x: Array, scale: Array) -> Array:
        block = x.dims[-1] // scale.dims[-1]
        if call.target.startswith("__cudnn"):  # its scales lie in tiles of 128 rows by 4 blocks, padded to fit
            rows, blocks = scale.dims[-2:]
            tiles = scale.reshape((math.prod(scale.dims[:-2]), rows // 128, blocks // 4, 32, 4, 4))
            scale = tiles.transpose((0, 1, 4, 3, 2, 5)).reshape(scale.dims)
            block = int(call.config.section("block_scaled_dot_backend_config").number("block_size")) or block
            scale = scale.crop((*x.dims[:-1], x.dims[-1] // block))
        return x * scale.broadcast((*scale.dims, block), range(scale.rank)).reshape(x.dims)

    batch, last = tuple(range(a.rank - 2)), (a.rank - 1,)
    d = dequantised(a, a_scale).build(ops.Dot(last, last, batch, batch), dequantised(b, b_scale))
    return [d * overall[0].reshape(()) if overall else d]


@expands("__cublas$triangularSolve")
def _triangular_solve(call: LibraryCall) -> list[Array]:
    a, b = call.operands
    config = call.config
    left_side, lower, unit_diagonal = (bool(config.number(key)) for key in ("left_side", "lower", "unit_diagonal"))
    return [
        a.build(ops.TriangularSolve(left_side, lower, unit_diagonal, config.text("transpose_a", "NO_TRANSPOSE")), b)
    ]


@expands("__cusolver$cholesky")
def _cholesky(call: LibraryCall) -> list[Array]:
    """Its status stays 0. XLA only uses that to turn a failure into NaN, which `cholesky` does itself."""
    (a,) = call.operands
    return [a.build(ops.Cholesky(bool(call.config.number("lower"))))]
