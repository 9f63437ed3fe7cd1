"""The `arith`, `tensor` and `shape` ops that front ends leave among StableHLO's."""

import math
import operator

import numpy as np
import pytest

import thunkwright as tw

PAIRS = [(7, 2), (-7, 2), (7, -2), (-7, -2), (6, 3), (0, 5), (-128, 3), (127, 127), (-1, 1)]


def run(body, result, parameters="", *arguments):
    text = f"func.func @main({parameters}) -> {result} {{\n{body}\n  return %r : {result}\n}}"
    got, interpreted = (tw.compile(text, backend)(*arguments) for backend in ("cpu", "interpreter"))
    np.testing.assert_array_equal(got, interpreted)
    return got.tolist()


def on_pairs(line, pairs, element="i8", result="i8", dtype=np.int8):
    x, y = np.array(pairs, dtype).T
    operand, result = (f"tensor<{len(pairs)}x{name}>" for name in (element, result))
    return run(f"%r = {line} %x, %y : {operand}", result, f"%x: {operand}, %y: {operand}", x, y)


def wrapped(value):
    return (value + 128) % 256 - 128


def unsigned(function):
    return lambda x, y: function(x % 256, y % 256)


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_, "ori": operator.or_,
        "xori": operator.xor, "maxsi": max, "minsi": min, "maxui": unsigned(max), "minui": unsigned(min),
        "divsi": lambda x, y: int(x / y), "remsi": lambda x, y: int(math.fmod(x, y)), "floordivsi": operator.floordiv,
        "ceildivsi": lambda x, y: -(-x // y), "ceildivui": unsigned(lambda x, y: -(-x // y)),
        "divui": unsigned(operator.floordiv), "remui": unsigned(operator.mod),
    }.items(),
)  # fmt: skip
def test_integer_arithmetic(name, function):
    assert on_pairs(f"arith.{name}", PAIRS) == [wrapped(function(x, y)) for x, y in PAIRS]


@pytest.mark.parametrize(("name", "wanted"), [("shli", [-28, 12]), ("shrsi", [-2, 3]), ("shrui", [62, 3])])
def test_shifts(name, wanted):
    assert on_pairs(f"arith.{name}", [(-7, 2), (6, 1)]) == wanted


@pytest.mark.parametrize("predicate", ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"])
def test_integer_comparisons(predicate):
    function = getattr(operator, predicate[-2:])
    function = unsigned(function) if predicate[0] == "u" else function
    assert on_pairs(f"arith.cmpi {predicate},", PAIRS, result="i1") == [function(x, y) for x, y in PAIRS]


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("order", "ou")
def test_float_comparisons(order, relation):
    pairs = [(1, 2), (2, 1), (1, 1)]
    wanted = [getattr(operator, relation)(x, y) for x, y in pairs] + [order == "u"]
    assert on_pairs(f"arith.cmpf {order}{relation},", [*pairs, (np.nan, 1)], "f32", "i1", np.float32) == wanted


def test_a_nan_gives_way_in_maxnumf_only():
    pairs = [(np.nan, 1), (2, np.nan), (3, 4)]
    assert on_pairs("arith.maxnumf", pairs, "f32", "f32", np.float32) == [1, 2, 4]
    assert np.isnan(on_pairs("arith.maximumf", pairs, "f32", "f32", np.float32)).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("constant", "line", "result", "wanted"),
    [
        ("-1 : i8", "arith.extui %c : i8 to i32", "i32", 255),
        ("255 : i8", "arith.extsi %c : i8 to i32", "i32", -1),
        ("true", "arith.extsi %c : i1 to i32", "i32", -1),
        ("true", "arith.addi %c, %c : i1", "i1", False),
        ("2 : i32", "arith.trunci %c : i32 to i1", "i1", False),
        ("258 : index", "arith.index_cast %c : index to i8", "i8", 2),
        ("-2 : i8", "arith.uitofp %c : i8 to f32", "f32", 254),
        ("200.5 : f32", "arith.fptoui %c : f32 to i8", "i8", -56),
        ("-2.5 : f32", "arith.fptosi %c : f32 to i64", "i64", -2),
        ("0x3FC00000 : f32", "arith.mulf %c, %c fastmath<fast> : f32", "f32", 2.25),
        ("1.0 : f32", "arith.bitcast %c : f32 to i32", "i32", 0x3F800000),
        ("3 : i64", "arith.muli %c, %c overflow<nsw, nuw> : i64", "i64", 9),
        ("3 : i64", '"arith.cmpi"(%c, %c) <{predicate = 3 : i64}> : (i64, i64) -> i1', "i1", True),
    ],
)
def test_scalars(constant, line, result, wanted):
    body = f"%c = arith.constant {constant}\n%s = {line}\n%r = tensor.from_elements %s : tensor<{result}>"
    assert run(body, f"tensor<{result}>") == wanted


