"""The grammar of modules and functions."""

from thunkwright.errors import Error, LimitError, Location, ParseError, ShapeError
from thunkwright.ir import Shape
from thunkwright.text.stablehlo.operation_parser import BLOCK, OP_NAME
from thunkwright.text.stablehlo.scanner import NAME, STRING, token
from thunkwright.text.stablehlo.size_parser import SizeParser
from thunkwright.text.stablehlo.tree import Attributes, Function, Program, Region, Signature, Value

_VISIBILITY = token(r"(public|private|nested)\b")
_RESOURCE = token(rf"({NAME}|{STRING})\s*:\s*({STRING})?|[{{}},]|true|false")
_EMPTY_REGION = token(r"\{\s*\}")


class Parser(SizeParser):
    def program(self) -> Program:
        try:
            while not self.at_end:
                self._declaration()
        except LimitError:
            raise
        except Error as error:
            if self._is_in_unfinished_line(error):
                raise self.cut_off("in the middle of this line") from None
            error.location = error.location or self.here()
            raise
        return self.parsed

    def _is_in_unfinished_line(self, error: Error) -> bool:
        """Half a word reads as an unknown name, which would hide the real fault."""
        if "cut off" in error.message or "\n" in self.text[self.position :].rstrip():
            return False
        return "}" not in self.text or any(self.text.count(a) > self.text.count(b) for a, b in ("{}", "()"))

    def _declaration(self) -> None:
        if self.at(("#", "!")):
            return self.alias_definition()
        if self.accept("{-#"):
            return self._resources()
        start, found = self.position, self.need(OP_NAME, "a module or a function")
        name, is_generic = found[1] or found[2], not found[1]
        if name in ("module", "builtin.module"):
            self._module(is_generic)
        elif name in ("func.func", "func"):
            self._function(is_generic, self.since(start))
        elif name == "sdy.mesh":
            self._mesh(is_generic)
        else:
            self.position = start
            raise self.expected("a module or a function")
        self.origin()
        return None

    def _module(self, is_generic: bool) -> None:
        attributes = self.parsed.attributes
        if is_generic:
            self._generic_head(attributes)
            self.expect("(")
        else:
            if self.at("@"):
                attributes["sym_name"] = self.symbol()
            self._attribute_clause(attributes)
        self.descend("{")
        if self.match(BLOCK):
            self.expect(":")
        while not self.accept("}"):
            if self.at_end:
                raise self.expected("'}'")
            self._declaration()
        self.ascend()
        if is_generic:
            self.expect(")")
            self._generic_tail(attributes)

    def _function(self, is_generic: bool, location: Location) -> None:
        attributes, self.references = Attributes(), []
        if is_generic:
            self._generic_head(attributes)
            self.expect("(")
            body = None if self.match(_EMPTY_REGION) else self._region()
            self.expect(")")
            self._generic_tail(attributes)
        else:
            body = self._pretty_function(attributes)
        name = attributes.typed("sym_name", str)
        if name in self.parsed.functions:
            raise ParseError(f"function @{name} is defined twice", location=location)
        if body is not None:
            has = Signature([x.shape for x in body.arguments], [x.shape for x in body.returned])
            for wanted, found in zip(attributes.typed("function_type", Signature), has, strict=True):
                if not Shape.tuple_of(wanted).compatible(Shape.tuple_of(found)):
                    problem = f"@{name} declares {Shape.tuple_of(wanted)}, but its body has {Shape.tuple_of(found)}"
                    raise ShapeError(problem, location=location)
            self.parsed.functions[name] = Function(name, attributes, body, self.references)

    def _pretty_function(self, attributes: Attributes) -> Region | None:
        def annotations(role: str) -> None:
            attributes[role].append(self.fields("{", Attributes()) if self.at("{") else Attributes())

        def argument() -> Value:
            value = self._typed_name() if self.at("%") else Value(self.type(), 1)
            annotations("arg_attrs")
            value.origin = self.origin()
            return value

        def result() -> Shape:
            shape = self.type()
            annotations("res_attrs")
            return shape

        visibility = self.match(_VISIBILITY)
        attributes.update(sym_name=self.symbol(), arg_attrs=[], res_attrs=[])
        attributes["sym_visibility"] = visibility[1] if visibility else "public"
        arguments, results = self.items("(", argument), []
        if self.accept("->"):
            results = self.items("(", result) if self.at("(") else [self.type()]
        attributes["function_type"] = Signature([x.shape for x in arguments], results)
        self._attribute_clause(attributes)
        is_declaration = attributes["sym_visibility"] != "public" and not any(x.name for x in arguments)
        return None if is_declaration and not self.at("{") and not self.at_end else self._region(arguments)

    def _mesh(self, is_generic: bool) -> None:
        if is_generic:
            self._generic_head(Attributes())
            self._generic_tail(Attributes())
            return
        name = self.symbol()
        self.expect("=")
        start = self.position
        self.skip_brackets()
        self.parsed.meshes[name] = self.text[start : self.position].strip()
        if self.at("{"):
            self.skip_brackets()

    def _resources(self) -> None:
        while not self.accept("#-}"):
            entry = self.need(_RESOURCE, "a resource or '#-}'")
            if entry[2]:
                self.parsed.resources[entry[1]] = Location(self.source, entry.start(2), len(entry[2]))
