"""One rejected program per constraint. Each row is one step away from a valid program."""

import re

import pytest

import thunkwright as tw
from thunkwright.ir import Builder, Module, Shape, define, ops, verify
from thunkwright.ir.dtypes import F32

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
same { ROOT a = f32[] parameter(0) }
yes { a = f32[] parameter(0)  ROOT b = pred[] constant(true) }
both { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = (f32[], f32[]) tuple(a, b) }
"""
SHAPE = r"[a-z]\w*\[[\d,]*\]"


def program(line):
    """A module from `result opcode(operand shapes), attributes`."""
    result, opcode, operands, attributes = re.fullmatch(r"(.*?) ([a-z][\w-]*)\((.*)\)(,.*)?", line).groups("")
    shapes = re.findall(rf"{SHAPE}|\(.*?\)", operands)
    lines = [f"p{n} = {shape} parameter({n})" for n, shape in enumerate(shapes)]
    lines.append(f"ROOT r = {result} {opcode}({', '.join(f'p{n}' for n in range(len(shapes)))}){attributes}")
    return tw.parse(CALLEES + "ENTRY main {\n" + "\n".join(lines) + "\n}")


# A valid instruction, then its faults as (old text, new text, part of the message).
RULES = {
    "f32[2] add(f32[2], f32[2])": [
        (", f32[2])", ")", "takes 2 operands"),
        (", f32[2])", ", f32[3])", "different shapes"),
        (", f32[2])", ", f64[2])", "different shapes"),
        ("f32[2] add", "f32[3] add", "is declared as"),
        ("add", "xor", "not defined on"),
        ("(f32[2], f32[2])", "((f32[2]), (f32[2]))", "not defined on"),
    ],
    "c64[] complex(f32[], f32[])": [("f32", "f16", "f32 or f64 parts")],
    "f32[] convert(s32[])": [("f32[] ", "token[] ", "works on arrays")],
    "f32[3] bitcast-convert(u8[3,4])": [("3,4", "3,2", "last dimension of 4"), ("u8", "f6e2m3fn", "regroup")],
    "s8[2] stochastic-convert(f32[2], u32[2])": [
        ("f32", "s32", "takes floats"),
        ("u32", "u16", "cannot round"),
        ("s8[2]", "token[]", "works on arrays"),
    ],
    "f32[] reduce-precision(f32[]), exponent_bits=5, mantissa_bits=2": [
        ("=5", "=0", "one exponent bit"),
        ("=2", "=-1", "negative"),
    ],
    "pred[] compare(f32[], f32[]), direction=LT": [("LT", "LESS", "no direction")],
    "f32[2] select(pred[], f32[2], f32[2])": [("pred[]", "pred[3]", "cannot choose"), ("pred", "s8", "cannot choose")],
    "f32[2] clamp(f32[], f32[2], f32[2])": [("f32[],", "f32[1],", "different shapes")],
    "s32[2] iota(), iota_dimension=0": [("=0", "=1", "lists dimensions")],
    "f32[] get-tuple-element((f32[], s8[])), index=0": [("=0", "=2", "no element"), ("=0", "=-1", "no element")],
    "token[] after-all(token[])": [("(token", "(f32", "only tokens")],
    "f32[] call(f32[]), to_apply=same": [("same", "add", "which takes")],
    "f32[] fusion(f32[]), kind=kLoop, calls=same": [("same", "add", "which takes")],
    "f32[2] map(f32[2], f32[2]), dimensions={0}, to_apply=add": [
        (", f32[2])", ", f32[3])", "same dimensions"),
        ("{0}", "{1}", "every dimension"),
        ("=add", "=same", "which takes"),
        ("=add", "=both", "works on arrays"),
    ],
    "f32[] while(f32[]), condition=yes, body=same": [("=yes", "=same", "needs pred"), ("=same", "=yes", "needs f32")],
    "f32[] conditional(pred[], f32[], f32[]), branch_computations={same, same}": [
        ("pred", "s64", "cannot select"),
        (", f32[])", ")", "one operand per branch"),
        (", f32[])", ", s32[])", "which takes"),
        (" same}", " yes}", "needs f32"),
    ],
    "f32[2,3] broadcast(f32[3]), dimensions={1}": [
        ("{1}", "{0}", "cannot place"),
        ("{1}", "{}", "cannot place"),
        ("{1}", "{2}", "lists dimensions"),
    ],
    "f32[6] reshape(f32[2,3])": [("[6]", "[5]", "number of elements"), ("f32[6]", "s32[6]", "is declared as")],
    "f32[3,2] transpose(f32[2,3]), dimensions={1,0}": [("{1,0}", "{1,1}", "does not permute")],
    "f32[2] reverse(f32[2]), dimensions={0}": [("{0}", "{0,0}", "lists dimensions")],
    "f32[2] slice(f32[5]), slice={[1:5:2]}": [
        (":5:", ":6:", "does not fit"),
        ("[1:", "[-1:", "does not fit"),
        (":2]", ":0]", "does not fit"),
        ("]}", "], [0:1]}", "does not fit"),
    ],
    "f32[5] pad(f32[2], f32[]), padding=1_1_1": [
        ("f32[])", "s32[])", "cannot fill"),
        ("1_1_1", "1_1x0_0", "one entry per dimension"),
        ("1_1_1", "1_1_-1", "negative interior"),
        ("1_1_1", "-3_0", "cuts more"),
        ("1_1_1", f"{2**62}_{3 - 2**62}", "elements away"),
    ],
    "f32[3,2] concatenate(f32[1,2], f32[2,2]), dimensions={0}": [
        ("[2,2]", "[2,3]", "cannot join"),
        ("f32[2,2]", "s32[2,2]", "cannot join"),
        ("{0}", "{2}", "lists dimensions"),
        ("{0}", "{0,1}", "one dimension"),
    ],
    "f32[2] dynamic-slice(f32[4], s32[]), dynamic_slice_sizes={2}": [
        ("s32", "f32", "integer scalar"),
        ("s32[]", "s32[2]", "integer scalar"),
        ("{2}", "{5}", "does not fit"),
    ],
    "f32[4] dynamic-update-slice(f32[4], f32[2], s32[1])": [
        ("f32[2]", "f16[2]", "cannot put"),
        ("f32[2]", "f32[5]", "does not fit"),
        (", s32[1]", "", "integer scalar"),
    ],
    "s32[] get-dimension-size(f32[4]), dimensions={0}": [("{0}", "{1}", "lists dim"), ("{0}", "{}", "one dimension")],
    "f32[<=4] set-dimension-size(f32[4], s32[]), dimensions={0}": [("s32", "s64", "takes its size")],
    "f32[<=4] dynamic-reshape(f32[2,2], s32[])": [(", s32[]", "", "size per result dimension")],
    "f32[2,3] gather(f32[5,3], s32[2,1]), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, "
    "index_vector_dim=1, slice_sizes={1,3}": [
        ("s32", "f32", "integer indices"),
        ("dim=1", "dim=3", "finds no dimension"),
        ("[2,1]", "[2,2]", "vectors of length 2"),
        ("map={0}", "map={2}", "lists dimensions"),
        ("{1,3}", "{1,4}", "does not fit"),
        ("{1,3}", "{2,3}", "wider than 1"),
        ("offset_dims={1}", "offset_dims={}", "ascending offset"),
        ("{1,3}", "{1,1}, operand_batching_dims={1}, start_indices_batching_dims={0}", "batching dimensions"),
    ],
    "f32[5,3] scatter(f32[5,3], s32[2,1], f32[2,3]), update_window_dims={1}, inserted_window_dims={0}, "
    "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add": [
        (", f32[2,3]", "", "n arrays"),
        ("f32[2,3]", "f16[2,3]", "another type"),
        ("[2,3]", "[2,4]", "cannot put windows"),
        ("[2,3]", "[3,3]", "per index vector"),
        ("inserted_window_dims={0}", "inserted_window_dims={2}", "lists dimensions"),
        ("=add", "=less", "needs f32"),
    ],
    "f32[2] reduce(f32[2,3], f32[]), dimensions={1}, to_apply=add": [
        (", f32[]", "", "n initial values"),
        (", f32[]", ", f32[1]", "initial scalars"),
        (", f32[]", ", f32[3], f32[], f32[]", "same dimensions"),
        ("{1}", "{2}", "lists dimensions"),
        ("=add", "=less", "needs f32"),
    ],
    "f32[3] reduce-window(f32[4], f32[]), window={size=2}, to_apply=add": [
        ("size=2", "size=2x2", "window of 1 dimensions"),
        ("size=2", "size=0", "positive"),
        ("size=2", "size=2 stride=0", "positive"),
        ("size=2", "size=2 lhs_dilate=0", "positive"),
        ("size=2", f"size=2 lhs_dilate={2**60} stride={2**60}", "elements away"),
    ],
    "f32[4] select-and-scatter(f32[4], f32[3], f32[]), window={size=2}, select=less, scatter=add": [
        ("f32[3]", "f32[2]", "needs a source"),
        ("f32[])", "s32[])", "needs an initial"),
        ("=less", "=add", "needs pred"),
        ("=add", "=less", "needs f32"),
    ],
    "f32[4] sort(f32[4]), dimensions={0}, to_apply=less": [
        ("(f32[4])", "(f32[4], f32[3])", "same dimensions"),
        ("{0}", "{}", "one dimension"),
        ("{0}", "{1}", "lists dimensions"),
        ("=less", "=add", "needs pred"),
    ],
    "(f32[2], s32[2]) topk(f32[4]), k=2": [("k=2", "k=5", "cannot take"), ("f32", "c64", "cannot order")],
    "f32[2,4] dot(bf16[2,3], bf16[3,4]), lhs_contracting_dims={1}, rhs_contracting_dims={0}": [
        ("[3,4]", "[2,4]", "contracting sizes"),
        ("{0}", "{0}, lhs_batch_dims={0}, rhs_batch_dims={1}", "batch sizes"),
        ("{0}", "{0}, lhs_batch_dims={1}", "lists dimensions"),
        ("bf16", "c64", "is complex"),
    ],
    "f32[1,3,4] convolution(f32[1,5,2], f32[3,2,4]), window={size=3}, dim_labels=b0f_0io->b0f": [
        ("[3,2,4]", "[3,2]", "does not label"),
        ("[3,2,4]", "[3,1,4]", "input features"),
        ("size=3", "size=2", "not the size of"),
        ("}, dim", "}, feature_group_count=0, dim", "group counts"),
        ("}, dim", "}, batch_group_count=2, dim", "equal groups"),
    ],
    "c64[3] fft(f32[4]), fft_type=RFFT, fft_length={4}": [
        ("=RFFT", "=DCT", "no type"),
        ("=RFFT", "=FFT", "does not take"),
        ("{4}", "{4,4}", "cannot transform"),
        ("{4}", "{-1}", "negative length"),
        ("{4}", "{5}", "last dimensions"),
    ],
    "f32[2,2] cholesky(f32[2,2])": [("2,2", "2,3", "square"), ("f32", "s32", "square")],
    "f32[2,3] triangular-solve(f32[2,2], f32[2,3]), left_side=true": [
        ("true", "false", "cannot solve"),
        ("true", "true, transpose_a=FLIP", "cannot apply"),
    ],
    "(f32[2,3], f32[3], f32[3]) batch-norm-grad(f32[2,3], f32[3], f32[3], f32[3], f32[2,3]), epsilon=1, "
    "feature_index=1": [
        ("f32", "s32", "takes floats"),
        ("index=1", "index=0", "of each figure"),
        ("index=1", "index=2", "lists dimensions"),
        ("f32[2,3]), e", "f32[3]), e", "needs a gradient"),
    ],
    "f32[3] rng(f32[], f32[]), distribution=rng_normal": [
        ("normal", "beta", "no distribution"),
        ("f32", "s32", "cannot draw"),
        (", f32[]", ", f32[3]", "scalars"),
    ],
    "(u64[3], u32[4]) rng-bit-generator(u64[3]), algorithm=rng_philox": [
        ("philox", "lcg", "no algorithm"),
        ("philox", "three_fry", "cannot have a state"),
        ("u64", "f32", "cannot have a state"),
        ("u32", "pred", "integers or floats"),
        (", u32[4]", "", "a state and an array"),
    ],
    "f32[4] shuffle(f32[4]), dimensions={0}, mode=rotate, shifts={1}": [
        ("rotate", "deal", "no mode"),
        ("{0}", "{1}", "lists dimensions"),
        ("{1}", "{1,2}", "one shift each"),
    ],
    "(f32[4], f32[]) scan(f32[4], f32[]), dimensions={0}, num_carries=1, to_apply=both": [
        ("{0}", "{}", "one dimension"),
        ("{0}", "{1}", "lists dimensions"),
        ("=1", "=3", "cannot carry"),
        ("=1", "=2", "an input or an output"),
        ("scan(", "scan(f32[3], ", "different lengths"),
        ("f32[]), d", "s32[]), d", "which takes"),
    ],
    "f32[] scaled-dot(bf16[8], bf16[8], f32[2], f32[]), lhs_contracting_dims={0}, rhs_contracting_dims={0}": [
        ("f32[2]", "f32[3]", "cannot scale"),
        ("f32[2]", "c64[2]", "real numbers"),
    ],
    "f32[4,5] ragged-dot(f32[4,3], f32[2,3,5], s32[2]), lhs_contracting_dims={1}, rhs_contracting_dims={1}, "
    "lhs_ragged_dims={0}, rhs_group_dims={0}": [
        ("ragged_dims={0}", "ragged_dims={}", "one ragged dimension"),
        ("ragged_dims={0}", "ragged_dims={1}", "0 group dimensions"),
        ("group_dims={0}", "group_dims={1}", "lists dimensions"),
        ("s32[2]", "f32[2]", "cannot cut"),
        ("s32[2]", "s32[4,2]", "cannot cut"),
        ("s32[2]", "s32[3]", "per group"),
    ],
}


@pytest.mark.parametrize("line", RULES, ids=lambda line: re.search(r"([\w-]+)\(", line)[1])
def test_each_constraint_is_enforced(line):
    verify(program(line))
    for old, new, message in RULES[line]:
        assert old in line
        with pytest.raises(tw.Error, match=message) as caught:
            verify(program(line.replace(old, new)))
        assert caught.value.location is not None


def identity():
    return define("identity", [Shape(F32)], lambda b, x: x)


def test_recursion_is_an_error():
    inner = identity()
    outer = define("outer", [Shape(F32)], lambda b, x: b.add(ops.Call(inner), x))
    inner.root = Builder(inner).add(ops.Call(outer), inner.root)
    with pytest.raises(tw.Error, match="calls itself"):
        verify(Module("m", outer))


def test_two_paths_to_one_callee_are_not_recursion():
    leaf = identity()
    middle = define("middle", [Shape(F32)], lambda b, x: b.add(ops.Call(leaf), x))
    entry = define("main", [Shape(F32)], lambda b, x: b.add(ops.Call(middle), b.add(ops.Call(leaf), x)))
    assert tw.compile(Module("m", entry), backend="interpreter").module.entry.root.shape == Shape(F32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c, stranger: setattr(c, "root", stranger), "root of identity"),
        (lambda c, stranger: Builder(c).add(ops.Negate(), stranger), "operand .* is not part of"),
        (lambda c, stranger: c.add(ops.Parameter(2), [], Shape(F32)), r"has parameters \[0, 2\]"),
        (lambda c, stranger: c.add(ops.Parameter(1), [], Shape(F32, (-1,))), "negative dimension"),
    ],
)
def test_a_damaged_graph_is_refused(damage, message):
    computation = identity()
    damage(computation, identity().root)
    with pytest.raises(tw.Error, match=message):
        verify(Module("m", computation))
