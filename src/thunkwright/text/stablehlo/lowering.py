"""From the parsed tree to the IR: the table of rules, and what every rule has to hand."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunkwright.errors import Error, LimitError, ParseError, ShapeError, UnsupportedError
from thunkwright.ir import Builder, Computation, Instr, Module, Shape, ops
from thunkwright.ir.nesting import make_room
from thunkwright.ir.ops.base import one_or_tuple
from thunkwright.support import provenance
from thunkwright.text import entries, limits
from thunkwright.text.stablehlo.tree import Attributes, Function, Operation, Origin, Program, Region, Symbol, Value

_NEEDS_ESCAPE = re.compile(r"[^ !#-\[\]-~]")
_NOT_IN_A_NAME = re.compile(r"^\d|\W", re.ASCII)
_SHARDING = re.compile(r"\{(?:[\w\s\[\]<=,()]|\{[\w\s\[\]<=,()]*\})*\}", re.ASCII)


def quoted(text: str) -> str:
    """A string literal of HLO text."""

    def escape(found: re.Match[str]) -> str:
        if found[0] in '"\\':
            return "\\" + found[0]
        return "".join(f"\\{byte:03o}" for byte in found[0].encode(errors="surrogateescape"))

    return f'"{_NEEDS_ESCAPE.sub(escape, text)}"'


def braced(values: Sequence[object]) -> str:
    return "{" + ",".join(map(str, values)) + "}"


def identifier(name: str) -> str:
    return _NOT_IN_A_NAME.sub("_", name) or "_"


class Site(Builder):
    """One operation that is being lowered. A rule adds instructions, and returns those that hold the results."""

    def __init__(self, body: "Body", op: Operation) -> None:
        super().__init__(body.computation)
        self.body = body
        self.op = op
        self.attributes = op.attributes
        self.operands = [body.instr(value) for value in op.operands]
        self.shapes = [value.shape for value in op.results]

    @property
    def shape(self) -> Shape:
        """The declared result; several results are a tuple."""
        return one_or_tuple(self.shapes)

    def emit(self, op: ops.Op, operands: Sequence[Instr] | None = None, **attributes: str) -> Instr:
        """The instruction that gives the declared result, by default from all the operands."""
        instr = self.add(op, *(self.operands if operands is None else operands), shape=self.shape)
        if attributes:
            instr.attributes = {name: text for name, text in attributes.items() if text}
        return instr

    def bundle(self, values: Sequence[Instr]) -> Instr:
        return values[0] if len(values) == 1 else self.pack(values)

    def split(self, bundle: Instr, shapes: Sequence[Shape]) -> list[Instr]:
        """The inverse of `bundle`."""
        if len(shapes) == 1:
            return [bundle]
        return [self.add(ops.GetTupleElement(i), bundle, shape=shape) for i, shape in enumerate(shapes)]

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise ShapeError(f"{self.op.name} {problem}")

    def function(self, symbol: Symbol) -> Computation:
        if symbol.name not in self.body.lowering.functions:
            raise ParseError(f"function @{symbol.name} is not defined", location=symbol.location)
        return self.body.lowering.functions[symbol.name]


Lower = Callable[[Site], Instr | list[Instr]]


class Rule(NamedTuple):
    lower: Lower
    operands: int | None  # None: any number, as for `results` and `regions`
    results: int | None
    regions: int | None
    only_arrays: bool

    def apply(self, site: Site) -> Instr | list[Instr]:
        op = site.op
        counts = (len(site.operands), len(site.shapes), len(op.regions))
        if counts != self[1:4]:
            for what, wanted, count in zip(("operands", "results", "regions"), self[1:4], counts, strict=True):
                site.require(wanted in (None, count), f"has {count} {what}, but needs {wanted}")
        if self.only_arrays:
            for value in op.operands + op.results:
                if not value.shape.is_array:
                    site.require(False, f"works on tensors, not on {value.shape}")
        return self.lower(site)


RULES: dict[str, Rule] = provenance.Table()


def rule(
    *kinds: str, operands: int | None, results: int | None = 1, regions: int | None = 0, only_arrays: bool = True
) -> Callable[[Lower], Lower]:
    """Declare how ops of these names, in any dialect, become instructions."""

    def declare(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, operands, results, regions, only_arrays)))
        return lower

    return declare


def is_constant(value: Value) -> bool:
    """Whether a region can have its own copy of an outer value, and so need not be passed it."""
    op = value.definition
    if op is not None and op.kind == "broadcast_in_dim" and len(op.operands) == 1:
        op = op.operands[0].definition
    return op is not None and op.kind == "constant" and op.results[0].shape.size == 1


def passed_in(*regions: Region) -> list[Value]:
    """The outer values that must reach these regions as operands."""
    return list({value: None for region in regions for value in region.captured if not is_constant(value)})


class Body:
    """One computation that is being built, and the instruction for each value in it."""

    def __init__(self, lowering: "Lowering", name: str) -> None:
        self.lowering = lowering
        self.computation = Computation(identifier(name))
        self.builder = Builder(self.computation)
        self._instrs: dict[Value, Instr] = {}

    def nested(self, name: str) -> "Body":
        return Body(self.lowering, name)

    def instr(self, value: Value) -> Instr:
        if value not in self._instrs and value.definition:
            self._lower(value.definition)  # a constant of an enclosing region
        return self._instrs[value]

    def bind(self, values: Sequence[Value], instrs: Sequence[Instr]) -> None:
        self._instrs.update(zip(values, instrs, strict=True))

    def parameters(self, values: Sequence[Value]) -> list[Instr]:
        """One parameter for each value. This is how every body starts, so they are numbered from 0."""
        instrs = [
            self.builder.add(ops.Parameter(number), shape=value.shape, name=identifier(value.name[1:] or "arg"))
            for number, value in enumerate(values)
        ]
        self.bind(values, instrs)
        return instrs

    def bundled_parameter(self, shapes: Sequence[Shape]) -> list[Instr]:
        """One parameter that holds all of `shapes`, as loops and branches take it."""
        parameter = self.builder.add(ops.Parameter(0), shape=one_or_tuple(shapes), name="arg")
        return [parameter] if len(shapes) == 1 else self.builder.unpack(parameter)

    def run(self, region: Region) -> list[Instr]:
        """Lower the region's operations here, and give what it returns."""
        for op in region.operations:
            self._lower(op)
        return [self.instr(value) for value in region.returned]

    def finish(self, results: Sequence[Instr]) -> Computation:
        self.computation.root = results[0] if len(results) == 1 else self.builder.pack(results)
        self.lowering.check_depth(self.computation)
        return self.computation

    def _lower(self, op: Operation) -> None:
        site = Site(self, op)
        try:
            made = RULES[op.kind].apply(site)
            results = site.split(made, site.shapes) if isinstance(made, Instr) else made
            has = [x.shape for x in results]
            if has != site.shapes and not Shape.tuple_of(has).compatible(Shape.tuple_of(site.shapes)):
                site.require(False, f"gives {one_or_tuple(has)}, but is declared as {site.shape}")
            if op.attributes and isinstance(made, Instr) and made in site.added:
                _keep_annotations(op.attributes, made)
            if isinstance(frontend := op.attributes.get("mhlo.frontend_attributes"), Attributes):
                for instr in site.added if "_scheduling_group_id" in frontend else ():  # or the group gets gaps
                    instr.attributes = {**instr.attributes, "frontend_attributes": _frontend_text(frontend)}
        except Error as error:
            error.location = error.location or op.location
            raise
        metadata = self.lowering.metadata(op.origin) if op.origin else None
        for instr in site.added:
            instr.location = op.location
            if metadata:
                instr.attributes = {**instr.attributes, **metadata} if instr.attributes else metadata
        self.bind(op.results, results)