def test_a_reshape_to_sizes_that_are_computed():
    body = """
      %zero = arith.constant 0 : index
      %one = "arith.constant"() <{value = 1 : index}> : () -> index
      %rows = tensor.dim %x, %zero : tensor<2x3xf32>
      %shape = shape.shape_of %x : tensor<2x3xf32> -> tensor<2xindex>
      %columns = tensor.extract %shape[%one] : tensor<2xindex>
      %sizes = tensor.from_elements %columns, %rows : tensor<2xindex>
      %narrow = arith.index_cast %sizes : tensor<2xindex> to tensor<2xi32>
      %r = stablehlo.dynamic_reshape %x, %narrow : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<3x2xf32>"""
    x = np.arange(6, dtype=np.float32)
    assert run(body, "tensor<3x2xf32>", "%x: tensor<2x3xf32>", x.reshape(2, 3)) == x.reshape(3, 2).tolist()


def test_broadcasting_as_it_is_lowered_from_chlo():
    body = """
      %a = shape.shape_of %x : tensor<2x1xf32> -> tensor<?xindex>
      %b = shape.const_shape [3] : tensor<1xindex>
      %w = shape.cstr_broadcastable %a, %b : tensor<?xindex>, tensor<1xindex>
      %all = shape.assuming_all %w, %w
      %r = shape.assuming %all -> (tensor<2x3xf32>) {
        %c = shape.broadcast %a, %b : tensor<?xindex>, tensor<1xindex> -> tensor<?xindex>
        %d = tensor.cast %c : tensor<?xindex> to tensor<2xindex>
        %y = stablehlo.dynamic_broadcast_in_dim %x, %d, dims = [0, 1]
            : (tensor<2x1xf32>, tensor<2xindex>) -> tensor<2x3xf32>
        shape.assuming_yield %y : tensor<2x3xf32>
      }"""
    assert run(body, "tensor<2x3xf32>", "%x: tensor<2x1xf32>", np.float32([[1], [2]])) == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("line", "kind", "wanted"),
    [
        ("shape.num_elements %a : tensor<3xindex> -> index", "index", 8),
        ("shape.rank %b : !shape.shape -> index", "index", 2),
        ("shape.get_extent %b, %one : !shape.shape, index -> index", "index", 4),
        ("shape.dim %a, %zero : tensor<3xindex>, index -> index", "index", 3),
        ("tensor.rank %a : tensor<3xindex>", "index", 1),
        ("shape.size_to_index %five : !shape.size", "index", 5),
        ("shape.mul %five, %five : !shape.size, !shape.size -> !shape.size", "index", 25),
        ("shape.shape_eq %a, %b : tensor<3xindex>, !shape.shape", "i1", False),
        ("shape.shape_eq %b, %b : !shape.shape, !shape.shape", "i1", True),
        ("shape.is_broadcastable %a, %b : tensor<3xindex>, !shape.shape", "i1", True),
        ("shape.is_broadcastable %b, %odd : !shape.shape, !shape.shape", "i1", False),
        ("shape.broadcast %a, %b : tensor<3xindex>, !shape.shape -> !shape.shape", "3x", [2, 3, 4]),
        ("shape.concat %b, %odd : !shape.shape, !shape.shape -> !shape.shape", "3x", [3, 4, 5]),
        ("tensor.insert %five into %a[%one] : tensor<3xindex>", "3x", [2, 5, 4]),
        ("tensor.splat %five : tensor<2xindex>", "2x", [5, 5]),
        ("tensor.expand_shape %a [[0, 1]] output_shape [1, 3] : tensor<3xindex> into tensor<1x3xindex>", "1x3x",
         [[2, 1, 4]]),
    ],
)  # fmt: skip
def test_sizes(line, kind, wanted):
    body = f"""
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %five = shape.const_size 5
      %a = arith.constant dense<[2, 1, 4]> : tensor<3xindex>
      %b = shape.const_shape [3, 4] : !shape.shape
      %odd = shape.from_extents %five : !shape.size
      %r = {line}"""
    assert run(body, kind if kind in ("index", "i1") else f"tensor<{kind}index>") == wanted


def test_the_shape_of_a_bounded_array_is_its_true_one():
    bounded = "tensor<?x2xf32, #stablehlo.bounds<8, ?>>"
    body = f"%r = shape.shape_of %x : {bounded} -> tensor<2xindex>"
    assert run(body, "tensor<2xindex>", f"%x: {bounded}", np.ones((5, 2), np.float32)) == [5, 2]


@pytest.mark.parametrize(
    ("parameters", "line", "words"),
    [
        ("%x: tensor<?xindex>", "arith.constant 1 : index", "no bound"),
        ("%x: tensor<2xindex>", "stablehlo.abs %x : (tensor<2xindex>) -> tensor<?xindex>", "no bound"),
        ("", "arith.constant 256 : i8", "which is no s8"),
        ("", "arith.constant 1", "a number and its type"),
        ("%x: f32", "arith.addi %x, %x : f32", "works on integers"),
        ("%x: index", "arith.cmpi less, %x, %x : index", "must be one of eq, ne"),
        ("%x: index", "arith.adddi %x, %x : index", "did you mean arith.addi?"),
        ("%x: index", "tensor.from_elements %x : tensor<2xindex>", "has 1 elements"),
    ],
)
def test_refusals(parameters, line, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(f"func.func @main({parameters}) {{\n %r = {line}\n return\n}}\n")
