"""What the runtime adds to the kernel language: procedures, structs and atomics.

Every value that crosses a call or sits in a struct is a word, an s64. Addresses are words too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value
from thunkwright.ir.dtypes import PRED, S32, S64, DType

Word = Value | int
WORD = 8
PTHREAD_OBJECT_BYTES = 64  # the most that a mutex, a condition variable or a thread's attributes take


def memory(address: Value, dtype: DType = S64) -> Pointer:
    return Pointer(address.to(ADDRESS), dtype)


def call(fn: Function, callee: str | Value, *arguments: Word) -> Value:
    """Call a C function, by name or by address, whose arguments and result are integers or pointers.

    It must not be variadic, and any argument after the eighth must be a whole word: Apple packs the rest on the stack.
    """
    words = [fn.index(argument).to(S64) for argument in arguments]
    if isinstance(callee, str):
        return fn.call(callee, S64, *words)
    return fn.effect(S64, 1, f"call i64 {callee.to(ADDRESS).ref}({', '.join(map(str, words))})")


def call_variadic(fn: Function, name: str, named: Sequence[Word], others: Sequence[Word]) -> Value:
    """Call a C function whose parameters end in `...`. On Apple's processors the others go on the stack."""
    parameters = ", ".join([*["i64"] * len(named), "..."])
    words = ", ".join(str(fn.index(argument).to(S64)) for argument in (*named, *others))
    fn.declare(name, f"declare i64 @{name}({parameters})")
    return fn.effect(S64, 1, f"call i64 ({parameters}) @{name}({words})")


def as_int(result: Value) -> Value:
    """The result of a C function that returns an `int`, which leaves the top of the word undefined."""
    return result.to(S32)


def symbol(fn: Function, name: str) -> Value:
    """The address of data that the loader supplies."""
    fn.declare(name, f"@{name} = external global i8")
    return Value(fn, ADDRESS, 1, f"@{name}").to(S64)


def round_up(number: Value, power_of_two: Word) -> Value:
    return (number + (power_of_two - 1)) & -power_of_two


def leave_if(condition: Value, result: Word = 0) -> None:
    """Return from the procedure."""
    fn = condition.fn
    with fn.when(condition):
        fn.leave(fn.index(result))


def start_thread(function: Value, argument: Word) -> Value:
    """Run `function(argument)` on a thread that nobody joins. False if the system refuses one."""
    fn, thread = function.fn, function.fn.stack(S64, 1)
    attributes = fn.stack(S64, PTHREAD_OBJECT_BYTES // WORD).address
    call(fn, "pthread_attr_init", attributes)
    if stack_bytes := fn.target.system.thread_stack_bytes:
        call(fn, "pthread_attr_setstacksize", attributes, stack_bytes)
    started = as_int(call(fn, "pthread_create", thread.address, attributes, function, argument)).eq(0)
    call(fn, "pthread_attr_destroy", attributes)
    with fn.when(started):
        call(fn, "pthread_detach", thread[0])
    return started


def c_string(fn: Function, text: str) -> Value:
    """The address of a constant."""
    return fn.table(np.frombuffer(text.encode() + b"\0", np.uint8)).address.to(S64)


class Procedure:
    """Decorates `body(fn, *words)`, which returns a word or nothing. Calling it emits a call."""

    def __init__(self, body: Callable[..., Word | None], name: str = "") -> None:
        self._body = body
        self.arity = body.__code__.co_argcount - 1
        self.routine = Routine(f"thunkwright_{name or body.__name__}", (S64,) * self.arity, self._build, S64)

    def _build(self, fn: Function) -> None:
        result = self._body(fn, *fn.parameters)
        fn.leave(fn.index(0 if result is None else result).to(S64))

    def __call__(self, fn: Function, *arguments: Word) -> Value:
        return call(fn, fn.use(self.routine), *arguments)

    def address(self, fn: Function) -> Value:
        name = fn.use(self.routine)
        fn.declare(name, f"declare i64 @{name}({', '.join(['i64'] * self.arity)})")
        return Value(fn, ADDRESS, 1, f"@{name}").to(S64)


class Atomic:
    """A word that threads share. Loads acquire and stores release; the rest is sequentially consistent."""

    def __init__(self, address: Value) -> None:
        self.address = address
        self._fn = address.fn
        self._pointer = address.to(ADDRESS)

    def load(self) -> Value:
        return self._fn.effect(S64, 1, f"load atomic i64, {self._pointer} acquire, align 8")

    def store(self, value: Word) -> None:
        self._fn.line(f"store atomic {self._fn.index(value)}, {self._pointer} release, align 8")

    def add(self, amount: Word) -> Value:
        """Returns the sum."""
        return self._fn.effect(S64, 1, f"atomicrmw add {self._pointer}, {self._fn.index(amount)} seq_cst") + amount

    def swap(self, value: Word) -> Value:
        """Returns what it was."""
        return self._fn.effect(S64, 1, f"atomicrmw xchg {self._pointer}, {self._fn.index(value)} seq_cst")

    def swap_if(self, expected: Word, value: Word) -> Value:
        """Store `value` if the word is `expected`, and say whether it was."""
        fn, outcome = self._fn, self._fn.fresh()
        fn.line(f"%{outcome} = cmpxchg {self._pointer}, {fn.index(expected)}, {fn.index(value)} seq_cst seq_cst")
        return fn.effect(PRED, 1, f"extractvalue {{i64, i1}} %{outcome}, 1")


def fence(fn: Function) -> None:
    """Keep earlier stores ahead of later loads."""
    fn.line("fence seq_cst")


class _Member:
    def __init__(self, at: int | None = None, dtype: DType = S64) -> None:
        self.at = at
        self.dtype = dtype
        self.offset = 0


class Field(_Member):
    """A member of a struct, which follows the one before unless it is `at` an offset. Reading it emits a load."""

    def __get__(self, struct: Struct, owner: type) -> Value:
        return memory(struct.address + self.offset, self.dtype).load().to(S64)

    def __set__(self, struct: Struct, value: Word) -> None:
        memory(struct.address + self.offset, self.dtype).store(struct.address.fn.index(value).to(self.dtype))


class AtomicField(_Member):
    def __get__(self, struct: Struct, owner: type) -> Atomic:
        return Atomic(struct.address + self.offset)


class Struct:
    """A view of the memory at an address. A subclass lists its fields, which Python can also fill and read."""

    size: ClassVar[int]
    words: ClassVar[dict[str, int]]  # the position of each field, counted in words

    def __init_subclass__(cls, alignment: int = WORD) -> None:
        end, cls.words = 0, {}
        for name, member in vars(cls).items():
            if isinstance(member, _Member):
                member.offset = end if member.at is None else member.at
                cls.words[name], end = member.offset // WORD, member.offset + WORD
        cls.size = -(-end // alignment) * alignment

    def __init__(self, address: Value) -> None:
        self.address = address

    def address_of(self, field: str) -> Value:
        return self.address + self.words[field] * WORD

    @classmethod
    def on_stack(cls, fn: Function) -> Self:
        return cls(fn.stack(S64, cls.size // WORD).address.to(S64))

    @classmethod
    def item(cls, array: Value, position: Word) -> Self:
        return cls(array + position * cls.size)

    @classmethod
    def pack(cls, **values: Any) -> list[int]:
        """The words of one struct. A field that is not given is zero."""
        words = [0] * (cls.size // WORD)
        for name, value in values.items():
            words[cls.words[name]] = int(value)
        return words
