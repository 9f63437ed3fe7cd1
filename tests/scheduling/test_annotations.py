"""The two passes that check annotations."""

import re
from pathlib import Path

import pytest
from support.overlap import group, program

import thunkwright as tw
from thunkwright import passes
from thunkwright.scheduling.annotations import Annotation, annotate, annotation_of, frontend_attribute
from thunkwright.scheduling.legalize import CheckNoDataDependencyInSchedulingAnnotations as CheckNoDependency
from thunkwright.scheduling.legalize import LegalizeSchedulingAnnotations as Legalize

CASES = Path(__file__).parents[3] / "shared/spec/annotation-cases"


def chain(*values):
    """Each of v1, v2... negates the one before, and has that annotation."""
    marks = ["" if value is None else f", {group(value)}" for value in values]
    lines = [f"v{n + 1} = f32[] negate(v{n}){mark}" for n, mark in enumerate(marks)]
    return tw.parse(program("\n".join(["v0 = f32[] parameter(0)", *lines]), devices=1), "chain.hlo")


def values(module):
    return [frontend_attribute(instr) for instr in module.entry.instructions[1:]]


def failure(action):
    with pytest.raises(tw.Error) as caught:
        action()
    return caught.value


@pytest.mark.skipif(not CASES.is_dir(), reason="the annotation cases are not beside the checkout")
@pytest.mark.parametrize("path", sorted(CASES.glob("*.hlo")), ids=lambda path: path.stem)
def test_case(path):
    header = dict(re.findall(r"^// (pass|config|expect):(.*)", path.read_text(), re.MULTILINE))
    name = Legalize.name if "legalize" in header["pass"] else CheckNoDependency.name
    [chosen], _ = passes.configure([name], dict(word.split("=") for word in header["config"].split()))
    module, (kind, *expected) = tw.load(path), header["expect"].split()
    if kind == "error":
        assert failure(lambda: chosen.run(module)).cause == expected[0]
        return
    before = str(module)
    assert chosen.run(module) == (str(module) != before)
    found = {f"{x.name}={value}" for x in module.instructions() if (value := frontend_attribute(x)) is not None}
    assert found == {pair for pair in expected if not pair.endswith("=none")}


@pytest.mark.parametrize(
    ("text", "meaning"),
    [("3", (3, None)), (" +3 :", (3, None)), ("3:-1", (3, -1)), (":1", (None, 1)), ("", (None, None)), ("noop", None)],
)
def test_spellings(text, meaning):
    assert annotation_of(chain(text).entry.root) == meaning


@pytest.mark.parametrize("text", ["a", "1,2", "-1", "1:2:3", "1_0", " ", str(2**63), "9" * 5000])
def test_malformed(text):
    error = failure(lambda: Legalize().run(chain(text)))
    assert error.cause == "malformed-annotation" and "v1" in error.message


def test_other_frontend_attributes_stay():
    others = 'a="_scheduling_group_id=\\"7\\",",b={"c":[1,2]}'
    instr = tw.parse(program(f"x = f32[] parameter(0), frontend_attributes={{{others}}}")).entry.root
    assert annotation_of(instr) is None
    annotate(instr, Annotation(2, -1))
    assert annotation_of(instr) == (2, -1)
    annotate(instr, None)
    assert instr.attributes == {"frontend_attributes": f"{{{others}}}"}


def test_a_gap_error_shows_the_whole_path():
    text = str(failure(lambda: Legalize().run(chain(1, None, "1:1", 1))))
    assert re.findall(r"\d+ \| (v\d) =", text)[:4] == ["v1", "v2", "v3", "v4"]
    assert 'v3, in group "1:1", at chain.hlo:' in text and "deannotate_unsupported_groups" in text


@pytest.mark.parametrize(
    ("config", "before", "after"),
    [
        ({}, ["1", "1", None], ["1", "1", None]),
        ({}, ["noop"], [None]),
        ({"propagate_annotation": True}, ["1:2", None, "1:2", None], ["1:2", "1:2", "1:2", None]),
        ({"propagate_annotation": True, "check_non_mitigatable_gap_only": True}, ["1", None, "1"], ["1", None, "1"]),
        ({"deannotate_unsupported_groups": True}, ["1", "2", "1"], [None, "2", None]),
        ({"remove_loop_iteration_annotation_only": True}, ["1:1", ":1", "noop"], ["1", None, "noop"]),
        ({"keep_sync_annotation": lambda instr: instr.name == "v2"}, ["bad", "1"], [None, "1"]),
        ({"keep_trivial_sync_annotation": "never"}, ["1", "2", "2:1", ":1"], [None, "2", "2:1", ":1"]),
        ({"check_gap_only": True, "keep_sync_annotation": "never"}, ["1", "noop"], ["1", "noop"]),
    ],
)
def test_changed_is_truthful(config, before, after):
    module = chain(*before)
    assert Legalize(**config).run(module) == (before != after)
    assert values(module) == after


def test_only_selected_threads_are_checked():
    assert not Legalize().run(chain(1, None, 1), threads=["other"])
    assert not CheckNoDependency().run(chain(1, 1), threads=["other"])
    assert failure(lambda: CheckNoDependency().run(chain("1:1", "1:2"))).cause == "direct-dependency"


def test_config(capsys):
    assert "always, never or opcodes:a,b" in str(failure(lambda: Legalize(keep_sync_annotation="dot")))
    Legalize(debug_str="look here").run(chain(1))
    assert "look here" in capsys.readouterr().err


def test_compile_checks_what_was_written():
    module = chain(1, None, 1)
    assert "annotation_gaps=fill" in str(failure(lambda: tw.compile(module)))
    for options in {"annotation_gaps": "fill"}, {"annotation_gaps": "dissolve"}, {"latency_hiding": False}:
        assert tw.compile(module, **options)(2.0) == -2


def test_calls_and_views_in_a_gap_join_the_group():
    callee = "flip {\n p = f32[] parameter(0)\n ROOT q = f32[] negate(p)\n}\n"
    body = f"x = f32[] parameter(0)\na = f32[] abs(x), {group(1)}\nd = f32[] call(a), to_apply=flip\n"
    body += "b = f32[] reshape(d)\n"
    assert tw.compile(program(f"{body}ROOT c = f32[] add(a, b), {group(1)}", 1, callee))(2.0) == 0
