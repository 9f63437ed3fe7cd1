"""Which fusions the rewriter makes. No library is loaded."""

import numpy as np
import pytest
from support.handover import MATRIX, contents, custom_fusions, dense_layer, program, whole_numbers

import thunkwright as tw
from thunkwright.ir import verify
from thunkwright.libraries.base import edited_types
from thunkwright.libraries.onednn import OneDnn
from thunkwright.libraries.rewriter import rewrite
from thunkwright.libraries.xnnpack import Xnnpack
from thunkwright.options import Options
from thunkwright.target import Target

TARGET = Target("x86_64", "test", frozenset({"avx512f", "avx512bf16"}))
DOT, GREEDY, REDUCE = ["dot"], ["dot", "eltwise"], ["reduce"]
BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}"
ADD = "plus { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT r = f32[] add(p, q) }"
LESS = "less { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT r = pred[] compare(p, q), direction=LT }"


class Ynn(Xnnpack):
    """With two of the ops that XLA maps and we leave out, so that XLA's cases can be written as they are."""

    def supports(self, instr):
        return instr.op.opcode in ("exponential", "minimum") or super().supports(instr)


def library(cls, types, target=TARGET):
    return cls(target, Options(onednn_fusions=types, xnnpack_fusions=types))


def squares(names, *lines, before=""):
    """Each line is `name = op(operands)` on f32[16,16]."""
    lines = [line if "[" in line else line.replace("= ", "= f32[16,16] ", 1) for line in lines]
    lines = [f"{line}, {MATRIX}" if " dot(" in line else line for line in lines]
    return program(dict.fromkeys(names, "f32[16,16]"), *lines, before=before)


def product(lhs, rhs, result, left, right, batch=BATCHED):
    numbers = f"lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}}"
    return program({"a": lhs, "b": rhs}, f"d = {result} dot(a, b), {numbers}{', ' * bool(batch)}{batch}")


def rewritten(text, *libraries):
    """The result verifies, prints, and computes what the program did."""
    module = tw.parse(text)
    changed = rewrite(module, libraries, lambda groups: groups[0])
    assert changed == bool(custom_fusions(module))
    verify(module)
    again = tw.parse(str(module))
    assert contents(again) == contents(module)
    arguments = whole_numbers(text)
    np.testing.assert_equal(*(tw.compile(x, "interpreter")(*arguments) for x in (again, text)))
    return module


LAST = product("f32[4,16,8]", "f32[4,32,8]", "f32[4,16,32]", 2, 2)
TRANSPOSED = product("f32[4,8,16]", "f32[4,8,32]", "f32[4,16,32]", 1, 1)
VECTOR = product("f32[4,16,8]", "f32[4,8]", "f32[4,16]", 2, 1)
BF16 = product("bf16[16,16]", "bf16[16,16]", "bf16[16,16]", 1, 0, "")
SUMS = squares("abc", "l = add(a, b)", "r = add(a, c)", "d = dot(l, r)")
BIASED = ("d = dot(a, b)", "s = add(d, c)")
TWO_READERS = squares(
    "abc", *BIASED, "u = subtract(s, a)", "v = subtract(s, b)", "t = (f32[16,16], f32[16,16]) tuple(u, v)"
)
REFUSED = program(
    {"a": "f64[16,16]", "c": "f32[16,16]"},
    f"d = f32[16,16] dot(a, a), {MATRIX}",
    "s = f32[16,16] add(d, c)",
    "m = f32[16,16] multiply(s, c)",
)
NO_DOT = squares("abc", "m = multiply(a, b)", "e = exponential(c)", "s = add(m, e)")
BELOW = squares("abc", "l = add(a, b)", "d = dot(l, c)", "e = exponential(d)", "s = add(d, c)", "m = multiply(e, s)")
CHAIN = [*BIASED, *(f"s{'s' * n} = add({'s' * n}, c)" for n in range(1, 6))]

