"""Bad text gets an error that says where and what."""

import os
import random
import re
from pathlib import Path

import pytest

import thunkwright as tw
from thunkwright.errors import LimitError, Source
from thunkwright.ir import verify
from thunkwright.text.stablehlo import parse_stablehlo

SAMPLES = (Path(__file__).parent / "samples.mlir").read_text().split("\n// -----\n")
MUTATIONS = int(os.environ.get("MUTATIONS", "150"))  # of each sample


@pytest.mark.parametrize(
    ("line", "at", "cause", "words"),
    [
        ("%0 = stablehlo.add %x, %y : tensor<2xf32>", "%y", "syntax", "%y is not defined"),
        ("%0 = stablehlo.add %x, %x#1 : tensor<2xf32>", "%x#1", "syntax", "has no result 1"),
        ("%x = stablehlo.abs %x : tensor<2xf32>", "stablehlo", "syntax", "%x is defined twice"),
        ("%0 = stablehlo.mutliply %x, %x : tensor<2xf32>", "stablehlo", "unsupported", "did you mean multiply"),
        ("%0 = tosa.add %x, %x : tensor<2xf32>", "tosa", "unsupported", "tosa.add"),
        ("%0 = stablehlo.add %x : tensor<2xf32>", "stablehlo", "shape", "has 1 operands, but needs 2"),
        ("%0 = stablehlo.abs %x : (tensor<3xf32>) -> tensor<3xf32>", "stablehlo", "shape", "is given (f32[2])"),
        ("%0 = stablehlo.abs %x : tensor<3xf32>", "stablehlo", "shape", "declared as f32[3]"),
        ("%0 = stablehlo.abs %x : tensor<?xf32>", "tensor", "unsupported", "no bound"),
        ("%0 = stablehlo.abs %x : tensor<*xf32>", "tensor", "unsupported", "no bound"),
        ("%0 = stablehlo.abs %x : tensor<2x!quant.uniform<i8:f32, 1.0>>", "!quant", "unsupported", "quantized"),
        ("%0 = stablehlo.abs %x : tensor<2xi7>", "i7", "unsupported", "element type i7"),
        ("%0 = stablehlo.abs %x : tensor<99999999x99999999xf32>", "tensor", "limit", "elements"),
        ("%0 = stablehlo.reverse %x, dims = true : tensor<2xf32>", "dims", "syntax", "a list of integers"),
        ("%0 = stablehlo.iota : tensor<2xf32>", "stablehlo", "syntax", "iota_dimension is missing"),
        ("%0 = stablehlo.compare NEAR, %x, %x : tensor<2xi1>", "NEAR", "syntax", "one of EQ"),
        ("%0 = stablehlo.constant dense<[1, 256]> : tensor<2xi8>", "256", "syntax", "not a value of type s8"),
        ("%0 = stablehlo.constant dense<[1.0, nan]> : tensor<2xf32>", "nan", "syntax", "not a value of type f32"),
        ("%0 = stablehlo.constant dense<[[1], [2, 3, 4]]> : tensor<2x2xi8>", "[[", "syntax", "shape s8[2,2]"),
        ('%0 = stablehlo.constant dense<"0x0102"> : tensor<3xi8>', '"0x', "syntax", "takes 3 bytes, not 2"),
        ("%0 = stablehlo.constant dense_resource<lost> : tensor<3xi8>", "lost", "syntax", "resource lost"),
        ("call @absent() : () -> ()", "@absent", "syntax", "@absent is not defined"),
        ("call @main(%x) : (tensor<2xf32>) -> ()", "@main", "unsupported", "calls itself"),
    ],
)
def test_errors_have_their_place(line, at, cause, words):
    with pytest.raises(tw.Error) as caught:
        verify(tw.parse(f"func.func @main(%x: tensor<2xf32>) {{\n{line}\nreturn\n}}\n"))
    error = caught.value
    assert (error.location.line, error.location.column, error.cause) == (2, line.index(at) + 1, cause)
    assert words in str(error)


def test_the_entry_must_be_clear():
    with pytest.raises(tw.Error, match="is the entry: a, b"):
        tw.parse("func.func @a() { return }\nfunc.func @b() { return }")


def test_results_must_be_as_declared():
    with pytest.raises(tw.Error, match=r"declares \(s32\[\]\)"):
        tw.parse("func.func @main(%x: tensor<f32>) -> tensor<i32> { return %x : tensor<f32> }")


@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_a_cut_off_file_says_so(number):
    text = re.sub(r"//.*", "", SAMPLES[number]).strip()
    first = re.search("module|func.func", text).end() + 1
    for end in random.Random(number).sample(range(first, len(text)), min(MUTATIONS, len(text) - first)):
        with pytest.raises(tw.Error, match="cut off"):
            parse_stablehlo(Source("cut", text[:end]))


@pytest.mark.parametrize(
    "text",
    [
        "module {" * 500,
        "#a = " + "[" * 500,
        "#a = loc(" + '"name"(' * 500,
        "#a = loc(" + "callsite(" * 500,
        "func.func @main(%x: " + "tuple<" * 500,
        "func.func @main(%x: " + "tensor<f32, dense<1> : " * 500,
        "func.func @main() {" + "stablehlo.while() cond {" * 1500,
        "func.func @main(%p: tensor<i1>) {" + '"stablehlo.if"(%p) ({' * 1500,
        "".join(f"func.func @f{i}() {{ call @f{i + 1}() : () -> ()\n return }}" for i in range(1500))
        + "func.func @f1500() { return }",
    ],
    ids=lambda text: text[:40],
)
def test_deep_nesting_is_over_a_limit(text):
    with pytest.raises(LimitError):
        parse_stablehlo(Source("deep", text))


def mutated(text, rng):
    tokens = re.findall(r"[%@#!]?\w+|\s+|.", text)
    extremes = ["0", "1", "-1", "2", "99999999999999999999", "?", "1.5", "true", '"\\FF"', "é", "[]", "{}", "i1", "f32"]
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.choice([i for i, token in enumerate(tokens) if token.strip()])
        alike = [t for t in tokens + extremes if t[:1] == tokens[at][0] or (t.isalnum() and tokens[at].isalnum())]
        tokens[at] = rng.choice(["", rng.choice(tokens), rng.choice(extremes), rng.choice(alike), rng.choice(alike)])
    return "".join(tokens)


@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_mutated_text_is_read_or_refused(number):
    rng = random.Random(number)
    for _ in range(MUTATIONS):
        try:
            module = parse_stablehlo(Source("mutant", mutated(SAMPLES[number], rng)))
            verify(module)
        except tw.Error as error:
            assert str(error).startswith("mutant:")
        else:
            verify(tw.parse(str(module)))
