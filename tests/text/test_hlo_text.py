"""HLO text: what is read, and that printing loses nothing."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.ir import Builder, Computation, Module, Shape, dtypes, ops
from thunkwright.ir.printer import print_computation
from thunkwright.text import parser

SHARED = Path(__file__).parents[3] / "shared"
EVERYTHING = Path(__file__).with_name("everything.hlo").read_text(encoding="utf-8")


def entry(*lines):
    return "ENTRY main {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def root(*lines):
    return tw.parse(entry(*lines)).entry.root


def as_xla_sees(text):
    hlo = pytest.importorskip("jaxlib.xla_client").hlo
    options = hlo.HloPrintOptions.canonical()
    options.print_backend_config = options.print_metadata = options.print_large_constants = True
    return re.sub(r"\s", "", hlo.hlo_module_from_text(text).to_string(options))


def test_printed_text_is_a_fixed_point():
    assert str(tw.parse(EVERYTHING)) == EVERYTHING


def test_the_fast_path_agrees_with_the_general_one(monkeypatch):
    lines = ["x = f32[2]{0} parameter(0)", "w = s32[2] parameter(1)"]
    for i in range(3):
        lines += [
            f'a{i} = f32[2]{{0}} add(%x, %x), metadata={{op_name="{i}, metadata={{}}"}}, sharding={{replicated}}',
            f"b{i} = f32[2] add(a{i}, x), control-predecessors={{a0}}",
            f"h{i} = f32[2] add(f32[2]{{0}} %a{i}, f32[2] x)",
            f"c{i} = f32[] constant(1)",
            f"d{i} = s32[] constant(1)",
            f"e{i} = f32[2] constant({{...}})",
            f"f{i} = f32[2] negate(x)" + "\n  , sharding={replicated}" * (i == 2),
            f"g{i} = (f32[2], s32[2]) tuple(x, w) // {i}",
        ]
    fast = tw.parse(entry(*lines))
    monkeypatch.setattr(parser, "_LINE", re.compile("(?!)"))
    general = tw.parse(entry(*lines))
    assert str(fast) == str(general)
    assert [x.location for x in fast.instructions()] == [x.location for x in general.instructions()]
    assert len({x.op for x in fast.instructions() if isinstance(x.op, ops.ElidedConstant)}) == 3


def test_module_and_instruction_fields():
    module = tw.parse(EVERYTHING)
    named = {instr.name: instr for instr in module.entry.instructions}
    assert module.is_scheduled and module.preamble.startswith("FileNames")
    assert [(c.name, c.execution_thread) for c in module.uncalled] == [("unused", "host")]
    assert named["window"].op.window == (ops.WindowDim(2, 2, -1, 1, 1, 3), ops.WindowDim(1, 1, 0, 0, 2, 1))
    assert named["conv"].op.dim_labels == ops.ConvLabels((0, 2, 1), (2, 1, 0), (1, 0, 2))
    assert named["padded"].op.padding == ((1, -1, 0), (0, 2, 3))
    assert named["cut"].op.slice == ((0, 4, 2), (1, 3, 1))
    assert named["ordered"].op == ops.Compare("LT", total_order=True)
    assert named["foreign"].op.custom_call_target == 'é "x"'
    assert named["foreign"].attributes["literal"] == "s32[2]{0} {1, 2}"
    assert named["foreign"].control_predecessors == (named["cut"], named["conv"])
    assert [c.name for c in named["summed"].op.called] == ["sum"]
    assert [c.name for c in named["chosen"].op.branch_computations] == ["yes", "no"]
    assert named["x"].shape.layout.tiles == ((2, -1), (2,)) and named["bounded"].shape.dynamic == (0,)
    assert [type(part.op) for part in named["pair"].operands] == [ops.Constant, ops.Tuple]
    assert (named["x"].location.line, named["x"].location.column) == (
        EVERYTHING[: EVERYTHING.index(" x = f32[4")].count("\n") + 1,
        3,
    )


def test_the_long_form_reads_as_the_short_form():
    long = """HloModule m
        %sum (a: f32[], b: f32[]) -> f32[] {
          %a = f32[] parameter(0)  %b = f32[] parameter(1)
          ROOT %c = f32[] add(f32[] %a, /*index=1*/f32[] %b)
        } // sum
        ENTRY %main (x: f32[2]) -> f32[] {
          %x = f32[2]{0} parameter(0)
          zero = f32[] constant(0)
          ROOT %r = f32[] reduce(
              f32[2]{0} %x, zero), /* why */ to_apply=%sum,
              dimensions = { 0 }
        }"""
    module = tw.parse(long)
    assert print_computation(module.entry).splitlines()[-2] == (
        "  ROOT r = f32[] reduce(x, zero), dimensions={0}, to_apply=sum"
    )
    assert tw.compile(module, backend="interpreter")(np.float32([1, 2])) == 3


def test_shapes_may_be_left_out_and_operands_and_computations_nested():
    text = entry(
        "x = f32[2] parameter(0)",
        "y = negate(add(x, f32[2] constant({1, 2})))",
        "z = f32[2] call(y), to_apply={ p = f32[2] parameter(0) ROOT q = f32[2] multiply(p, p) }",
    )
    assert tw.compile(str(tw.parse(text)), backend="interpreter")(np.float32([1, 1])).tolist() == [4, 9]


@pytest.mark.parametrize(
    ("written", "total"),
    [("type=TOTALORDER", True), ("order=TOTAL", True), ("type=FLOAT", False), ("order=PARTIAL", False)],
)
def test_both_spellings_of_a_comparison_order(written, total):
    instr = root("x = f32[] parameter(0)", f"y = pred[] compare(x, x), direction=LT, {written}")
    assert instr.op == ops.Compare("LT", total) and not instr.attributes


@pytest.mark.parametrize(
    "dtype", [t for t in dtypes.BY_NAME.values() if t.kind not in ("token", "tuple", "opaque")], ids=str
)
@pytest.mark.parametrize("dims", [(), (3,), (2, 0, 3), (4, 8, 16)], ids=str)
def test_every_bit_of_a_constant_survives(dtype, dims):
    highest = 2 if dtype is dtypes.PRED else 2 ** min(dtype.bits, 8)
    raw = np.random.default_rng(0).integers(0, highest, int(np.prod(dims)) * dtype.size, np.uint8)
    b = Builder(Computation("main"))
    b.computation.root = b.constant(raw.view(dtype.numpy).reshape(dims))
    again = tw.parse(str(Module("m", b.computation))).entry.root.op.literal.array
    assert (again.dtype, again.shape, again.tobytes()) == (dtype.numpy, dims, raw.tobytes())


def test_special_floats():
    literal = root("c = f32[6] constant({nan(0x1234), -nan, -inf, -0, 1e-45, 7.038531e-26})").op.literal
    assert literal.array.view(np.uint32)[:5].tolist() == [0x7F801234, 0xFFC00000, 0xFF800000, 0x80000000, 1]
    b = Builder(Computation("main"))
    b.computation.root = b.constant(np.uint32([0x15AE43FD, 0x15AE43FE]).view(np.float32))  # these round twice
    assert tw.parse(str(Module("m", b.computation))).entry.root.op == b.computation.root.op


@pytest.mark.parametrize("zero", ["-0", "-0.0"])
def test_negative_zero_keeps_its_spelling(zero):
    text = "HloModule m\n" + entry(f"c = f32[] constant({zero})")
    assert as_xla_sees(str(tw.parse(text))) == as_xla_sees(text)


def test_xla_reads_back_the_same_module():
    long = re.sub(r"\b(sum|yes|no)\b", r"%\1", EVERYTHING).replace("{...}", "{1,2}")
    assert as_xla_sees(str(tw.parse(long))) == as_xla_sees(long)


def test_names_are_made_legal_and_distinct_without_changing_the_module():
    b = Builder(Computation("0 odd"))
    x = b.parameter(Shape(dtypes.F32), "f32")
    names = ["a", "a", "a.1", "ROOT", "nan", "7", "x y\n", "é", "__a"]
    b.computation.root = b.pack([b.add(ops.Negate(), x, name=name) for name in names])
    text = str(Module("", b.computation))
    assert len(tw.parse(text).entry) == 11 and as_xla_sees(text).count("negate") == 9
    assert [instr.name for instr in b.computation.root.operands] == names


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_long_chain(separator):
    lines = ["x0 = f32[] parameter(0)"] + [f"x{i + 1} = f32[] negate(x{i})" for i in range(20_000)]
    assert len(tw.parse(str(tw.parse(entry(separator.join(lines))))).entry) == 20_001


def test_real_dumps_print_stably():
    if not SHARED.is_dir():
        pytest.skip("the corpus in ../shared is absent")
    texts = [path.read_text() for path in sorted(SHARED.glob("spec/*-cases/*.hlo"))]
    with tarfile.open(SHARED / "corpus/xla-gpu-dumps.tar.xz") as archive:
        texts += [archive.extractfile(member).read().decode() for member in archive if member.name.endswith(".hlo")]
    assert len(texts) > 50
    for text in texts:
        printed = str(tw.parse(text))
        assert str(tw.parse(printed)) == printed


@pytest.mark.parametrize(
    ("constant", "wanted"),
    [
        ("s8[1,1] constant(3)", [[3]]),
        ("pred[1,1,1] constant(true)", [[[True]]]),
        ("c64[1] constant((1, 2))", [1 + 2j]),
        ("bf16[2,2] constant(1.5)", [[1.5, 0], [0, 0]]),
        ("u64[2] constant({-1, 1})", [2**64 - 1, 1]),
    ],
)
def test_short_spellings_of_constants(constant, wanted):
    assert tw.compile(f"ENTRY e {{ ROOT c = {constant} }}")().tolist() == wanted


def test_an_operand_may_be_an_element_of_a_tuple():
    text = """ENTRY e {
      %t = (s32[], (s32[], s32[])) parameter(0)
      %a = s32[] subtract(%t#0, s32[] %t#1#1)
      %b = s32[] subtract(%a, %t#0)
      ROOT %c = s32[] subtract(%t#1#0, %b)
    }"""
    assert tw.compile(text)((np.int32(1), (np.int32(20), np.int32(300)))) == 320
    assert str(tw.parse(text)).count("get-tuple-element") == 4
    for wrong in "%t#2", "%t#0#0":
        with pytest.raises(tw.Error, match="which has no element"):
            tw.parse(text.replace("%t#0", wrong))


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_transform_of_an_empty_array_may_have_any_length(backend):
    text = "ENTRY e { x = c64[0,1,0] parameter(0)  y = c64[0,1,0] fft(x), fft_type=FFT, fft_length={1,1} }"
    assert tw.compile(text, backend)(np.zeros((0, 1, 0), np.complex64)).shape == (0, 1, 0)


@pytest.mark.parametrize("first", ["%x", "x", "ROOT x"])
def test_a_body_may_open_right_after_the_result_shape(first):
    module = tw.parse(f"ENTRY main (x: f32[2]) -> f32[2]{{\n  {first} = f32[2]{{0}} parameter(0)\n}}")
    assert module.entry.root.shape.dims == (2,)
