"""cuDNN's convolutions. A call's attributes always describe the forward convolution, even on a gradient."""

import re
from collections.abc import Callable

from thunkwright.errors import ShapeError
from thunkwright.ir import dtypes, ops
from thunkwright.ir.arrays import Array, where
from thunkwright.ir.ops import ConvLabels, Dims, WindowDim
from thunkwright.passes.expand.attributes import read_op
from thunkwright.passes.expand.vendor_calls.call import Config, LibraryCall, expands, largest_magnitude, product, scaled

_ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "kNone": lambda z, _: z,
    "kRelu": lambda z, _: z.maximum(0),
    "kRelu6": lambda z, _: z.maximum(0).minimum(6),
    "kElu": lambda z, _: where(z > 0, z, z.apply(ops.Expm1())),
    "kLeakyRelu": lambda z, slope: where(z > 0, z, z * slope),
    "kSigmoid": lambda z, _: z.apply(ops.Logistic()),
    "kTanh": lambda z, _: z.apply(ops.Tanh()),
}
_GRAPH_NODE = re.compile(r"(\d+):\[(\w+)\](\w+)\(([\d,]*)\)")
_GRAPH_BINARY = {
    "add": ops.Add(), "scale": ops.Multiply(), "invscale": ops.Divide(), "min": ops.Minimum(), "max": ops.Maximum(),
}  # fmt: skip
_FILTER_SHUFFLE = (3, 4, 5, 0, 2, 6, 1, 7)  # of [O/8, 4, 2, I/32, H, W, 8, 4]


def _config(call: LibraryCall) -> Config:
    return call.config.section("cudnn_conv_backend_config")


def _forward(call: LibraryCall) -> ops.Convolution:
    return read_op(ops.Convolution, call.instr.attributes)


def _dilated(extent: int, dilation: int) -> int:
    return (extent - 1) * dilation + 1


def _swapped(labels: Dims) -> Dims:
    return (labels[1], labels[0], *labels[2:])


def _reaching(w: WindowDim, extent: int, positions: int) -> WindowDim:
    """`w` with the high padding that makes it fit `positions` times."""
    needed = (positions - 1) * w.stride + _dilated(w.size, w.window_dilation)
    return w._replace(high=needed - w.low - _dilated(extent, w.base_dilation))


