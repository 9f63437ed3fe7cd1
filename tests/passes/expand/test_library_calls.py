import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from support.expansion import assert_same, expanded, run_expanded, shape_of

import thunkwright as tw

CASES = Path(__file__).parents[4] / "shared/spec/thunk-cases"
NEEDS_A_GPU_OR_A_HANDLER = ("custom_call", "ptx_kernel", "triton_kernel")


def normals(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(0, 0.5, dims).astype(np.float32) for dims in shapes]


def call(target, arguments, results, config=None, attributes=""):
    """A module that calls `target`, whose result tuple ends in scratch space."""
    lines = [f"p{i} = {shape_of(x)} parameter({i})" for i, x in enumerate(arguments)]
    shape = "(" + "".join(f"{shape_of(np.asarray(x))}, " for x in results) + "u8[16])"
    names = ", ".join(f"p{i}" for i in range(len(arguments)))
    attributes += f", backend_config={json.dumps(config)}" if config else ""
    lines.append(f'ROOT out = {shape} custom-call({names}), custom_call_target="{target}"{attributes}')
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def check(target, arguments, results, config=None, attributes="", tolerance=1e-4):
    arguments = [np.asarray(x) for x in arguments]
    got = run_expanded(call(target, arguments, results, config, attributes), *arguments)
    assert_same(got[:-1], [np.asarray(x) for x in results], tolerance)


@pytest.mark.skipif(not CASES.is_dir(), reason="needs ../shared")
def test_each_case_gives_what_its_plain_twin_gives():
    twins = [path for path in sorted(CASES.glob("*.plain.hlo")) if not path.name.startswith(NEEDS_A_GPU_OR_A_HANDLER)]
    assert twins
    for twin in twins:
        plain, generator = tw.load(twin), np.random.default_rng(0)
        shapes = [parameter.shape for parameter in plain.entry.parameters]
        arguments = [generator.normal(0, 9 if s.dtype.is_integer else 1, s.dims).astype(s.dtype.numpy) for s in shapes]
        got = run_expanded(tw.load(twin.with_name(twin.name.replace(".plain", ""))), *arguments)
        assert_same(got, run_expanded(plain, *arguments), 1e-2 if "attention" in twin.name else 1e-4)


def test_convolution_gradients_with_groups_strides_and_dilation():
    x, w = normals((2, 4, 9, 8), (6, 2, 3, 2))
    y, back = jax.vjp(
        lambda x, w: jax.lax.conv_general_dilated(x, w, (2, 3), [(1, 0), (2, 1)], None, (2, 1), None, 2), x, w
    )
    dx, dw = back(y)
    forward = ", window={size=3x2 stride=2x3 pad=1_0x2_1 rhs_dilate=2x1}, dim_labels=bf01_oi01->bf01"
    settings = {"cudnn_conv_backend_config": {"conv_result_scale": 1}}, forward + ", feature_group_count=2"
    check("__cudnn$convForward", [x, w], [y], *settings)
    check("__cudnn$convBackwardInput", [y, w], [dx], *settings)
    check("__cudnn$convBackwardFilter", [x, y], [dw], *settings)


def test_convolution_graph():
    x, w, scale = normals((2, 3, 5), (4, 3, 1), ())
    y = np.maximum(np.einsum("bfx,ofk->box", x, w) * scale, 0)
    graph = "1:[f32]conv();2:[f32]scale(1);3:[f32]relu(2);4:[f32]amax(3);5:[f32]invscale(3);"
    config = {"cudnn_conv_backend_config": {"serialized_graph": graph}}
    attributes = ", window={size=1}, dim_labels=bf0_oi0->bf0"
    check("__cudnn$convForwardGraph", [x, w, scale, scale], [y / scale, y.max()], config, attributes)


