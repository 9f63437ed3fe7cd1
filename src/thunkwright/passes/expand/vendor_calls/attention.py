"""cuDNN's attention and layer norm, forward and backward."""

import math
from collections.abc import Sequence

from thunkwright.ir import Shape, ops
from thunkwright.ir.arrays import Array, stack, where
from thunkwright.ir.dtypes import F32, F64, PRED, U32, U64
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands, largest_magnitude

_FORWARD = [f"__cudnn$fmha{bias}Softmax{dropout}" for bias in ("", "ScaleBias") for dropout in ("", "Dropout")]
_MARK = 0b1111  # the bits of each saved log-sum that say which dropout mask the forward call drew


def _transposed(x: Array) -> Array:
    return x.transpose((0, 1, 3, 2))


def _along_keys(figure: Array, like: Array) -> Array:
    return figure.broadcast(like.dims, (0, 1, 2))


class _Attention:
    """One call's settings. Arrays are f32 and ordered [batch, head, position, ...]."""

    def __init__(self, call: LibraryCall) -> None:
        self.call = call
        self.config = config = call.config.section("cudnn_fmha_backend_config")
        self.mask = config.text("mask_type", "NO_MASK")
        if self.mask not in ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL"):
            raise call.refusal(f"mask {self.mask}")
        if config.number("max_seg_per_batch") > 1 or config.number("is_paged_attention") or call.instr.op.called:
            raise call.refusal("packed sequences, paging or a score function")
        dot = config.dot(f"bmm{'2_grad_gemm2' if 'Backward' in call.target else '1'}_dot_dimension_numbers")
        self.order = (*dot.rhs_batch_dims, *dot.rhs_free(4), *dot.rhs_contracting_dims)
        self.heads = call.operands[0].dims[self.order[1]]

    def ordered(self, x: Array) -> Array:
        """A head of keys or values may serve several heads of queries."""
        x = x.to(F32).transpose(self.order)
        batch, heads, *rest = x.dims
        return x.broadcast((batch, heads, self.heads // heads, *rest), (0, 1, 3, 4)).reshape((batch, self.heads, *rest))

    def scores(self, q: Array, k: Array, bias: Array | None, lengths: Sequence[Array]) -> tuple[Array, Array]:
        """The scores, which are -inf where masked, and where they are not."""
        s = (q @ _transposed(k)) * self.config.number("fmha_scale")
        if bias is not None:
            s = s + bias.to(F32).stretch(s.dims)
        query, key = s.iota(2), s.iota(3)
        seen = key <= query if "CAUSAL" in self.mask else s.like(s.scalar(True, PRED))
        if window := int(self.config.number("sliding_window_length")):
            seen = seen & (key <= query) & (key > query - window)
        if "PADDING" in self.mask or lengths:
            queries, keys = (length.flatten().broadcast(s.dims, [0]) for length in lengths)
            seen = seen & (query < queries) & (key < keys)
        return where(seen, s, -math.inf), seen

    @property
    def _rate(self) -> float:
        return self.config.number("dropout_rate") if "Dropout" in self.call.target else 0

    def _marked(self, log_sum: Array) -> Array:
        """With fresh random numbers as its last bits, from which both this call and the backward one get the mask."""
        if not self._rate:
            return log_sum
        bounds = [log_sum.scalar(bound, U32) for bound in (0, _MARK + 1)]
        mark = bounds[0].build(ops.Rng("rng_uniform"), bounds[1], shape=Shape(U32, log_sum.dims))
        return where(log_sum.apply(ops.IsFinite()), (log_sum.view(U32) & 2**32 - 1 - _MARK | mark).view(F32), log_sum)

    def _random_bits(self, stream: Array, shape: Shape) -> Array:
        seed = stream.scalar(int(self.config.text("seed", "0")) % 2**63)
        state = stack([seed, stream.scalar(0), stream], 0)
        return state.build(ops.RngBitGenerator("rng_philox"), shape=Shape.tuple_of([state.shape, shape])).unpack()[1]

    def dropped(self, x: Array, log_sum: Array) -> Array:
        if not self._rate:
            return x
        marks = (log_sum.flatten().view(U32) & _MARK).to(U64)
        digest = ((marks + 1) * self._random_bits(marks.scalar(0), marks.shape)).sum([0])
        bits = self._random_bits(digest, Shape(U32, x.dims))
        return where(bits.to(F32) >= self._rate * 2**32, x / (1 - self._rate), 0)

    def forward(self, q: Array, k: Array, v: Array, bias: Array | None, lengths: Sequence[Array]) -> list[Array]:
        """The output, the log of each row's sum, and the weights."""
        s, seen = self.scores(q, k, bias, lengths)
        peak = s.reduce(ops.Maximum(), -math.inf, [3])
        e = where(seen, (s - _along_keys(peak, s)).apply(ops.Exp()), 0)
        total = e.sum([3])
        p = where(seen, e / _along_keys(total, e), 0)
        log_sum = self._marked(peak + total.apply(ops.Log()))
        return [self.dropped(p, log_sum) @ v, log_sum, p]

    def backward(
        self, saved: Sequence[Array], log_sum: Array, bias: Array | None, lengths: Sequence[Array]
    ) -> list[Array]:
        """From q, k, v, o and do to the gradients of q, k, v and the scores."""
        q, k, v, o, do = saved
        s, seen = self.scores(q, k, bias, lengths)
        p = where(seen, (s - _along_keys(log_sum.reshape(s.dims[:3]), s)).apply(ops.Exp()), 0)
        ds = p * (self.dropped(do @ _transposed(v), log_sum) - _along_keys((do * o).sum([3]), s))
        scale = self.config.number("fmha_scale")
        dk, dv = (_transposed(ds) @ q) * scale, _transposed(self.dropped(p, log_sum)) @ do
        groups = (dk.dims[0], self.call.results[1].dims[1], self.heads // self.call.results[1].dims[1])
        return [(ds @ k) * scale, *(x.reshape(groups + x.dims[2:]).sum([2]) for x in (dk, dv)), ds]


@expands(*_FORWARD)
def _forward(call: LibraryCall) -> list[Array]:
    attention, rest = _Attention(call), call.operands[3:]
    q, k, v = map(attention.ordered, call.operands[:3])
    o, log_sum, _ = attention.forward(q, k, v, rest.pop(0) if "Bias" in call.target else None, rest)
    return [o, *(log_sum for shape in call.results[1:] if shape.dtype is F32)]


@expands(*(f"{target}Backward" for target in _FORWARD))
def _backward(call: LibraryCall) -> list[Array]:
    attention = _Attention(call)
    q, k, v, log_sum, do, *rest = call.operands
    bias = rest.pop(0) if "Bias" in call.target else None
    o, *lengths = rest
    *gradients, ds = attention.backward([*map(attention.ordered, (q, k, v, o, do))], log_sum, bias, lengths)
    if bias is not None and len(call.results) == 5:
        gradients.append(ds.sum(d for d in range(4) if bias.dims[d] == 1).reshape(bias.dims))
    return gradients


@expands("__cudnn$fmhaSoftmaxF8")
def _forward_f8(call: LibraryCall) -> list[Array]:
    """The weights stay in f32, where cuDNN rounds them to f8."""
    attention, scales = _Attention(call), [x.reshape(()) for x in call.operands[3:]]
    q, k, v = (attention.ordered(x) * scale for x, scale in zip(call.operands[:3], scales, strict=False))
    descale_p, scale_p, scale_o = scales[3:]
    o, log_sum, p = attention.forward(q, k, v, None, [])
    o = o * (descale_p * scale_p)
    return [o * scale_o, largest_magnitude(p), largest_magnitude(o), log_sum][: len(call.results) - 1]


@expands("__cudnn$fmhaSoftmaxBackwardF8")
def _backward_f8(call: LibraryCall) -> list[Array]:
    attention, scales = _Attention(call), [x.reshape(()) for x in call.operands[6:]]
    saved = [attention.ordered(x) * scale for x, scale in zip(call.operands[:5], scales, strict=False)]
    descale_p, descale_ds, scale_p, *result_scales, scale_ds = scales[5:]
    dq, dk, dv, ds = attention.backward(saved, call.operands[5], None, [])
    gradients = [dq * (descale_ds * scale_ds), dk * (descale_ds * scale_ds), dv * (descale_p * scale_p)]
    peaks = map(largest_magnitude, [*gradients, ds * attention.config.number("fmha_scale")])
    return [*(x * scale for x, scale in zip(gradients, result_scales, strict=True)), *peaks]


@expands("__cudnn$norm")
def _layer_norm(call: LibraryCall) -> list[Array]:
    """Normalises the rows of x[rows, n, 1, 1]."""
    config, dims = call.config.section("cudnn_norm_backend_config"), call.operands[0].dims
    kind, wide = config.text("kind", "LAYER_FWD_INFER"), F64 if call.operands[0].dtype is F64 else F32
    x, scale, *rest = (operand.to(wide) for operand in call.operands)

    def mean(y: Array) -> Array:
        return (y.sum([1, 2, 3]) / math.prod(dims[1:])).reshape((dims[0], 1, 1, 1))

    if kind == "LAYER_BWD":
        dy, centre, r = rest
        normal, g = (x - centre.stretch(dims)) * r.stretch(dims), dy * scale.stretch(dims)
        dx = (g - mean(g).stretch(dims) - normal * mean(g * normal).stretch(dims)) * r.stretch(dims)
        return [dx, (dy * normal).sum([0]).reshape(scale.dims), dy.sum([0]).reshape(scale.dims)]
    if kind not in ("LAYER_FWD_INFER", "LAYER_FWD_TRAIN"):
        raise call.refusal(f"kind {kind}")
    (bias,) = rest
    centre = mean(x)
    centred = x - centre.stretch(dims)
    r = (mean(centred * centred) + config.number("epsilon")).apply(ops.Rsqrt())
    y = centred * r.stretch(dims) * scale.stretch(dims) + bias.stretch(dims)
    return [y, centre, r] if kind == "LAYER_FWD_TRAIN" else [y]