CASES = {
    "lone dot": (squares("ab", "d = dot(a, b)"), Ynn, DOT, [("dot", 2)]),
    "rhs contracts its last": (LAST, Ynn, DOT, [("dot", 2)]),
    "rhs contracts its last, onednn": (LAST, OneDnn, DOT, [("dot", 2)]),
    "lhs transposed": (TRANSPOSED, Ynn, DOT, []),
    "lhs transposed, onednn": (TRANSPOSED, OneDnn, DOT, [("dot", 2)]),
    "matrix times vector": (VECTOR, Ynn, DOT, []),
    "matrix times vector, onednn": (VECTOR, OneDnn, DOT, []),
    "producers": (SUMS, Ynn, DOT, [("add add dot", 3)]),
    "producers, onednn": (SUMS, OneDnn, DOT, [("dot", 2)]),
    "consumer": (squares("abc", *BIASED), Ynn, DOT, [("dot add", 3)]),
    "one value three times": (
        squares("abc", *BIASED, "u = subtract(s, c)", "m = multiply(u, c)"), Ynn, DOT,
        [("add dot subtract multiply", 3)],
    ),
    "three values": (
        squares("abcef", *BIASED, "u = subtract(s, e)", "m = multiply(u, f)"), Ynn, DOT,
        [("add dot subtract multiply", 5)],
    ),
    "all but the sort": (
        squares("abcf", *BIASED, "m = minimum(s, f)", "e = exponential(m)",
                "o = sort(e), dimensions={0}, to_apply=less", before=LESS),
        Ynn, DOT, [("add dot minimum exponential", 4)],
    ),
    "two readers": (TWO_READERS, Ynn, DOT, [("dot add", 3)]),
    "two readers, greedy": (TWO_READERS, Ynn, GREEDY, [("dot add", 3), ("subtract", 2), ("subtract", 2)]),
    "refused type": (REFUSED, Ynn, DOT, []),
    "refused type, greedy": (REFUSED, Ynn, GREEDY, [("add multiply", 2)]),
    "bf16 result": (BF16, Ynn, DOT, [("dot convert", 2)]),
    "bf16 result, onednn": (BF16, OneDnn, DOT, [("dot", 2)]),
    "no dot": (NO_DOT, Ynn, DOT, []),
    "no dot, greedy": (NO_DOT, Ynn, GREEDY, [("exponential multiply add", 3)]),
    "diamond above": (
        squares("abc", "m = multiply(a, b)", "s = add(m, c)", "e = exponential(s)", "t = add(m, e)"), Ynn, GREEDY,
        [("add exponential multiply add", 3)],
    ),
    "no cycle": (
        squares("abc", "m = multiply(a, b)", "s = add(m, c)", "k = cholesky(s)", "t = add(m, k)"), Ynn, GREEDY,
        [("add", 2), ("add", 2), ("multiply", 2)],
    ),
    "diamond below": (BELOW, Ynn, DOT, [("add dot", 3)]),
    "diamond below, greedy": (BELOW, Ynn, GREEDY, [("add add dot exponential multiply", 3)]),
    "merge down": (
        squares("abc", "u = subtract(a, b)", "l = add(a, u)", "d = dot(l, b)", "e = dot(b, c)", "s = add(d, e)"),
        Ynn, DOT, [("add dot dot subtract add", 3)],
    ),
    "sum": (
        program({"a": "f32[256,128]"}, "z = f32[] constant(0)",
                "r = f32[256] reduce(a, z), dimensions={1}, to_apply=plus", before=ADD),
        Ynn, REDUCE, [("constant reduce", 1)],
    ),
    "a producer read twice": (
        squares("ab", "t = add(a, b)", "m = multiply(t, t)"), Ynn, GREEDY, [("add multiply", 2)],
    ),
    "onednn absorbs four": (squares("abc", *CHAIN), OneDnn, DOT, [("add add add dot add", 3)]),
    "onednn holds one dot": (squares("abc", "d = dot(a, b)", "e = dot(d, c)"), OneDnn, DOT, [("dot", 2), ("dot", 2)]),
    "the root is no inner value": (squares("abc", "ROOT d = dot(a, b)", "s = add(d, c)"), Ynn, GREEDY, [("dot", 2)]),
    "column-major": (product("f32[16,16]{0,1}", "f32[16,16]", "f32[16,16]", 1, 0, ""), OneDnn, DOT, []),
    "empty": (product("f32[16,0]", "f32[0,16]", "f32[16,16]", 1, 0, ""), OneDnn, DOT, []),
    "control edges": (
        squares("abc", "d = dot(a, b)", "s = add(d, c), control-predecessors={a}"), Ynn, DOT, [("dot", 2)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_fusions(case):
    text, cls, types, expected = CASES[case]
    assert contents(rewritten(text, library(cls, types))) == expected


def test_the_first_willing_library_starts_and_names_the_fusion():
    module = rewritten(SUMS, library(OneDnn, DOT), library(Ynn, GREEDY))
    found = [(x.name.split(".")[0], x.attributes["backend_config"]) for x in custom_fusions(module)]
    ynn, onednn = ((name, f'{{"fusion_config":{{"kind":"__{name}"}}}}') for name in ("ynn_fusion", "onednn_fusion"))
    assert sorted(found) == [onednn, ynn, ynn]


def test_bf16_needs_the_targets_feature():
    assert contents(rewritten(BF16, library(OneDnn, DOT, Target("x86_64", "test", frozenset())))) == []


def test_onednn_adds_a_whole_array_only_with_avx512():
    older = library(OneDnn, DOT, Target("x86_64", "test", frozenset({"avx2"})))
    assert contents(rewritten(squares("abc", *BIASED), older)) == [("dot", 2)]
    assert contents(rewritten(dense_layer(), older)) == [("broadcast dot add", 3)]


def test_called_computations_are_visited_and_fusions_are_not():
    square = f"{{ p = f32[16,16] parameter(0)  ROOT d = f32[16,16] dot(p, p), {MATRIX} }}"
    lines = "c = call(a), to_apply=called", "f = fusion(c), kind=kLoop, calls=fused"
    module = rewritten(squares("a", *lines, before=f"called {square}\nfused {square}"), library(Ynn, DOT))
    assert [x.parent.name for x in custom_fusions(module)] == ["called"]


def test_a_list_of_types_replaces_or_edits():
    assert edited_types(["dot"], []) == ["dot"]
    assert edited_types(["dot"], ["reduce"]) == ["reduce"]
    assert edited_types(["dot", "eltwise"], ["-dot", "+reduce"]) == ["eltwise", "reduce"]
    for items, message in [(["dot", "+reduce"], "mixes"), (["dots"], "did you mean dot")]:
        with pytest.raises(tw.Error, match=message):
            edited_types([], items)