def test_int8_convolution_undoes_the_reordering_of_its_filter():
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-2, 3, dims, np.int8) for dims in [(1, 2, 3, 3, 32), (32, 2, 1, 1, 32)])
    bias = np.arange(32, dtype=np.float32)
    shuffled = run_expanded(call("__cudnn$convReorderFilterAndBias", [w, bias], [w, bias]), w, bias)[:2]
    y = np.einsum("bfxyv,ofv->bxyo", x.astype(int), w[:, :, 0, 0].astype(int)) * 4 + bias
    config = {"cudnn_conv_backend_config": {"conv_result_scale": 4, "reordered_int8_nchw_vect": True}}
    attributes = ", window={size=1x1}, dim_labels=bf01?_oi01?->bf01?"
    saturated = y.clip(-128, 127).astype(np.int8)[:, None]
    check("__cudnn$convBiasActivationForward", [x, *shuffled], [saturated], config, attributes)


def test_matmul_bias_runs_along_the_minor_dimension():
    a, b, c, bias = normals((3, 4), (4, 3), (3, 3), (3,))
    numbers = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}
    config = {"gemm_backend_config": {"alpha_real": 2, "beta": 3, "epilogue": "BIAS", "dot_dimension_numbers": numbers}}
    program = call("__cublas$lt$matmul", [a, b, c, bias], [c], config).replace("(f32[3,3],", "(f32[3,3]{0,1},")
    assert_same(run_expanded(program, a, b, c, bias)[0], 2 * a @ b + 3 * c + bias[:, None], 1e-5)


def test_block_scaled_dot_reads_tiled_scales():
    a, b, *scales = normals((1, 128, 8), (1, 128, 8), (1, 128, 4), (1, 128, 4))
    expected = (a * scales[0].repeat(2, -1)) @ (b * scales[1].repeat(2, -1)).mT
    check("__op$block_scaled_dot", [a, b, *scales], [expected])
    tiled = [scale.reshape(4, 32, 4).transpose(1, 0, 2).reshape(scale.shape) for scale in scales]
    check("__cudnn$blockScaledDot", [a, b, *tiled], [expected])


def test_layer_norm_forward_and_backward():
    x, scale, bias, dy = normals((3, 5, 1, 1), (1, 5, 1, 1), (1, 5, 1, 1), (3, 5, 1, 1))
    y, back = jax.vjp(lambda x, scale, bias: jax.nn.standardize(x, 1, epsilon=0.1) * scale + bias, x, scale, bias)
    saved = [x.mean(1, keepdims=True), (x.var(1, keepdims=True) + np.float32(0.1)) ** -0.5]
    check("__cudnn$norm", [x, scale, bias], [y, *saved], {"epsilon": 0.1, "kind": "LAYER_FWD_TRAIN"})
    check("__cudnn$norm", [x, scale, dy, *saved], back(dy), {"epsilon": 0.1, "kind": "LAYER_BWD"})


def attention_config(**settings):
    """For arrays ordered [batch, position, head, feature]."""
    numbers = {"rhs_contracting_dimensions": ["3"], "rhs_batch_dimensions": ["0", "2"]}
    dots = {"bmm1_dot_dimension_numbers": numbers, "bmm2_grad_gemm2_dot_dimension_numbers": numbers}
    return {"cudnn_fmha_backend_config": {"fmha_scale": 0.5, **dots, **settings}}


def heads_first(*arrays):
    return [x.transpose(0, 2, 1, 3) for x in arrays]


def test_attention_with_bias_masks_and_shared_heads():
    q, k, v, bias, do = normals((2, 5, 4, 3), (2, 5, 2, 3), (2, 5, 2, 3), (1, 4, 5, 5), (2, 5, 4, 3))
    lengths = np.int32([5, 3])
    masks = {"is_causal": True, "query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    o, back = jax.vjp(
        lambda *inputs: jax.nn.dot_product_attention(*inputs, scale=0.5, local_window_size=(2, 0), **masks),
        *(q, k, v, bias),
    )
    config = attention_config(mask_type="PADDING_CAUSAL", sliding_window_length=3)
    inputs, results = [q, k, v, bias, lengths, lengths], [*heads_first(o), np.zeros((2, 4, 5), np.float32)]
    got, log_sum, _ = run_expanded(call("__cudnn$fmhaScaleBiasSoftmax", inputs, results, config), *inputs)
    assert_same(got, np.asarray(results[0]), 1e-5)
    *gradients, dbias = back(do)
    inputs = [q, k, v, log_sum, do, bias, o, lengths, lengths]
    check("__cudnn$fmhaScaleBiasSoftmaxBackward", inputs, [*heads_first(*gradients), dbias], config)