@expands("__cudnn$convBackwardInput")
def _backward_input(call: LibraryCall) -> list[Array]:
    (dy, w), forward, dims = call.operands, _forward(call), call.results[0].dims
    labels, groups = forward.dim_labels, forward.feature_group_count
    w = w.transpose(labels.kernel)
    outputs, inputs, *taps = w.dims
    w = w.reshape((groups, outputs // groups, inputs, *taps)).transpose((0, 2, 1, *range(3, w.rank + 1)))
    w = w.reshape((groups * inputs, outputs // groups, *taps))
    w = w.build(ops.Reverse(tuple(2 + d for d, f in enumerate(forward.window) if not f.reversed)))
    window = []
    for f, source, result in zip(forward.window, labels.output[2:], labels.input[2:], strict=True):
        low = _dilated(f.size, f.window_dilation) - 1 - f.low
        back = WindowDim(f.size, f.base_dilation, low, 0, f.stride, f.window_dilation)
        window.append(_reaching(back, dy.dims[source], dims[result]))
    op = ops.Convolution(ConvLabels(labels.output, tuple(range(w.rank)), labels.input), tuple(window), groups)
    return [scaled(product(op, dy, w), _config(call).number("conv_result_scale"))]


@expands("__cudnn$convBackwardFilter")
def _backward_filter(call: LibraryCall) -> list[Array]:
    (x, dy), forward = call.operands, _forward(call)
    labels = forward.dim_labels
    window = tuple(
        _reaching(WindowDim(dy.dims[taps], f.window_dilation, f.low, 0, f.base_dilation, f.stride), x.dims[d], f.size)
        for f, d, taps in zip(forward.window, labels.input[2:], labels.output[2:], strict=True)
    )
    swapped = ConvLabels(_swapped(labels.input), _swapped(labels.output), _swapped(labels.kernel))
    dw = product(ops.Convolution(swapped, window, batch_group_count=forward.feature_group_count), x, dy)
    flipped = tuple(d for f, d in zip(forward.window, labels.kernel[2:], strict=True) if f.reversed)
    return [scaled(dw.build(ops.Reverse(flipped)), _config(call).number("conv_result_scale"))]


@expands("__cudnn$convForward", "__cudnn$convBiasActivationForward")
def _convolution(call: LibraryCall) -> list[Array]:
    """activation(scale * conv(x, w) + side_scale * side + bias). Operands are x, w, [bias], [side]."""
    x, w, *rest = call.operands
    config, bias = _config(call), rest.pop(0) if rest else None
    if (mode := config.text("activation_mode", "kNone")) not in _ACTIVATIONS:
        raise call.refusal(f"activation {mode}")
    if config.number("reordered_int8_nchw_vect"):
        shuffled = w.reshape(_filter_blocks(w)[d] for d in _FILTER_SHUFFLE)
        w = shuffled.transpose(map(_FILTER_SHUFFLE.index, range(8))).reshape(w.dims)
        bias = bias and bias.reshape((bias.dims[0] // 32, 2, 4, 4)).transpose((0, 2, 1, 3)).flatten()
    labels = call.instr.attributes["dim_labels"]
    x_labels, w_labels, z_labels = re.split("_|->", labels)
    op = read_op(ops.Convolution, {**call.instr.attributes, "dim_labels": labels.replace("?", "")})
    z = product(op, _unvectorised(x, x_labels, "f"), _unvectorised(w, w_labels, "i"))
    if z.dtype.is_integer and call.results[0].dtype is not dtypes.S32:
        z = z.to(dtypes.F32)
    z = scaled(z, config.number("conv_result_scale"))
    for side in rest:
        z = z + scaled(_unvectorised(side, z_labels, "f").to(z.dtype), config.number("side_input_scale"))
    if bias is not None:
        z = z + bias.to(z.dtype).broadcast(z.dims, [op.dim_labels.output[1]])
    z = _ACTIVATIONS[mode](z, config.number("leakyrelu_alpha"))
    if "?" in z_labels:
        order = _vector_order(z_labels, "f")
        z = z.reshape(call.results[0].dims[d] for d in order).transpose(map(order.index, range(len(order))))
    return [z]


def _vector_order(labels: str, feature: str) -> list[int]:
    return [labels.index(label) for label in labels.replace("?", "").replace(feature, feature + "?")]


def _unvectorised(x: Array, labels: str, feature: str) -> Array:
    """The int8 kernels split the features, and label the inner part `?`."""
    if "?" not in labels:
        return x
    width = x.dims[labels.index("?")]
    dims = [n * width if label == feature else n for n, label in zip(x.dims, labels, strict=True) if label != "?"]
    return x.transpose(_vector_order(labels, feature)).reshape(dims)


@expands("__cudnn$convForwardGraph")
def _graph(call: LibraryCall) -> list[Array]:
    """A node is `id:[type]name(ids)`. A binary node that names one input takes the next operand as its other."""
    x, w, *extras = call.operands
    nodes: dict[str, Array] = {}
    results, peaks = [], []
    for node in filter(None, _config(call).text("serialized_graph").split(";")):
        if not (match := _GRAPH_NODE.fullmatch(node)):
            raise ShapeError(f"{node} is not a node of a graph")
        name, inputs = match[3], [nodes[key] for key in match[4].split(",") if key]
        if name == "conv":
            value = product(_forward(call), x, w)
        elif name in _GRAPH_BINARY:
            other = inputs[1] if len(inputs) > 1 else extras.pop(0).to(inputs[0].dtype)
            value = inputs[0].apply(_GRAPH_BINARY[name], other.reshape(()) if other.shape.size == 1 else other)
        elif name == "relu":
            value = inputs[0].maximum(0)
        elif name == "amax":
            peaks.append(largest_magnitude(inputs[0]))
            continue
        else:
            raise call.refusal(f"a graph node {name}")
        nodes[match[1]], results = value, [value]
    return [results[0], *peaks]


def _filter_blocks(w: Array) -> Dims:
    outputs, inputs, height, width, _ = w.dims
    return (outputs // 8, 4, 2, inputs, height, width, 8, 4)


@expands("__cudnn$convReorderFilter", "__cudnn$convReorderFilterAndBias")
def _reorder(call: LibraryCall) -> list[Array]:
    w, *biases = call.operands
    shuffled = [bias.reshape((bias.dims[0] // 32, 4, 2, 4)).transpose((0, 2, 1, 3)).flatten() for bias in biases]
    return [w.reshape(_filter_blocks(w)).transpose(_FILTER_SHUFFLE).reshape(w.dims), *shuffled]
