"""A kernel for a GPU, and what its body can ask of the device. The simulator runs the very same LLVM text.

Each load and store ends in a comment that names its buffer, by which the simulator checks it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native.jit import with_routines
from thunkwright.codegen.values import ADDRESS, Value, llvm_type, pair
from thunkwright.errors import LimitError
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import PRED, S32, U8, U32, U64, DType
from thunkwright.target import Target

WARP = 32
MOST_THREADS = 1024  # in a block
VECTOR_BYTES = 16  # the widest load, and the alignment of every argument
SHARED_BYTES = 48 << 10  # what a kernel may declare
_MOST_PARAMETERS = 4095
SHARED = -1  # in the place of an argument's number

THREAD, BLOCK = "llvm.nvvm.read.ptx.sreg.tid.x", "llvm.nvvm.read.ptx.sreg.ctaid.x"
BARRIER, WARP_BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.all", "llvm.nvvm.bar.warp.sync"
PARTIAL_BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.count"
SHUFFLE, BUTTERFLY = "llvm.nvvm.shfl.sync.idx.i32", "llvm.nvvm.shfl.sync.bfly.i32"


class DevicePointer(Pointer):
    """Into one buffer, at a multiple of the size of whatever is loaded or stored through it."""

    __slots__ = ("buffer",)

    def __init__(self, address: Value, dtype: DType, buffer: int, frozen_at: int | None = None) -> None:
        super().__init__(address, dtype, frozen_at)
        self.buffer = buffer

    def cast(self, dtype: DType) -> "DevicePointer":
        return DevicePointer(self.address, dtype, self.buffer, self.frozen_at)

    def frozen(self) -> "DevicePointer":
        return DevicePointer(self.address, self.dtype, self.buffer, self.fn.depth)

    def __add__(self, elements: int | Value) -> "DevicePointer":
        return DevicePointer(super().__add__(elements).address, self.dtype, self.buffer, self.frozen_at)

    def __getitem__(self, offset: int | Value) -> Value:
        return (self + offset).load_run(1)[0]

    def __setitem__(self, offset: int | Value, value: Value | float) -> None:
        (self + offset).store_run([value if isinstance(value, Value) else self.fn.constant(self.dtype, value)])

    def access(self, count: int, writes: bool) -> str:
        """How an instruction that touches `count` elements here ends."""
        verb = "writes" if writes else "reads"
        return f"align {count * self.dtype.size} ; {verb} buffer {self.buffer} at {self.address.ref}"

    def load_run(self, count: int) -> list[Value]:
        """Neighbouring elements, in one instruction."""
        dtype, fn = self.dtype, self.fn
        if dtype is PRED:
            return [x.ne(0) for x in self.cast(U8).load_run(count)]
        if dtype.is_complex:
            parts = self.cast(dtype.real).load_run(2 * count)
            return list(map(pair, parts[::2], parts[1::2]))
        text = f"load {llvm_type(dtype, count)}, {self.address}, {self.access(count, writes=False)}"
        if self.frozen_at is None:
            run = fn.effect(dtype, count, text)
        else:
            run = fn.pure(dtype, count, text, self.address, floor=self.frozen_at)
        return [run.lane(lane) for lane in range(count)]

    def store_run(self, values: Sequence[Value]) -> None:
        assert values[0].dtype is self.dtype, f"storing {values[0].dtype} as {self.dtype}"
        if self.dtype is PRED:
            self.cast(U8).store_run([x.to(U8) for x in values])
        elif self.dtype.is_complex:
            self.cast(self.dtype.real).store_run([part for x in values for part in x.parts])
        else:
            run = Value(self.fn, self.dtype, len(values), "poison")
            for lane, x in enumerate(values):
                run = run.with_lane(lane, x)
            self.fn.line(f"store {run}, {self.address}, {self.access(len(values), writes=True)}")


class DeviceFrame:
    """What a kernel's body is given. `thread` and `block` are s32."""

    def __init__(self, name: str, target: Target) -> None:
        self.fn = Function(name, [], target)
        self.thread, self.block = (self.fn.call(register, S32) for register in (THREAD, BLOCK))
        self.shared_bytes = 0
        self.cooperates = False  # whether it has used shared memory or a barrier of the block

    def argument(self, number: int, dtype: DType) -> DevicePointer:
        """The kernel declares its parameters up to the last that it asks for."""
        if number >= _MOST_PARAMETERS:
            raise LimitError(
                f"one op has more than {_MOST_PARAMETERS} arrays, which is all that a GPU's kernel can be given",
                remedy="concatenate them in groups, with an opt-barrier after each",
            )
        parameters = self.fn.parameters
        parameters += [Value(self.fn, ADDRESS, 1, f"%p{n}") for n in range(len(parameters), number + 1)]
        return DevicePointer(parameters[number], dtype, number)

    def shared(self, dtype: DType, count: int) -> DevicePointer:
        """Memory that the threads of a block share, with undefined contents."""
        start = self.shared_bytes
        self._reserve(start + -(-count * dtype.size // VECTOR_BYTES) * VECTOR_BYTES)
        base = self.fn.pure(ADDRESS, 1, "addrspacecast ptr addrspace(3) @shared to ptr")
        return (DevicePointer(base, U8, SHARED) + start).cast(dtype)

    def _reserve(self, size: int) -> None:
        assert size <= SHARED_BYTES
        self.shared_bytes, self.cooperates = max(self.shared_bytes, size), True
        self.fn.declare("shared", f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align 16")

    def barrier(self) -> None:
        """Every thread of the block must reach it."""
        self.cooperates = True
        self.fn.call(BARRIER, None, self.fn.constant(S32, 0))

    def warp_barrier(self) -> None:
        self.fn.call(WARP_BARRIER, None, self.fn.constant(S32, -1))

    def shuffle(self, x: Value, lane: Value | int) -> Value:
        """The `x` of a lane of this warp. Every lane must take part."""
        return self._exchange(SHUFFLE, x, self.thread.like(lane))

    def butterfly(self, x: Value, distance: int) -> Value:
        """The `x` of the lane whose number is this one's xor `distance`."""
        return self._exchange(BUTTERFLY, x, self.thread.like(distance))

    def _exchange(self, name: str, x: Value, lane: Value) -> Value:
        if x.parts:
            return pair(*(self._exchange(name, part, lane) for part in x.parts))
        if x.dtype.size == 8:
            bits = x.bitcast(U64)
            low, high = (self._exchange(name, half.to(U32), lane).to(U64) for half in (bits, bits >> 32))
            return (low | (high << 32)).bitcast(x.dtype)
        storage = PRED if x.dtype is PRED else dtypes.unsigned(8 * x.dtype.size)
        word = self.fn.call(name, U32, lane.like(-1), x.bitcast(storage).to(U32), lane, lane.like(WARP - 1))
        return word.to(storage).bitcast(x.dtype)


class GuestFrame(DeviceFrame):
    """Lets a kernel's body run within another kernel, on the first `threads` of its block if it has barriers."""

    def __init__(
        self, host: DeviceFrame, arguments: Sequence[DevicePointer], thread: Value, block: Value, threads: int
    ) -> None:
        self._host, self._arguments, self._threads = host, arguments, threads
        self.fn, self.shared_bytes = host.fn, 0
        self._barrier: int = host._barrier + 1 if isinstance(host, GuestFrame) else 1  # the block's own is number 0
        self.thread, self.block = pinned(thread), pinned(block)

    def argument(self, number: int, dtype: DType) -> DevicePointer:
        return self._arguments[number].cast(dtype)

    def _reserve(self, size: int) -> None:
        self.shared_bytes = size
        self._host._reserve(size)

    def barrier(self) -> None:
        self.fn.call(PARTIAL_BARRIER, None, self.thread.like(self._barrier), self.thread.like(self._threads))


def pinned(x: Value) -> Value:
    """The same number. What is computed from it stays in the present scope."""
    return x.fn.effect(x.dtype, 1, f"add {x}, 0")


@dataclass(frozen=True, eq=False)
class DeviceKernel(Kernel):
    """`tasks` blocks of `threads` threads. It takes one pointer per buffer, and declares all its shared memory."""

    body: Callable[[DeviceFrame], None]  # type: ignore[assignment]
    threads: int = WARP  # whole warps
    repeatable: bool = True  # whether it gives the same bits in whatever order its threads run
    resident: int = 1  # blocks that a processor's registers must hold at once

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.tasks, 1, 1

    @property
    def block(self) -> tuple[int, int, int]:
        return self.threads, 1, 1

    def define(self, symbol: str, target: Target) -> DeviceFrame:  # type: ignore[override]
        frame = DeviceFrame(symbol, target)
        self.body(frame)
        return frame


def definitions(kernels: Sequence[Function]) -> tuple[dict[str, str], str]:
    """What a module of kernels holds: its globals by name, and each kernel followed by the routines that it calls."""
    functions = dict(with_routines(kernels))
    defined = {fn.name for fn in functions}
    declared = {name: text for fn in functions for name, text in fn.globals.items() if name not in defined}
    texts = (
        fn.text().replace("define", "define" + " internal" * is_routine, 1) for fn, is_routine in functions.items()
    )
    return declared, "\n".join(texts)
