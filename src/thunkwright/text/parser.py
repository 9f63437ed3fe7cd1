"""HLO text to a module. It checks syntax only: whether the shapes fit is for the verifier."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from thunkwright.errors import Error, LimitError, Location, ParseError, ShapeError, Source
from thunkwright.ir import ops
from thunkwright.ir.graph import NO_ATTRIBUTES, Computation, Instr, Module, called_from
from thunkwright.ir.nesting import make_room
from thunkwright.ir.shapes import Shape
from thunkwright.ir.spelling import CALLEE_ROLES, fields_of
from thunkwright.text import entries, limits
from thunkwright.text.attributes import READERS
from thunkwright.text.literals import read_literal
from thunkwright.text.scanner import ARRAY_SHAPE, CUT_OFF, NAME, STRING, Scanner, suggest

# XLA's opcodes that have no class. Any opcode may also take an asynchronous suffix.
_UNINTERPRETED = ("collective-reduce", "domain", "dot-general")
_ASYNCHRONOUS = ("-start", "-update", "-done")
_BRANCHES = ("true_computation", "false_computation")
_NOT_OPCODES = ("async", "elided-constant", "uninterpreted")
_NEVER_STARTED = ("constant", "elided-constant", "parameter", "uninterpreted")
_LATER_STEPS: dict[str, type[ops.Op]] = {"update": ops.Update, "done": ops.Done}

_HEADER = re.compile(r"HloModule\b[ \t]*%?([\w.-]*):?")
_TABLE = re.compile(r"(?:FileNames|FunctionNames|FileLocations|StackFrames)(?![\w.-])")
_TABLE_ROW = re.compile(rf"\d++\s++(?:{STRING}|\{{[^{{}}]*+\}})")
_ENTRY = re.compile(r"ENTRY(?![\w.-])")
_ABOUT_THE_ENTRY = re.compile(r"entry_computation_layout|input_output_alias|buffer_donor|allow_spmd_sharding")
_ELEMENT = re.compile(r"#\s*+(\d{1,9})")
_ROOT = re.compile(r"ROOT(?![\w.-])")
_KEY = re.compile(r"([A-Za-z_][\w-]*+)\s*+=")
_ELIDED = re.compile(r"\{\s*\.\.\.\s*\}")
_SHAPE_NEXT = re.compile(r"b?\(|\w++\[")
_CALL_NEXT = re.compile(r"[a-z][a-z0-9-]++\s*+\(")
# An instruction as XLA prints it, on one line. `_known_instruction` looks the parts up by their text.
_LINE = re.compile(
    rf" *+\n\s*+(ROOT )?%?({NAME}) = ({ARRAY_SHAPE}|\([^\n]*?\)) ([a-z][a-z0-9-]*+)\(([^()\n]*+)\)"
    rf'((?:[^,\n"]++|,(?! metadata=)|{STRING})*+)(?:, metadata=(\{{(?:[^{{}}"\n]++|{STRING})*+\}}))?([^\n]*+)'
    r"(?=\n\s*+[\w%}])"
)

_elided_constants = itertools.count()
Scope = dict[str, Instr]
T = TypeVar("T")


def parse_hlo(source: Source, entry: str | None = None) -> Module:
    parser = _Parser(source)
    try:
        return parser.module(entry)
    except ParseError as error:
        if error.location and CUT_OFF not in error.message and parser.is_cut_off_at(error.location.offset):
            error.message, error.remedy = f"{error.message}, and {CUT_OFF}", ""
        raise


class _Parser(Scanner):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.computations: dict[str, Computation] = {}
        self.call_depths: dict[Computation, int] = {}
        self.elements: dict[tuple[Instr, int], Instr] = {}
        self.nesting = 0
        self.known_ops: dict[tuple[str, ...], tuple[ops.Op, Mapping[str, str]]] = {}  # by their text

    def is_cut_off_at(self, offset: int) -> bool:
        text = self.text.rstrip()
        unfinished = not text.endswith("}") or text.count("{") > text.count("}")
        return unfinished and ("\n" in text or text.startswith("HloModule")) and "\n" not in text[offset:]

    def module(self, entry_name: str | None) -> Module:
        header = self.match(_HEADER)
        attributes = self._raw_attributes() if header else {}
        preamble = self._tables()
        entry = last = None
        while last is None or self.skip() < len(self.text):
            if (marker := self.match(_ENTRY)) and entry:
                self.fail(f"{entry.name} is already the ENTRY computation", marker.start())
            last = self._computation()
            entry = last if marker else entry
        if entry is None and "entry_computation_layout" in attributes:
            self.expected("the ENTRY computation")
        entry = entry or last
        if entry_name is not None and entry_name != entry.name:
            entry = entries.named(entry_name, self.computations, "computation")
            attributes = {key: value for key, value in attributes.items() if not _ABOUT_THE_ENTRY.match(key)}
        module = Module(header and header[1] or "module", entry)
        module.is_scheduled = attributes.pop("is_scheduled", "") == "true"
        module.attributes, module.preamble = attributes, preamble
        if entry_name is None:  # otherwise some of the rest may call the entry
            reached = set(called_from([entry]))
            module.uncalled = [c for c in self.computations.values() if c not in reached]
        return module

    def _tables(self) -> str:
        """The files and stack frames that metadata refers to."""
        tables = []
        while title := self.match(_TABLE):
            tables.append("\n".join([title[0], *(row[0] for row in iter(lambda: self.match(_TABLE_ROW), None))]))
        return "\n\n".join(tables)

    def _raw_attributes(self) -> dict[str, str]:
        attributes = {}
        while self.accept(","):
            key = self.need(_KEY, "an attribute, as in name=value")[1]
            attributes[key] = self.raw_value()
        return attributes

    def _computation(self) -> Computation:
        start = self.skip()
        name = self.name("a computation")
        if name in self.computations:
            self.fail(f"there is already a computation named {name}", start)
        if self.at("("):  # the signature only repeats what the body says
            self.bracketed()
            self.expect("->")
            self.shape()
        computation = self.computations[name] = self._body(name)
        computation.execution_thread = self._raw_attributes().get("execution_thread", "main").strip('"')
        return computation

    def _body(self, name: str) -> Computation:
        start = self.skip()
        self.expect("{")
        computation, root, instr = Computation(name), None, None
        scope: Scope = {}
        while True:
            line = _LINE.match(self.text, self.pos)
            if line and (known := self._known_instruction(line, computation, scope)):
                instr, is_root = known, bool(line[1])
            elif instr and self.accept("}"):
                break
            else:
                is_root = bool(self.match(_ROOT))
                instr = self._instruction(computation, scope)
                if line:
                    self._remember(line, instr)
            if is_root:
                if root:
                    raise ParseError(f"{root.name} is already the ROOT of {name}", location=instr.location)
                root = instr
        computation.root = root or instr
        depths = (self.call_depths[callee] for caller in computation.callers for callee in caller.op.called)
        self.call_depths[computation] = 1 + max(depths, default=0)
        self._check_nesting(self.call_depths[computation], start)
        return computation

    def _check_nesting(self, depth: int, start: int) -> None:
        if depth > limits.CALL_DEPTH:
            location = Location(self.source, start)
            raise LimitError(f"calls nest deeper than the limit of {limits.CALL_DEPTH}", location=location)
        make_room(depth)

    def _known_instruction(self, line: re.Match[str], computation: Computation, scope: Scope) -> Instr | None:
        """The fast path: most lines repeat a shape and an op that `_instruction` has read before."""
        _, name, shape_text, opcode, inside, _, metadata, _ = line.groups()
        shape, known = self.shapes.get(shape_text), self.known_ops.get(_op_text(line))
        if shape is None or known is None or name in scope:
            return None
        try:
            words = inside.replace("%", "").split(", ") if inside and opcode not in ("parameter", "constant") else ()
            operands = [scope.get(word) or self._known_long_operand(word, scope) for word in words]
        except KeyError:
            return None
        instr = scope[name] = computation.add(known[0], operands, shape, name)
        instr.attributes = {**known[1], "metadata": metadata} if metadata else known[1]
        start, self.pos = line.start(2), line.end()
        instr.location = Location(self.source, start, self.pos - start)
        return instr

    def _known_long_operand(self, text: str, scope: Scope) -> Instr:
        """Raises KeyError unless `text` is a name after a shape that is known to be its own."""
        shape, _, name = text.rpartition(" ")
        if self.shapes[shape] != scope[name].shape:
            raise KeyError(text)
        return scope[name]

    def _remember(self, line: re.Match[str], instr: Instr) -> None:
        one_of_a_kind = line[4] == "constant" and not isinstance(instr.op, ops.Constant)
        agrees = self.pos == line.end() and instr.attributes.get("metadata") == line[7] and instr.name == line[2]
        if agrees and not instr.control_predecessors and not one_of_a_kind:
            rest = {key: value for key, value in instr.attributes.items() if key != "metadata"}
            self.known_ops[_op_text(line)] = instr.op, rest or NO_ATTRIBUTES
            self.shapes[line[3]] = instr.shape

    def _instruction(self, computation: Computation, scope: Scope) -> Instr:
        start = self.skip()
        name = self.name("an instruction or '}'" if scope else "an instruction")
        if name in scope:
            self.fail(f"{computation.name} already has an instruction named {name}", start)
        self.expect("=")
        shape = None if _CALL_NEXT.match(self.text, self.skip()) else self.shape()
        instr = scope[name] = self._application(computation, scope, name, shape, start)
        return instr

    def _application(self, computation: Computation, scope: Scope, name: str, shape: Shape | None, start: int) -> Instr:
        """An opcode, its operands and its attributes. Without a name, it is nested in another's operands."""
        opcode_start = self.skip()
        opcode = self.name("an opcode")
        cls = self._op_class(opcode, opcode_start)
        values: dict[str, Any] = {}
        operands: tuple[Instr, ...] = ()
        if cls is ops.Parameter or cls is ops.Constant:
            self.expect("(")
            if cls is ops.Parameter:
                values["number"] = self.integer()
            elif shape is None:
                self.fail("a constant needs its shape", opcode_start)
            else:
                cls, values, operands = self._constant(computation, name, shape)
            self.expect(")")
        else:
            operands = self.listed(lambda: self._operand(computation, scope), "()")
        attributes, predecessors = self._attributes(cls, values, scope) if name else ({}, ())
        location = self.since(start)
        op = _make_op(cls, opcode, values, attributes, location)
        instr = computation.add(op, operands, shape or _infer(op, operands, location), name)
        instr.attributes, instr.location = attributes or NO_ATTRIBUTES, location
        parts = list(operands) if opcode == "constant" else []
        for part in parts:  # a shared location is how the printer knows a tuple constant
            part.location = location
            parts += part.operands
        for before in predecessors:
            computation.add_control_edge(before, instr)
        return instr

    def _op_class(self, opcode: str, start: int) -> type[ops.Op]:
        if opcode in ops.OPS and opcode not in _NOT_OPCODES:
            return ops.OPS[opcode]
        stem, _, step = opcode.rpartition("-")
        if opcode.endswith(_ASYNCHRONOUS) and stem in ops.OPS and stem not in _NEVER_STARTED:
            return _LATER_STEPS.get(step, ops.OPS[stem])  # a start is read as the op that it wraps
        if opcode not in _UNINTERPRETED and not opcode.endswith(_ASYNCHRONOUS):
            self.fail(f"{opcode} is not an opcode", start, suggest(opcode, [*ops.OPS, *_UNINTERPRETED]))
        return ops.Uninterpreted

    def _constant(
        self, computation: Computation, name: str, shape: Shape
    ) -> tuple[type[ops.Op], dict[str, Any], tuple[Instr, ...]]:
        if self.match(_ELIDED):
            return ops.ElidedConstant, {"identity": next(_elided_constants)}, ()
        if not shape.is_tuple:
            return ops.Constant, {"literal": read_literal(self, shape)}, ()
        self.expect("(")
        parts = []
        for number, element in enumerate(shape.elements):
            if number:
                self.expect(",")
            cls, values, operands = self._constant(computation, name, element)
            parts.append(computation.add(cls(**values), operands, element, f"{name}.part"))
        self.expect(")")
        return ops.Tuple, {}, tuple(parts)

    def _operand(self, computation: Computation, scope: Scope) -> Instr:
        start = self.skip()
        shape = self.shape() if _SHAPE_NEXT.match(self.text, start) else None
        if _CALL_NEXT.match(self.text, self.skip()):
            self.nesting += 1
            self._check_nesting(self.nesting, start)
            operand = self._application(computation, scope, "", shape, start)
            self.nesting -= 1
            return operand
        operand = self._defined(scope, "instruction")
        while index := self.match(_ELEMENT):
            operand = self._element(operand, int(index[1]), start)
        if shape and not shape.compatible(operand.shape):
            self.fail(f"{operand.name} is {operand.shape}, not {shape}", start)
        return operand

    def _element(self, whole: Instr, index: int, start: int) -> Instr:
        """`t#0` stands for a get-tuple-element, which all such operands share."""
        if not whole.shape.is_tuple or index >= len(whole.shape.elements):
            self.fail(f"{whole.name} is {whole.shape}, which has no element {index}", start)
        if (whole, index) not in self.elements:
            shape = whole.shape.elements[index]
            element = whole.parent.add(ops.GetTupleElement(index), [whole], shape, f"{whole.name}_{index}")
            self.elements[whole, index], element.location = element, self.since(start)
        return self.elements[whole, index]

    def _defined(self, table: Mapping[str, T], kind: str) -> T:
        start = self.skip()
        if (name := self.name(f"the {kind}'s name")) not in table:
            remedy = suggest(name, list(table)[-1000:]) or "define it before its first use"
            self.fail(f"no {kind} named {name} is defined above", start, remedy)
        return table[name]

    def _callee(self) -> Computation:
        if not self.at("{"):
            return self._defined(self.computations, "computation")
        self.nesting += 1
        self._check_nesting(self.nesting, self.pos)
        callee = self._body("nested")
        self.nesting -= 1
        return callee

    def _attributes(
        self, cls: type[ops.Op], values: dict[str, Any], scope: Scope
    ) -> tuple[dict[str, str], tuple[Instr, ...]]:
        """Put the op's own fields in `values`. Returns the other attributes, and the control predecessors."""
        fields, end = fields_of(cls), self.pos
        raw: dict[str, str] = {}
        predecessors: tuple[Instr, ...] = ()
        while self.accept(","):
            found = self.need(_KEY, "an attribute, as in name=value")
            key, field = found[1], fields.get(found[1])
            if key in values or key in raw:
                self.fail(f"{key} is given twice", found.start())
            if field and field.syntax:
                values[key] = READERS[field.syntax](self)
            elif field or key in CALLEE_ROLES:
                takes_any = cls in (ops.Uninterpreted, ops.Update, ops.Done)
                if not field and not takes_any and not (cls is ops.Conditional and key in _BRANCHES):
                    self.fail(f"{cls.opcode} has no attribute {key}", found.start())
                is_list = field.is_list if field else CALLEE_ROLES[key]
                values[key] = self.listed(self._callee) if is_list else self._callee()
            elif key == "control-predecessors":
                predecessors += self.listed(lambda: self._defined(scope, "instruction"))
            else:
                raw[key] = self.raw_value()
            end = self.pos
        self.pos = end
        return raw, predecessors


