"""Text that is wrong, cut off or over a limit gets an error at the right place."""

import random
import re
from pathlib import Path

import pytest

import thunkwright as tw
from thunkwright.errors import LimitError, ParseError
from thunkwright.text import limits

EVERYTHING = Path(__file__).with_name("everything.hlo").read_text(encoding="utf-8")


def entry(line):
    return f"ENTRY main {{\n  x = f32[2] parameter(0)\n  {line}\n  z = f32[2] negate(x)\n}}\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("y = f32[2] ^addd(x, x)", "did you mean add?"),
        ("y = ^f33[2] add(x, x)", "not an element type"),
        ("y = f32[2] add(x, ^xx)", "no instruction named xx"),
        ("y = f32[2] add(x ^x)", "expected ',' or ')'"),
        ("y = f32[2] add(^s32[2] x, x)", "x is f32[2], not s32[2]"),
        ("^x = f32[2] negate(x)", "already has an instruction named x"),
        ("y = f32[^-2] negate(x)", "negative"),
        ("y = f32[^?] negate(x)", "unbounded"),
        ("y = f32[2]^{1} negate(x)", "layout"),
        ("^y = f32[2] transpose(x), dimension={0}", "needs the attribute dimensions"),
        ("y = f32[2] transpose(x), dimensions={^a}", "expected an integer"),
        ("y = f32[2] reverse(x), dimensions={0}, ^dimensions={0}", "twice"),
        ("y = f32[2] call(x), to_apply=^main", "no computation named main"),
        ("y = f32[2] negate(x), ^to_apply=f", "has no attribute"),
        ("y = f32[2] negate(x), metadata=^{op_name=1", "never closed"),
        ("y = f32[2] pad(x, x), padding=^1", "such as"),
        ("y = f32[2] convolution(x, x), dim_labels=^bb_io->bf", "each of bf once"),
        ("y = f32[2] convolution(x, x), window={size=1 ^stride=1x1}", "has 2 dimensions"),
        ("y = f32[2] constant(^{1, 2, 3})", "needs 2 entries, not 3"),
        ("y = f32[2] constant({1, ^1e39})", "not a value of f32"),
        ("y = u8[2] constant({1, ^256})", "not a value of u8"),
        ("y = s4[2] constant({^-9, 1})", "not a value of s4"),
        ("y = s32[20] constant({" + "1, " * 19 + "^1.5})", "not a value of s32"),
        ("y = s32[2,10] constant({^{" + "1, " * 8 + "1}, {" + "1, " * 10 + "1}})", "needs 10 entries, not 9"),
        ("y = f32[2] transpose(x), dimensions=^{1}", "does not permute"),
    ],
)
def test_the_error_points_at_the_fault(line, words):
    with pytest.raises(tw.Error) as caught:
        tw.compile(tw.parse(entry(line.replace("^", "")), "f.hlo"), backend="interpreter")
    assert str(caught.value).startswith(f"f.hlo:3:{line.index('^') + 3}: error[")
    assert words in str(caught.value) and "cut off" not in str(caught.value)


def test_a_text_cut_anywhere_says_so():
    text = EVERYTHING.replace("is_scheduled=true", "entry_computation_layout={()->()}").rstrip()
    for length in range(len("HloModule"), len(text), 3):
        with pytest.raises(ParseError, match="cut off"):
            tw.parse(text[:length])


@pytest.mark.parametrize("text", ["", " \n", "\ufeff"])
def test_empty_text(text):
    with pytest.raises(ParseError, match="empty"):
        tw.parse(text)


def nested_calls(depth):
    first = "f0 { p = f32[] parameter(0) }\n"
    return first + "".join(
        f"f{i + 1} {{ p = f32[] parameter(0) q = call(p), to_apply=f{i} }}\n" for i in range(depth - 1)
    )


@pytest.mark.parametrize(
    "text",
    [
        entry(f"y = {'(' * 5000}f32[]{')' * 5000} parameter(1)"),
        entry(f"y = f32[2] {'negate(' * 5000}x{')' * 5000}"),
        entry("y = f32[] call(), to_apply={" * 5000),
        entry(f"y = f32[{'1,' * limits.RANK}1] parameter(1)"),
        entry(f"y = f32[{2**40},{2**40},0] parameter(1)"),
        nested_calls(limits.CALL_DEPTH + 1),
    ],
    ids=["tuples", "operands", "computations", "rank", "elements", "calls"],
)
def test_limits(text):
    with pytest.raises(LimitError, match="limit of"):
        tw.parse(text)


def test_programs_at_the_limits_run():
    assert tw.compile(nested_calls(limits.CALL_DEPTH), backend="interpreter")(2.0) == 2
    deep = f"ENTRY e {{ y = {'(' * limits.NESTING}f32[]{')' * limits.NESTING} parameter(0) }}"
    assert "(" * limits.NESTING in str(tw.parse(deep))


def test_text_size_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "TEXT_SIZE", 100)
    (path := tmp_path / "big.hlo").write_text(EVERYTHING, encoding="utf-8")
    for read in (lambda: tw.parse(EVERYTHING), lambda: tw.load(path)):
        with pytest.raises(LimitError, match="limit of 100"):
            read()


def mutated(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    odd = ["9" * 30, "-1", "0", "\x00", "\\", '"', "/*", "//", "٣", "\ud800", "...", "b(", "token[]", "()", "nan(0x0)"]
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(tokens))
        tokens[place : place + rng.randint(0, 3)] = rng.choices(rng.choice([tokens, tokens, odd]), k=rng.randint(0, 2))
    return "".join(tokens)


def test_mutated_text_is_refused_or_prints_as_text_that_reads():
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        try:
            module = tw.parse(mutated(EVERYTHING, rng))
        except tw.Error as error:
            assert error.location and "error[" in str(error)
            continue
        assert str(tw.parse(printed := str(module))) == printed
        accepted += 1
    assert accepted > 20
