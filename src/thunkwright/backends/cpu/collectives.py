"""Kernels for collectives, and Python functions for the other ops that reach beyond their device."""

import zlib
from collections.abc import Sequence

import numpy as np

from thunkwright.codegen.kernel import Frame, Kernel
from thunkwright.codegen.values import Value
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.ir.dtypes import S64, U32
from thunkwright.ir.groups import DeviceGrid
from thunkwright.ir.ops.collectives import kind_of
from thunkwright.runtime.core.language import WORD, Procedure, call, memory, symbol
from thunkwright.runtime.devices import messages
from thunkwright.runtime.devices.in_python import in_python
from thunkwright.runtime.devices.messages import Exchange, Flow, Link, Peers
from thunkwright.scheduling.buffers.steps import Buffer, Compute, View
from thunkwright.thunks.emitter import Call

_NATIVE = (ops.AllGather, ops.AllToAll, ops.CollectivePermute, ops.CollectiveBroadcast)
_IN_PYTHON = (ops.RaggedAllToAll, ops.CollectiveMetadata, ops.Send, ops.Infeed, ops.Outfeed)


def _link(frame: Frame) -> Value:
    return call(frame.fn, "pthread_getspecific", memory(symbol(frame.fn, messages.LINK_KEY_SYMBOL), U32)[0])


def _kernel(name: str, *steps: Procedure) -> Kernel:
    def body(frame: Frame) -> None:
        words = _link(frame), frame.arguments, len(steps) == 1, frame.run
        for step in steps:
            call(frame.fn, messages.SYMBOL_PREFIX + step.routine.name, *words[: step.arity])

    return Kernel(name, body)


def _number_kernel(field: str) -> Kernel:
    def body(frame: Frame) -> None:
        frame.argument(0, U32)[0] = getattr(Link(_link(frame)), field).to(U32)

    return Kernel(f"{field}_id", body)


_WHOLE = _kernel("collective", messages.start, messages.finish)
_START, _DONE = _kernel("collective_start", messages.start), _kernel("collective_done", messages.finish)
_NUMBERS = {ops.ReplicaId: _number_kernel("replica"), ops.PartitionId: _number_kernel("partition")}


class DeviceEmitter:
    def __init__(self, module: Module) -> None:
        self._grid = DeviceGrid.of(module.attributes)
        self._started: dict[Instr, Call] = {}
        # Ranks that were given other programs, or that scheduled theirs otherwise, must not take each other's data.
        order = [(x.name, x.shape) for x in module.instructions() if isinstance(x.op, ops.Collective | ops.Start)]
        self._program = zlib.crc32(repr(order).encode())
        self._exchanges = 0

    @staticmethod
    def number(frame: Frame) -> Value:
        """Of the running device. A program that runs alone has no link, and is device 0."""
        link, number = Link(_link(frame)), frame.fn.variable(frame.fn.index(0))
        with frame.fn.when(link.address.ne(0)):
            number.set(link.number)
        return number.get()

    def calls(self, run: Compute) -> Sequence[Call]:
        instr, op = run.instr, run.instr.op
        if kernel := _NUMBERS.get(type(op)):  # type: ignore[arg-type]
            return [Call(kernel, [], run.outputs)]
        if isinstance(op, ops.Done):
            [start] = instr.operands
            if begun := self._started.pop(start, None):
                return [begun._replace(callee=_DONE)]
            return [Call(in_python(instr), run.inputs, run.outputs)] if isinstance(start.op, ops.Recv) else []
        if isinstance(op, ops.Recv):
            return []
        plain, kept = (op.wrapped, len(run.inputs)) if isinstance(op, ops.Start) else (op, 0)
        outputs = run.outputs[len(run.inputs) - 1 if isinstance(op, ops.Send) else kept :]
        if isinstance(plain, _IN_PYTHON):
            return [Call(in_python(instr), run.inputs, outputs)]
        if not isinstance(plain, _NATIVE) or getattr(plain, "dimensions", (0,)) != (0,):
            raise UnsupportedError(
                f"the cpu backend has no code for {op.opcode} ({instr.name})",
                location=instr.location,
                remedy="if passes are disabled, enable expand_to_data_movement",
            )
        inputs = [self._exchange(instr, plain, run.inputs, outputs), *run.inputs]
        if isinstance(op, ops.Start):
            self._started[instr] = Call(_START, inputs, outputs)
            return [self._started[instr]]
        return [Call(_WHOLE, inputs, outputs)]

    def _exchange(self, instr: Instr, op: ops.Collective, inputs: Sequence[View], outputs: Sequence[View]) -> View:
        groups = op.device_groups(self._grid)
        flows: list[int] = []
        for number, x in enumerate(inputs, 1):
            size = x.buffer.size // len(groups[0]) if isinstance(op, ops.AllToAll) else x.buffer.size
            stride = size if isinstance(op, ops.AllToAll) else 0
            flows += Flow.pack(operand=number, result=number + len(inputs), piece_bytes=size, stride=stride)

        peers, members = np.zeros((self._grid.devices, 2, Peers.size // WORD), np.int64), list[int]()
        first_member = Exchange.size + WORD * (len(flows) + peers.size)
        for group in groups:
            senders = group[:1] if isinstance(op, ops.CollectivePermute | ops.CollectiveBroadcast) else group
            receivers = group[1:] if isinstance(op, ops.CollectivePermute) else group
            for side, (devices, others) in enumerate([(senders, receivers), (receivers, senders)]):
                peers[list(devices), side] = Peers.pack(members=first_member + WORD * len(members), count=len(others))
                members += others

        self._exchanges += 1
        header = Exchange.pack(
            tag=1 + (self._program + self._exchanges) % (messages.TAGS - 1),
            label=first_member + WORD * len(members),
            flows=Exchange.size,
            flow_count=len(inputs),
            peers=Exchange.size + WORD * len(flows),
        )
        label = f"{kind_of(instr)} {instr.name.removesuffix('.start')}".encode()
        text = np.frombuffer(label + bytes(WORD - len(label) % WORD), np.int64)
        table = np.concatenate([header, flows, peers.ravel(), members, text], dtype=np.int64)
        return View(Buffer(table.nbytes, "constant", table), Shape(S64, table.shape))