def test_attention_drops_the_same_weights_both_ways():
    q, k, do = normals((1, 8, 1, 8), (1, 8, 1, 8), (1, 8, 1, 8))
    v, config = np.eye(8, dtype=np.float32).reshape(q.shape), attention_config(dropout_rate=0.25, seed="3")
    results = [*heads_first(q), np.zeros((1, 1, 8), np.float32)]
    weights, log_sum, _ = run_expanded(call("__cudnn$fmhaSoftmaxDropout", [q, k, v], results, config), q, k, v)
    kept = (weights != 0) / np.float32(0.75)
    assert 0.1 < (weights == 0).mean() < 0.4
    o, back = jax.vjp(lambda q, k, v: (jax.nn.softmax(q @ k.mT * 0.5) * kept) @ v, *heads_first(q, k, v))
    inputs = [q, k, v, log_sum, do, *heads_first(o)]
    check("__cudnn$fmhaSoftmaxDropoutBackward", inputs, back(*heads_first(do)), config)


def test_each_call_of_attention_drops_other_weights():
    q, k = normals((1, 8, 1, 8), (1, 8, 1, 8))
    v, config = np.eye(8, dtype=np.float32).reshape(q.shape), attention_config(dropout_rate=0.25, seed="3")
    results = [*heads_first(q), np.zeros((1, 1, 8), np.float32)]
    exe = tw.compile(call("__cudnn$fmhaSoftmaxDropout", [q, k, v], results, config))
    assert len({(exe(q, k, v)[0] == 0).tobytes() for _ in range(5)}) == 5


def test_f8_attention_applies_its_scales():
    q, k, v, do = heads_first(*normals(*[(1, 2, 4, 3)] * 4))
    two, half = np.full((1, 1, 1, 1), 2, np.float32), np.full((1, 1, 1, 1), 0.5, np.float32)
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * 0.5
    o, back = jax.vjp(lambda *inputs: jax.nn.dot_product_attention(*inputs, scale=0.5), q, k, v)
    log_sum, peaks = jax.nn.logsumexp(scores, -1), [abs(x).max() * two * half for x in (jax.nn.softmax(scores), o)]
    inputs = [q * 2, k * 2, v * 2, half, half, half, half, two, two]
    check("__cudnn$fmhaSoftmaxF8", inputs, [*heads_first(o * 2), *peaks, log_sum], attention_config())
    inputs = [np.asarray(x) for x in (q * 2, k * 2, v * 2, o * 2, do * 2, log_sum, *[half] * 7, *[two] * 5)]
    gradients = [np.asarray(x) for x in heads_first(*back(do))]
    program = call("__cudnn$fmhaSoftmaxBackwardF8", inputs, gradients + [two] * 4, attention_config())
    expected = [x * 2 for x in gradients] + [abs(x).max() * two * half for x in gradients]
    assert_same(run_expanded(program, *inputs)[:6], expected, 1e-5)


def test_threefry_is_that_of_jax():
    words = list(np.random.default_rng(0).integers(0, 2**32, (4, 7), np.uint32))
    check("cu_threefry2x32_ffi", words, threefry2x32_p.bind(*words), tolerance=0)


def test_approximate_top_k_is_exact():
    greater = """greater { a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = pred[] compare(a, b), direction=GT }\n"""
    program = (
        greater
        + """ENTRY main { x = f32[2,9] parameter(0)
      low = f32[] constant(-inf)
      ROOT y = (f32[2,3]) custom-call(x, low), custom_call_target="ApproxTopK", called_computations={greater},
        backend_config={recall_target = 9.500000e-01 : f32, reduction_dim = 1 : i64, top_k = 3 : i64} }"""
    )
    (x,) = normals((2, 9))
    assert_same(run_expanded(program, x)[0], -np.sort(-x)[:, :3])


@pytest.mark.parametrize("target", ["__cublas$gemm", "__cudnn$convForward", "__cudnn$norm", "TopK", "Sharding"])
def test_a_malformed_call_gets_an_error_that_names_it(target):
    with pytest.raises(tw.Error, match=r"\bout\b"):
        expanded(call(target, normals((2,), (3,)), normals((4,))))