class Lowering:
    """What all the computations of one program share."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.functions: dict[str, Computation] = {}
        self._depths: dict[Computation, int] = {}
        self._metadata: dict[Origin | str, dict[str, str]] = {}

    def metadata(self, origin: Origin | str) -> dict[str, str]:
        if origin not in self._metadata:
            known = self.program.origins.get(origin, Origin()) if isinstance(origin, str) else origin
            named = {"op_type": known.op_type, "op_name": known.op_name, "source_file": known.file}
            fields = [f"{name}={quoted(text)}" for name, text in named.items() if text]
            fields += [f"source_line={known.line}"] if 0 < known.line < 2**31 else []
            self._metadata[origin] = {"metadata": "{" + " ".join(fields) + "}"} if fields else {}
        return self._metadata[origin]

    def check_depth(self, computation: Computation) -> None:
        callees = (callee for instr in computation.callers for callee in instr.op.called)
        depth = self._depths[computation] = 1 + max((self._depths.get(callee, 1) for callee in callees), default=0)
        if depth > limits.CALL_DEPTH:
            location = computation.callers[0].location
            raise LimitError(f"calls nest deeper than the limit of {limits.CALL_DEPTH}", location=location)
        make_room(depth)

    def function(self, function: Function) -> None:
        body = Body(self, function.name)
        parameters = body.parameters(function.body.arguments)
        for parameter, value in zip(parameters, function.body.arguments, strict=True):
            if value.origin:
                parameter.attributes = self.metadata(value.origin)
        for parameter, annotations in zip(
            parameters, function.attributes.listed("arg_attrs", Attributes), strict=False
        ):
            parameter.location = function.body.location
            _keep_annotations(annotations, parameter)
        self.functions[function.name] = body.finish(body.run(function.body))


def lower_program(program: Program, entry_name: str | None) -> Module:
    entry, lowering = _entry(program, entry_name), Lowering(program)
    try:
        for function in _callees_first(program, entry):
            lowering.function(function)
        name = identifier(program.attributes.typed("sym_name", str, entry.name))
        module = Module(name, lowering.functions[entry.name])
        module.attributes = _module_attributes(program.attributes, entry)
        if "num_partitions" in module.attributes and program.meshes:
            meshes = ", ".join(f"{name} = #sdy.mesh{axes}" for name, axes in program.meshes.items())
            module.attributes["frontend_attributes"] = f"{{xla.sdy.meshes={quoted(f'{{{meshes}}}')}}}"
    except Error as error:
        error.location = error.location or program.start
        raise
    number = 0
    for computation in module.computations():
        for named in [*computation.instructions, computation]:
            named.name = f"{named.name}.{(number := number + 1)}"  # type: ignore[attr-defined]
    return module


def _entry(program: Program, name: str | None) -> Function:
    functions = program.functions
    if not functions:
        raise ParseError("the text has no function", location=program.start)
    if name is not None:
        return entries.named(name, functions, "function")
    public = [f for f in functions.values() if f.attributes.get("sym_visibility", "public") == "public"]
    called = {symbol.name for function in functions.values() for symbol in function.references}
    uncalled = [f for f in functions.values() if f.name not in called]
    for candidates in ([functions["main"]] if "main" in functions else [], public, uncalled):
        if len(candidates) == 1:
            return candidates[0]
    problem = f"none of the {len(functions)} functions is the entry: {entries.listed(functions)}"
    raise ParseError(problem, location=program.start, remedy=entries.HOW_TO_CHOOSE)


def _callees_first(program: Program, entry: Function) -> list[Function]:
    done: dict[str, Function] = {}
    path = {entry.name: iter(entry.references)}
    while path:
        name = next(reversed(path))
        symbol = next(path[name], None)
        if symbol is None:
            del path[name]
            done[name] = program.functions[name]
        elif symbol.name in path:
            raise UnsupportedError(f"@{symbol.name} calls itself", location=symbol.location, remedy="use a while loop")
        elif symbol.name in program.functions and symbol.name not in done:
            path[symbol.name] = iter(program.functions[symbol.name].references)
    return list(done.values())


def _module_attributes(attributes: Attributes, entry: Function) -> dict[str, str]:
    found = {}
    aliases = {
        annotations.typed("tf.aliasing_output", int): number
        for number, annotations in enumerate(entry.attributes.listed("arg_attrs", Attributes))
        if "tf.aliasing_output" in annotations
    }
    if aliases:
        is_tuple = len(entry.body.returned) != 1
        pairs = [f"{braced([output] * is_tuple)}: ({number}, {{}}, may-alias)" for output, number in aliases.items()]
        found["input_output_alias"] = f"{{ {', '.join(pairs)} }}"
    for theirs, ours in (("mhlo.num_replicas", "replica_count"), ("mhlo.num_partitions", "num_partitions")):
        if (count := attributes.typed(theirs, int, 1)) > 1:
            found[ours] = str(count)
    return found


def _keep_annotations(attributes: Attributes, instr: Instr) -> None:
    kept: dict[str, Any] = {}
    sharding, frontend = attributes.get("mhlo.sharding"), attributes.get("mhlo.frontend_attributes")
    if isinstance(sharding, str) and _SHARDING.fullmatch(sharding):  # the other spelling is a binary proto
        kept["sharding"] = " ".join(sharding.split())
    if isinstance(frontend, Attributes) and (text := _frontend_text(frontend)) != "{}":
        kept["frontend_attributes"] = text
    if kept:
        instr.attributes = {**instr.attributes, **kept}


def _frontend_text(frontend: Attributes) -> str:
    return braced([f"{_frontend_key(key)}={quoted(text)}" for key, text in frontend.items() if isinstance(text, str)])


def _frontend_key(key: str) -> str:
    return ".".join(map(identifier, key.split(".")))
