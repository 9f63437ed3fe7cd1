"""Rebuilds each computation on padded arrays, following sizes through tuples, loops and branches.

Which dimensions are dynamic is inferred from the entry's parameters and from the ops that set sizes, since dumps do not
mark them reliably on the instructions between.
"""

import functools
from collections.abc import Iterable, Sequence

from thunkwright.errors import ShapeError, UnsupportedError
from thunkwright.ir import Builder, Computation, Instr, Module, Shape, ops
from thunkwright.ir.arrays import Array
from thunkwright.ir.dtypes import S32
from thunkwright.ir.graph import called_from
from thunkwright.passes.expand.dynamic.boundary import is_dynamic, static_shape
from thunkwright.passes.expand.dynamic.rules import RULES, Padded, Site, reshaped

Value = Padded | list["Value"]

_SIZE_OPS = (ops.GetDimensionSize, ops.SetDimensionSize, ops.DynamicReshape)
_SIZE_CALLS = ("PadToStatic", "SliceToDynamic")


def pin_result_shape(module: Module) -> bool:
    """Keep the dynamic dimensions that the result declares, which passes that replace the root would lose."""
    if not _involves_sizes(module.instructions()):
        return False
    root = module.entry.root
    module.entry.root = Builder(module.entry, root).add(ops.OptBarrier(), root)
    return True


def pad_dynamic_shapes(module: Module) -> bool:
    """Make every shape static. A dynamic parameter or result of the entry becomes a tuple: see `static_shape`."""
    if not _involves_sizes(module.instructions()):
        return False
    entry = _Rebuilt(module.entry, [parameter.shape for parameter in module.entry.parameters])
    declared = module.entry.root.shape
    if (found := _widened(declared, _shape_of(entry.result))) != declared:
        raise UnsupportedError(
            f"the result is declared as {declared}, but its sizes are only known at run time",
            location=module.entry.root.location,
            remedy=f"declare it as {found}",
        )
    if any(is_dynamic(x.shape) for x in (module.entry.root, *module.entry.parameters)):
        module.attributes.pop("input_output_alias", None)  # its paths no longer lead to arrays
    module.entry = entry.finish(declared)
    return True


def _involves_sizes(instrs: Iterable[Instr]) -> bool:
    return any(
        instr.shape.dynamic
        or type(instr.op) in _SIZE_OPS
        or (type(instr.op) is ops.CustomCall and _target(instr) in _SIZE_CALLS)
        or (instr.shape.elements and is_dynamic(instr.shape))
        for instr in instrs
    )


def _with_static_callees(instr: Instr) -> ops.Op:
    """A reducer or the step of a scan may use sizes within itself. Loops and branches also pass them on."""

    def static(callee: Computation) -> Computation:
        if not _involves_sizes(x for computation in called_from([callee]) for x in computation.instructions):
            return callee
        rebuilt = _Rebuilt(callee, [parameter.shape for parameter in callee.parameters])
        if any(map(is_dynamic, [_shape_of(rebuilt.result), *(x.shape for x in callee.parameters)])):
            raise UnsupportedError(
                f"{instr.op.opcode} cannot pass dynamic arrays to or from {callee.name} (in {instr.name})",
                location=instr.location,
                remedy="make the array static with PadToStatic, and mask its padding",
            )
        return rebuilt.finish(_shape_of(rebuilt.result))

    passes_sizes = isinstance(instr.op, ops.While | ops.Conditional)
    return instr.op.map_called(static) if instr.op.called and not passes_sizes else instr.op


def _target(instr: Instr) -> str:
    return instr.op.custom_call_target if isinstance(instr.op, ops.CustomCall) else ""


def _shape_of(value: Value) -> Shape:
    if isinstance(value, list):
        return Shape.tuple_of(map(_shape_of, value))
    return value.array.shape._replace(dynamic=tuple(sorted(value.sizes)))


def _widened(first: Shape, second: Shape) -> Shape:
    """Dynamic wherever either is."""
    if first.is_tuple:
        return Shape.tuple_of(map(_widened, first.elements, second.elements))
    return first._replace(dynamic=tuple(sorted({*first.dynamic, *second.dynamic})))


def _packed(b: Builder, value: Value, shape: Shape) -> Instr:
    """`value` as an instruction of `static_shape(shape)`."""
    if isinstance(value, list):
        return b.pack([_packed(b, part, element) for part, element in zip(value, shape.elements, strict=True)])
    sizes = [value.size(d).instr for d in shape.dynamic]
    return b.pack([value.array.instr, *sizes]) if sizes else value.array.instr


def _unpacked(x: Array, shape: Shape) -> Value:
    if shape.is_tuple:
        return list(map(_unpacked, x.unpack(), shape.elements))
    array, *sizes = x.unpack()
    return Padded(array, dict(zip(shape.dynamic, sizes, strict=True)))


def _resized(x: Padded, sizes: dict[int, Padded], dims: Sequence[int]) -> dict[int, Array]:
    """The sizes of `x` with some set anew. One that is always the bound is no longer dynamic."""
    result = dict(x.sizes)
    for d, (size, _) in sizes.items():
        if not size.shape.compatible(Shape(S32)):
            raise ShapeError(f"the size of a dimension is an s32[], not {size.shape}", location=size.instr.location)
        if isinstance(size.instr.op, ops.Constant) and size.instr.op.literal.array == dims[d]:
            result.pop(d, None)
        else:
            result[d] = size.maximum(0).minimum(dims[d])
    return result