def _op_text(line: re.Match[str]) -> tuple[str, ...]:
    """All of a line that decides its op and its attributes, metadata aside."""
    opcode = line[4]
    if opcode == "constant":
        return line.group(4, 6, 8, 5, 3)
    return line.group(4, 6, 8, 5) if opcode == "parameter" else line.group(4, 6, 8)


def _make_op(cls: type[ops.Op], opcode: str, values: dict[str, Any], raw: dict[str, str], location: Location) -> ops.Op:
    """Build the op, taking out of `raw` what XLA spells otherwise than our fields."""
    if cls is ops.Uninterpreted:
        calls = [(role, c) for role, value in values.items() for c in (value if CALLEE_ROLES[role] else [value])]
        return ops.Uninterpreted(opcode, tuple(role for role, _ in calls), tuple(callee for _, callee in calls))
    if cls is ops.Update or cls is ops.Done:  # older texts repeat here what the start calls
        return cls(opcode.rpartition("-")[0])
    if cls is ops.Compare:
        kind, order = raw.pop("type", "FLOAT"), raw.pop("order", "PARTIAL")
        if kind not in ("FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED") or order not in ("PARTIAL", "TOTAL", "WEAK"):
            raise ParseError(f"compare cannot have type {kind} and order {order}", location=location)
        if order == "WEAK":
            raw.update(values, order=order)
            return ops.Uninterpreted(opcode)
        values["total_order"] = kind == "TOTALORDER" or order == "TOTAL"
    elif cls is ops.Conditional and (branches := tuple(values.pop(key) for key in _BRANCHES if key in values)):
        if len(branches) != 2 or values:
            raise ParseError(f"conditional needs {' and '.join(_BRANCHES)}, or branch_computations", location=location)
        values["branch_computations"] = branches
    elif cls is ops.Broadcast:
        values.setdefault("dimensions", ())
    elif cls is ops.Pad:
        values.setdefault("padding", ())
    for key, field in fields_of(cls).items():
        if field.is_required and key not in values:
            near = "".join(f"it has {other}: " for other in raw if suggest(other, [key]))
            raise ParseError(f"{opcode} needs the attribute {key}", location=location, remedy=f"{near}add {key}=...")
    return ops.Start(cls(**values)) if opcode.endswith("-start") else cls(**values)


def _infer(op: ops.Op, operands: tuple[Instr, ...], location: Location) -> Shape:
    """The shape of an instruction that is written without one."""
    try:
        if op.arity not in (None, len(operands)):
            raise ShapeError(f"{op.opcode} takes {op.arity} operands, not {len(operands)}")
        shape = op.infer([operand.shape for operand in operands], None)
    except Error as error:
        raise ParseError(error.message, location=location, remedy="write the shape before the opcode") from None
    if shape.rank > limits.RANK or max((len(path) for path, _ in shape.leaves()), default=0) > limits.NESTING:
        raise LimitError("the shape of this instruction is over the limit on rank or nesting", location=location)
    return shape
