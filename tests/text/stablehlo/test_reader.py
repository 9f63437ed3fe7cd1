"""What the reader makes of valid text."""

import ast
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import thunkwright as tw
from thunkwright.ir import ops, verify
from thunkwright.text.sources import op_name

SAMPLES = (Path(__file__).parent / "samples.mlir").read_text().split("\n// -----\n")


def listed(result):
    return [listed(x) for x in result] if isinstance(result, tuple) else result.tolist()


def entry_with(body, arguments=""):
    return tw.parse(f"func.func @main({arguments}) {{\n{body}\nreturn\n}}").entry


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_samples(number, backend):
    expected = ast.literal_eval(re.search(r"^// gives: (.*)", SAMPLES[number], re.MULTILINE)[1])
    results = listed(tw.compile(SAMPLES[number], backend=backend)())
    assert (results if len(expected) > 1 else [results]) == expected


@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_samples_print_as_hlo_that_both_parsers_read(number):
    text = str(tw.parse(SAMPLES[number]))
    assert str(tw.parse(text)) == text
    pytest.importorskip("jaxlib._hlo").hlo_module_from_text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dense<[[1, -2], [255, 0x10]]> : tensor<2x2xi8>", np.array([[1, -2], [-1, 16]], np.int8)),
        ("dense<18446744073709551615> : tensor<ui64>", np.array(2**64 - 1, np.uint64)),
        ("dense<[-8, 7]> : tensor<2xi4>", np.array([-8, 7], ml_dtypes.int4)),
        ('dense<"0xFF07"> : tensor<2xi4>', np.array([-1, 7], ml_dtypes.int4)),
        ("dense<[-0.0, 0x7F800000, 1.5e+00]> : tensor<3xf32>", np.array([-0.0, np.inf, 1.5], np.float32)),
        ("dense<0x7FC1> : tensor<bf16>", np.array(0x7FC1, np.uint16).view(ml_dtypes.bfloat16)),
        ("dense<[0.5, 0x7E]> : tensor<2xf8E4M3FN>", np.array([0.5, 448], ml_dtypes.float8_e4m3fn)),
        ("dense<[0.125, 0x1F]> : tensor<2xf6E2M3FN>", np.array([0.125, 7.5], ml_dtypes.float6_e2m3fn)),
        ("dense<[(1.0, -2.0)]> : tensor<1xcomplex<f64>>", np.array([1 - 2j])),
        ("dense<2.5> : tensor<2x3xf16>", np.full((2, 3), 2.5, np.float16)),
        ('dense<"0x0000C03F"> : tensor<3xf32>', np.full(3, 1.5, np.float32)),
        ('dense<"0x01000200"> : tensor<2xsi16>', np.array([1, 2], np.int16)),
        ('dense<"0x010001"> : tensor<3xi1>', np.array([True, False, True])),
        ('dense<"0x0501"> : tensor<9xi1>', np.array([1, 0, 1, 0, 0, 0, 0, 0, 1], bool)),
        ("dense<[true, // a > b\n false]> : tensor<2xi1>", np.array([True, False])),
        ("dense<> : tensor<2x0xf32>", np.zeros((2, 0), np.float32)),
        ("dense<[[], []]> : tensor<2x0xi32>", np.zeros((2, 0), np.int32)),
    ],
)
def test_constants(text, expected):
    kind = text.rpartition(" : ")[2]
    program = f"func.func @main() -> {kind} {{\n%0 = stablehlo.constant {text}\nreturn %0 : {kind}\n}}"
    result = tw.compile(program, backend="interpreter")()
    assert (result.dtype, result.shape, result.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
@pytest.mark.parametrize(("narrow", "dtype"), [("2xcomplex<f32>", "c8"), ("2xf64", "f8"), ("16xui8", "u1")])
def test_complex_numbers_are_bitcast_both_ways(narrow, dtype, backend):
    wide, narrow = "tensor<3xcomplex<f64>>", f"tensor<3x{narrow}>"
    text = f"""func.func @main(%z: {wide}, %parts: {narrow}) -> ({narrow}, {wide}) {{
      %0 = stablehlo.bitcast_convert %z : ({wide}) -> {narrow}
      %1 = stablehlo.bitcast_convert %parts : ({narrow}) -> {wide}
      return %0, %1 : {narrow}, {wide}
    }}"""
    z = np.array([0.1 + 2j, -3.3, 1e100j])
    split, joined = tw.compile(text, backend=backend)(z, z.view(dtype).reshape(3, -1))
    assert split.tobytes() == joined.tobytes() == z.tobytes()


def test_a_repeated_value_is_stored_once():
    constant = entry_with("%0 = stablehlo.constant dense<1.0> : tensor<1000000x1000000xf32>").instructions[0]
    assert constant.op.literal.array.shape == ()


def test_an_elided_resource_is_an_elided_constant():
    entry = entry_with("%0 = stablehlo.constant dense_resource<__elided__> : tensor<4xf32>")
    assert isinstance(entry.instructions[0].op, ops.ElidedConstant)


def test_an_argument_keeps_its_name():
    text = """func.func @main(%arg0: tensor<f32> loc("p['w']")) -> tensor<f32> { return %arg0 : tensor<f32> }"""
    assert op_name(tw.parse(text).entry.root) == "p['w']"


def test_locations_become_metadata():
    text = r"""#file = loc("caf\C3\A9 \22.py":12:3 to :9)
    func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %0 = stablehlo.negate %x : tensor<f32> loc(#late)
      return %0 : tensor<f32>
    }
    #stack = loc(callsite("f"(#file) at "caller.py":1:1))
    #late = loc("neg:"("jit(f)/neg"(#stack)))"""
    root = tw.parse(text).entry.root
    expected = r'{op_type="neg" op_name="jit(f)/neg" source_file="caf\303\251 \".py" source_line=12}'
    assert (root.attributes["metadata"], root.location.line) == (expected, 3)


def test_a_custom_call_has_the_attributes_that_xla_prints():
    entry = entry_with(
        """%0:2 = stablehlo.custom_call @solve(%a) {
          mhlo.backend_config = {uplo = 76 : ui8, // lower
                                 note = "a  b"}, has_side_effect = true,
          operand_layouts = [dense<[0, 1]> : tensor<2xindex>],
          result_layouts = [dense<[0, 1]> : tensor<2xindex>, dense<> : tensor<0xindex>],
          output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [0], operand_index = 0>]
        } : (tensor<3x3xf32>) -> (tensor<3x3xf32>, tensor<i32>)
        stablehlo.custom_call @old() {api_version = 2 : i32, backend_config = "\\00\\FF"} : () -> ()""",
        "%a: tensor<3x3xf32>",
    )
    typed, old = (x for x in entry.instructions if isinstance(x.op, ops.CustomCall))
    assert (typed.op, str(typed.shape)) == (ops.CustomCall("solve", True), "(f32[3,3]{0,1}, s32[])")
    assert typed.attributes == {
        "operand_layout_constraints": "{f32[3,3]{0,1}}",
        "output_to_operand_aliasing": "{{0}: (0, {})}",
        "api_version": "API_VERSION_TYPED_FFI",
        "backend_config": '{uplo = 76 : ui8, note = "a  b"}',
    }
    assert old.attributes == {"api_version": "API_VERSION_STATUS_RETURNING", "backend_config": r'"\000\377"'}


def test_ops_for_several_devices_are_kept_but_not_run():
    text = """func.func @main(%x: tensor<4x2xf32>, %t: !stablehlo.token) -> tensor<2x4xf32> {
      %0 = "stablehlo.all_to_all"(%x) {split_dimension = 0, concat_dimension = 1, split_count = 2,
        replica_groups = dense<[[0, 1], [2, 3]]> : tensor<2x2xi64>} : (tensor<4x2xf32>) -> tensor<2x4xf32>
      %1 = "stablehlo.reduce_scatter"(%x) ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          stablehlo.return %a : tensor<f32>
      }) {scatter_dimension = 0, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>, use_global_device_ids,
          channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>} : (tensor<4x2xf32>) -> tensor<2x2xf32>
      %2 = "stablehlo.collective_permute"(%x) {source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}
        : (tensor<4x2xf32>) -> tensor<4x2xf32>
      %3 = "stablehlo.send"(%x, %t) {channel_handle = #stablehlo.channel_handle<handle = 2, type = 2>,
        is_host_transfer = true} : (tensor<4x2xf32>, !stablehlo.token) -> !stablehlo.token
      %4:2 = "stablehlo.recv"(%3) {channel_handle = #stablehlo.channel_handle<handle = 3, type = 3>}
        : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
      %5:3 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (tensor<f32>, tensor<i32>, !stablehlo.token)
      %6 = "stablehlo.outfeed"(%x, %t) {outfeed_config = "a"} : (tensor<4x2xf32>, !stablehlo.token) -> !stablehlo.token
      return %0 : tensor<2x4xf32>
    }"""
    module = tw.parse(text)
    verify(module)
    assert "replica_groups={{0,1},{2,3}}" in str(module)
    with pytest.raises(tw.Error, match="all-to-all"):
        tw.compile(module, backend="interpreter")
    pytest.importorskip("jaxlib._hlo").hlo_module_from_text(str(module))


def test_lines_that_differ_only_in_names_or_direction_stay_distinct():
    compare = "%{} = stablehlo.compare {}, %{}, %{} : (tensor<f32>, tensor<f32>) -> tensor<i1>"
    lines = [compare.format(n, *parts) for n, parts in enumerate([("LT", *"ab"), ("LT", *"ba"), ("GT", *"ab")] * 2)]
    a, b, *found, _ = entry_with("\n".join(lines), "%a: tensor<f32>, %b: tensor<f32>").instructions
    assert [(x.op.direction, *x.operands) for x in found] == [("LT", a, b), ("LT", b, a), ("GT", a, b)] * 2
    assert [x.location.line for x in found] == [2, 3, 4, 5, 6, 7]


def test_repeated_lines_tell_the_results_of_one_op_apart():
    barrier = "%r:2 = stablehlo.optimization_barrier %a, %a : tensor<f32>, tensor<f32>"
    lines = [f"%{n} = stablehlo.negate %r#{n % 2} : tensor<f32>" for n in range(6)]
    entry = entry_with("\n".join([barrier, *lines]), "%a: tensor<f32>")
    assert [x.operands[0].op.index for x in entry.instructions if isinstance(x.op, ops.Negate)] == [0, 1] * 3


def test_a_long_chain_needs_no_recursion():
    steps = "\n".join(f"%{i + 1} = stablehlo.negate %{i} : tensor<f32>" for i in range(5000))
    assert len(entry_with(steps, "%0: tensor<f32>")) == 5002