class _Rebuilt:
    """A static copy of a computation, for parameters of the given shapes. `finish` gives it a root."""

    def __init__(self, original: Computation, parameters: Sequence[Shape]) -> None:
        self.b = b = Builder(Computation(original.name))
        values: dict[Instr, Value] = {}
        for instr in original.instructions:
            b.origin = instr
            if isinstance(instr.op, ops.Parameter):
                shape = parameters[instr.op.number]
                parameter = b.computation.add(instr.op, (), static_shape(shape), like=instr)
                values[instr] = _unpacked(Array(b, parameter), shape)
            else:
                site = Site(b, instr, _with_static_callees(instr))
                values[instr] = self._visit(site, [values[x] for x in instr.operands])
        self.result = values[original.root]

    def finish(self, shape: Shape) -> Computation:
        computation = self.b.computation
        computation.root = _packed(self.b, self.result, shape)
        for instr in reversed(computation.instructions):
            computation.prune(instr)
        return computation

    def _visit(self, site: Site, operands: list[Value]) -> Value:
        b, op = self.b, site.op
        match op, operands:
            case ops.Tuple(), _:
                return operands
            case ops.GetTupleElement(index), [list(elements)]:
                return elements[index]
            case ops.OptBarrier(), [x]:
                return _unpacked(Array(b, b.add(op, _packed(b, x, _shape_of(x)))), _shape_of(x))
            case ops.AddDependency(), [x, Padded(token)]:
                return _unpacked(Array(b, b.add(op, _packed(b, x, _shape_of(x)), token.instr)), _shape_of(x))
            case ops.While(), [start]:
                return self._while(op, start)
            case ops.Conditional(), [Padded(selector), *arguments]:
                return self._conditional(op, selector, arguments)
        padded = [x for x in operands if isinstance(x, Padded)]
        if type(op) in _SIZE_OPS or _target(site.instr) in _SIZE_CALLS:
            return self._size_op(site, padded)
        if not is_dynamic(_shape_of(operands)):
            site.require(not _target(site.instr) or not is_dynamic(site.instr.shape), "a dynamic result")
            return _unpacked(site.emit(*(Array(b, _packed(b, x, _shape_of(x))) for x in operands)), site.shape)
        rule = next((RULES[cls] for cls in type(op).__mro__ if cls in RULES), None)
        site.require(rule, "a dynamic operand")
        assert rule
        result = rule(op, site, *padded)
        return [Padded(x, result.sizes) for x in result.array.unpack()] if site.shape.is_tuple else result

    def _size_op(self, site: Site, operands: list[Padded]) -> Value:
        shape = site.instr.shape
        match site.instr.op, operands:
            case ops.GetDimensionSize([d]), [x]:
                return Padded(x.size(d), {})
            case ops.SetDimensionSize([d]), [x, size]:
                return Padded(x.array, _resized(x, {d: size}, shape.dims))
            case ops.DynamicReshape(), [x, *sizes]:
                return reshaped(x, shape.dims, _resized(Padded(x.array, {}), dict(enumerate(sizes)), shape.dims))
            case ops.CustomCall("PadToStatic"), [x] if shape.compatible(static_shape(_all_dynamic(x.array.shape))):
                sizes = [Padded(x.size(d), {}) for d in range(x.array.rank)]
                return [Padded(x.masked(range(x.array.rank), 0), {}), *sizes]
            case ops.CustomCall("SliceToDynamic"), [x, *sizes] if x.array.shape.compatible(shape):
                if len(sizes) == shape.rank:
                    return Padded(x.array, _resized(x, {d: sizes[d] for d in shape.dynamic}, shape.dims))
        raise ShapeError(
            f"{site.instr.name} has the wrong operands or result for {_target(site.instr) or site.instr.op.opcode}",
            location=site.instr.location,
            remedy="a dynamic array stands for an array of its bounds and one s32[] for each dimension",
        )

    def _while(self, op: ops.While, start: Value) -> Value:
        state = _shape_of(start)
        body = _Rebuilt(op.body, [state])
        while (wider := _widened(state, _shape_of(body.result))) != state:
            state, body = wider, _Rebuilt(op.body, [wider])
        condition = _Rebuilt(op.condition, [state]).finish(op.condition.root.shape)
        loop = self.b.add(ops.While(condition, body.finish(state)), _packed(self.b, start, state))
        return _unpacked(Array(self.b, loop), state)

    def _conditional(self, op: ops.Conditional, selector: Array, arguments: list[Value]) -> Value:
        branches = [_Rebuilt(c, [_shape_of(x)]) for c, x in zip(op.branch_computations, arguments, strict=True)]
        shape = functools.reduce(_widened, (_shape_of(branch.result) for branch in branches))
        static = ops.Conditional(tuple(branch.finish(shape) for branch in branches))
        operands = [_packed(self.b, x, _shape_of(x)) for x in arguments]
        return _unpacked(Array(self.b, self.b.add(static, selector.instr, *operands)), shape)


def _all_dynamic(shape: Shape) -> Shape:
    return shape._replace(dynamic=tuple(range(shape.rank)))
