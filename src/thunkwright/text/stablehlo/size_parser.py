"""The pretty form of the `arith`, `tensor` and `shape` dialects, and the result types that they leave unsaid."""

from collections.abc import Callable

from thunkwright.ir import Shape, dtypes
from thunkwright.text.stablehlo.attribute_parser import ANY_SHAPE, unbounded
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.operation_parser import SIZE_DIALECTS, OperationParser
from thunkwright.text.stablehlo.scanner import STRING, token
from thunkwright.text.stablehlo.tree import Operation, Signature

_SIZE, _TRUTH = Shape(dtypes.S64), Shape(dtypes.PRED)
_NEXT_OPERAND = token(r",(?=\s*%)")
_HINT = token(r"(?:overflow|fastmath)\s*<[\w, ]*>|(?:exact|nneg|to_nearest_even)\b")
_MESSAGE = token(rf",\s*{STRING}")
_ARROW = token(r"->|(?:to|into)\b")

# The attribute that stands first, with no keyword.
_LEADING = {"shape.const_shape": "shape", "shape.const_size": "value", "shape.const_witness": "passing"}
_WITHOUT_OPERANDS = (*_LEADING, "tensor.empty")
_GIVE_A_SIZE = ("tensor.dim", "tensor.rank", "shape.const_size", "shape.index_to_size", "shape.size_to_index")
_GIVE_A_TRUTH = (
    "shape.const_witness", "shape.cstr_broadcastable", "shape.cstr_eq", "shape.cstr_require", "shape.assuming_all",
    "shape.shape_eq", "shape.is_broadcastable",
)  # fmt: skip
_GIVE_A_SHAPE = ("shape.from_extents", "shape.from_extent_tensor")


def _longest(op: Operation) -> int:
    return max((x.shape.size for x in op.operands), default=0)


# How many sizes a shape has, for the ops that may declare it as `!shape.shape` or `tensor<?xindex>`.
_LENGTHS: dict[str, Callable[[Operation], int]] = {
    "shape.const_shape": lambda op: len(op.attributes.integers("shape")),
    "shape.shape_of": lambda op: sum(x.shape.rank for x in op.operands),
    "shape.from_extents": lambda op: len(op.operands),
    "shape.concat": lambda op: sum(x.shape.size for x in op.operands),
} | dict.fromkeys(
    ("shape.broadcast", "shape.any", "shape.max", "shape.min", "shape.to_extent_tensor", "shape.from_extent_tensor",
     "tensor.cast"),
    _longest,
)  # fmt: skip


class SizeParser(OperationParser):
    def _signature(self, op: Operation, is_pretty: bool, count: int) -> Signature:
        if is_pretty and op.kind.startswith(SIZE_DIALECTS):
            inputs, results = None, self._pretty_results(op)
        else:
            inputs, results = super()._signature(op, is_pretty, count)
        if op.kind == "arith.constant" and isinstance(op.attributes.get("value"), Dense):
            op.kind = "constant"
        has = [x.shape for x in op.operands]
        if inputs is not None and ANY_SHAPE in inputs and len(inputs) == len(has):
            inputs = [x if said is ANY_SHAPE and x.rank == 1 else said for x, said in zip(has, inputs, strict=True)]
        results = [self._settled(op, i) if shape is ANY_SHAPE else shape for i, shape in enumerate(results)]
        return Signature(has if inputs is None else inputs, results)

    def _settled(self, op: Operation, number: int) -> Shape:
        if op.kind == "shape.assuming" and op.regions and number < len(op.regions[0].returned):
            return op.regions[0].returned[number].shape
        if op.kind not in _LENGTHS:
            raise unbounded(op.location)
        return Shape(dtypes.S64, (_LENGTHS[op.kind](op),))

    def _pretty_results(self, op: Operation) -> list[Shape]:
        if op.kind == "arith.constant":
            return [self._scalar_or_dense(op)]
        self._operands(op)
        if op.kind == "shape.assuming":
            results = self.types() if self.accept("->") else []
            op.regions = [self._region()]
        if self.at("{"):
            self.fields("{", op.attributes)
        if op.kind == "shape.assuming":
            return results
        listed = self.types() if self.accept(":") else []
        return self.types() if listed and self.match(_ARROW) else [self._implied_result(op, listed)]

    def _scalar_or_dense(self, op: Operation) -> Shape:
        if self.at("{"):
            self.fields("{", op.attributes)
        start, op.attributes.locations["value"] = self.position, self.here()
        value = op.attributes["value"] = self.attribute()
        if isinstance(value, Dense):
            return value.shape
        if (colon := self.text.find(":", start, self.position)) >= 0 and not self.text[start].isalpha():
            self.move_to(colon + 1)  # the attribute took the type with it
            return self.type()
        if type(value) is not bool:
            raise op.attributes.wrong("value", "a number and its type, or a dense<...> constant")
        return _TRUTH

    def _operands(self, op: Operation) -> None:
        if op.kind in _LEADING:
            op.attributes[_LEADING[op.kind]] = self.attribute()
        elif op.kind in ("arith.cmpi", "arith.cmpf"):
            op.attributes.locations["predicate"] = self.here()
            op.attributes["predicate"] = self.string() if self.at('"') else self.word("a predicate")
            self.expect(",")
        if op.kind not in _WITHOUT_OPERANDS and self.at("%"):
            op.operands.append(self._use())
            while self.match(_NEXT_OPERAND) or (op.kind == "tensor.insert" and self.accept("into")):
                op.operands.append(self._use())
        if op.kind in ("tensor.collapse_shape", "tensor.expand_shape"):  # static types say all that these lists do
            self.skip_brackets()
            if self.accept("output_shape"):
                self.skip_brackets()
        elif self.at(("[", "(")):
            op.operands += self.items(self.text[self.position], self._use)
        while self.match(_HINT) or self.match(_MESSAGE):
            pass

    def _implied_result(self, op: Operation, listed: list[Shape]) -> Shape:
        if op.kind in _GIVE_A_SIZE:
            return _SIZE
        if op.kind in _GIVE_A_TRUTH:
            return _TRUTH
        if op.kind in _GIVE_A_SHAPE:
            return ANY_SHAPE
        if not listed:
            raise self.expected("':'")
        if op.kind in ("arith.cmpi", "arith.cmpf"):
            return listed[0].with_dtype(dtypes.PRED)
        return Shape(listed[0].dtype) if op.kind == "tensor.extract" else listed[-1]
