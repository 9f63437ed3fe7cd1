"""An LLVM function under construction, with structured control flow.

A pure instruction goes to the outermost scope where its operands exist, and is shared with an equal one there. That
does the work of LLVM's hoisting and CSE passes for almost nothing. A value must not be used after its scope ends:
carry it out in a `Variable`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Operand, Value, literal, llvm_type, pair
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S64, DType
from thunkwright.target import Target


@dataclass(frozen=True)
class Routine:
    """A function that programs share: it is built and compiled once per process and target.

    Its name must determine its code, so the name spells out whatever `build` depends on.
    """

    name: str
    parameters: tuple[DType, ...] = field(compare=False)
    build: Callable[[Function], None] = field(compare=False)
    result: DType | None = field(default=None, compare=False)

    def define(self, target: Target) -> Function:
        fn = Function(self.name, self.parameters, target, self.result)
        self.build(fn)
        return fn


class Variable:
    """A mutable value. LLVM turns it into registers."""

    def __init__(self, initial: Value) -> None:
        fn = initial.fn
        self._parts = [(part, fn.allocate(part.type)) for part in initial.parts or (initial,)]
        self.fn, self.dtype, self.lanes = fn, initial.dtype, initial.lanes
        self.set(initial)

    def get(self) -> Value:
        parts = [like.fn.effect(like.dtype, like.lanes, f"load {like.type}, {slot}") for like, slot in self._parts]
        return pair(*parts) if len(parts) == 2 else parts[0]

    def set(self, value: Operand) -> None:
        value = self._parts[0][0].like(value).splat(self.lanes)
        for part, (like, slot) in zip(value.parts or (value,), self._parts, strict=True):
            assert part.dtype is like.dtype, f"storing {part.dtype} in a variable of {like.dtype}"
            like.fn.line(f"store {part}, {slot}")


class Function:
    def __init__(self, name: str, parameters: Sequence[DType], target: Target, result: DType | None = None) -> None:
        self.name = name
        self.target = target
        self.result = result
        self.parameters = [Value(self, dtype, 1, f"%p{number}") for number, dtype in enumerate(parameters)]
        self.globals: dict[str, str] = {}  # symbol to its declaration or definition
        self.routines: dict[str, Routine] = {}
        self.is_cold = False
        self.depth = 0
        self._slots: list[str] = []
        self._lines: list[list[str]] = [[]]
        self._known: list[dict[str, str]] = [{}]
        self._made: dict[str, Value] = {}  # by `once`, in the scopes that are still open
        self._deferred: dict[int, int] = {}  # from a scope's depth to that of the branch which takes its instructions
        self._count = 0

    def text(self) -> str:
        """The definition. A module also needs `globals`."""
        signature = f"{llvm_type(self.result) if self.result else 'void'} @{self.name}"
        header = f"define {signature}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, *self._slots, *self._lines[0], "unreachable" if self.result else "ret void", "}"])

    # Instructions

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def line(self, text: str) -> None:
        self._lines[-1].append(text)

    def effect(self, dtype: DType, lanes: int, text: str) -> Value:
        """An instruction that stays where it is written."""
        self._count += 1
        ref = f"%v{self._count}"
        self._lines[-1].append(f"{ref} = {text}")
        return Value(self, dtype, lanes, ref, self.depth)

    def pure(self, dtype: DType, lanes: int, text: str, *operands: Value, floor: int = 0) -> Value:
        depth = floor
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        if depth in self._deferred and text not in self._known[depth]:
            depth = self._deferred[depth]
        known = self._known[depth]
        ref = known.get(text)
        if ref is None:
            self._count += 1
            ref = known[text] = f"%v{self._count}"
            self._lines[depth].append(f"{ref} = {text}")
        return Value(self, dtype, lanes, ref, depth)

    def once(self, key: str, make: Callable[[], Value]) -> Value:
        """Shares a pure value that takes branches to make, as `pure` shares an instruction. It is not hoisted."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, dtype: DType, number: Any, lanes: int = 1) -> Value:
        """A Python number in every lane. For a type that is held as bits, `number` is those bits."""
        if dtype.is_complex:
            return pair(self.constant(dtype.real, number.real, lanes), self.constant(dtype.real, number.imag, lanes))
        text = literal(dtype, number)
        value = Value(self, dtype, lanes, text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})")
        value.uniform = number
        return value

    def element(self, scalar: NDArray[Any] | np.generic) -> Value:
        """A NumPy scalar of any element type, bit for bit."""
        array = np.asarray(scalar)
        dtype = dtypes.from_numpy(array.dtype)
        if dtype.is_complex:
            return pair(self.element(array.real), self.element(array.imag))
        if dtype.numpy.kind in "biu" or (dtype.bits >= 32 and not np.isnan(array)):
            return self.constant(dtype, array.item())
        bits = dtypes.unsigned(8 * dtype.size)
        raw = self.constant(bits, array.view(bits.numpy).item())
        return raw.bitcast(dtype) if dtype.bits >= 32 else self.constant(dtype, raw.uniform)

    def vector(self, dtype: DType, numbers: Sequence[float]) -> Value:
        """A constant with one number per lane."""
        if len(numbers) == 1:
            return self.constant(dtype, numbers[0])
        listed = ", ".join(f"{llvm_type(dtype)} {literal(dtype, number)}" for number in numbers)
        return Value(self, dtype, len(numbers), f"<{listed}>")

    def index(self, number: int | Value) -> Value:
        return number if isinstance(number, Value) else self.constant(S64, number)

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    # Memory

    def allocate(self, type_: str, alignment: str = "") -> Value:
        ref = "%" + self.fresh()
        self._slots.append(f"{ref} = alloca {type_}{alignment}")
        return Value(self, ADDRESS, 1, ref)

    def stack(self, dtype: DType, count: int) -> Pointer:
        """A small array on the stack. It ends up in registers if every access has a constant offset."""
        return Pointer(self.allocate(f"[{count * dtype.size} x i8]", ", align 64"), dtype)

    def table(self, array: NDArray[Any]) -> Pointer:
        """A read-only array that is part of the code."""
        data = array.tobytes()
        name = "table." + hashlib.sha1(data, usedforsecurity=False).hexdigest()
        if name not in self.globals:
            escaped = "\\" * bool(data) + data.hex("\\")
            self.globals[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
        return Pointer(Value(self, ADDRESS, 1, f"@{name}"), dtypes.from_numpy(array.dtype), frozen_at=0)

    # Calls

    def declare(self, name: str, declaration: str) -> None:
        self.globals[name] = declaration

    def call_text(self, name: str, result: str, *arguments: Value) -> str:
        if name not in self.globals and name != self.name:
            self.declare(name, f"declare {result} @{name}({', '.join(argument.type for argument in arguments)})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    @overload
    def call(self, name: str, result: DType, *arguments: Value, lanes: int = 1, pure: bool = False) -> Value: ...
    @overload
    def call(self, name: str, result: None, *arguments: Value) -> None: ...
    def call(
        self, name: str, result: DType | None, *arguments: Value, lanes: int = 1, pure: bool = False
    ) -> Value | None:
        """Call an intrinsic, or a symbol that the loader can find."""
        if result is None:
            self.line(self.call_text(name, "void", *arguments))
            return None
        text = self.call_text(name, llvm_type(result, lanes), *arguments)
        return self.pure(result, lanes, text, *arguments) if pure else self.effect(result, lanes, text)

    def use(self, routine: Routine) -> str:
        """The name by which to `call` a shared routine."""
        if routine.name != self.name:
            self.routines[routine.name] = routine
        return routine.name

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._lines.append([])
        self._known.append({})
        self.depth += 1
        made = len(self._made)
        yield
        while len(self._made) > made:
            self._made.popitem()
        self.depth -= 1
        self._known.pop()
        inner = self._lines.pop()
        self._lines[-1].extend(inner)

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        label = self.fresh("when")
        with self.scope():
            weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
            self.line(f"br {condition}, label %{label}, label %{label}.end{weights}\n{label}:")
            yield
            self.line(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def only_when(self, condition: Value) -> Iterator[None]:
        """A branch that is there to save work: its instructions are hoisted out of loops, but not just out of it."""
        outer, here = self._deferred, self.depth
        with self.when(condition):
            self._deferred = {k: self.depth if v == here else v for k, v in (outer | {here: here}).items()}
            yield
        self._deferred = outer

    @contextmanager
    def loop(self, start: int | Value, stop: int | Value, step: int | Value = 1) -> Iterator[Value]:
        """Counts up, in s64."""
        label = self.fresh("for")
        first, limit = self.index(start), self.index(stop)
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            enter = f"br label %{label}.in"
        else:
            enter = f"br {first < limit}, label %{label}.in, label %{label}.end"
        with self.scope():
            self.line(f"{enter}\n{label}.in:\nbr label %{label}\n{label}:")
            counter = self.effect(S64, 1, f"phi i64 [{first.ref}, %{label}.in], [%{label}.next, %{label}.latch]")
            yield counter
            self.line(
                f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add nsw {counter}, {self.index(step).ref}\n"
                f"%{label}.more = icmp slt i64 %{label}.next, {limit.ref}\n"
                f"br i1 %{label}.more, label %{label}, label %{label}.end\n{label}.end:"
            )

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loops until the function that it yields is given a true condition."""
        label = self.fresh("repeat")

        def leave_if(condition: Value) -> None:
            stay = self.fresh("stay")
            self.line(f"br {condition}, label %{label}.end, label %{stay}\n{stay}:")

        with self.scope():
            self.line(f"br label %{label}\n{label}:")
            yield leave_if
            self.line(f"br label %{label}\n{label}.end:")

    def leave(self, result: Value | None = None) -> None:
        self.line(f"ret {'void' if result is None else result}\n{self.fresh('dead')}:")


def module_text(functions: Sequence[Function]) -> str:
    """An LLVM module that defines `functions`, which all have one target."""
    target, defined = functions[0].target, {fn.name for fn in functions}
    shared = {name: text for fn in functions for name, text in fn.globals.items() if name not in defined}
    width = f'"min-legal-vector-width"="{8 * target.vector_bytes}" "prefer-vector-width"="{8 * target.vector_bytes}"'
    head = f'target triple = "{target.triple}"'
    return "\n".join(
        [head, *shared.values(), *(fn.text() for fn in functions), f"attributes #0 = {{ nounwind {width} }}\n"]
    )
