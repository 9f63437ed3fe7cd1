"""Kernels for collectives, and Python functions for the other ops that reach beyond their device."""

import functools
import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from thunkwright.backends.cpu.folds import fold_procedure
from thunkwright.codegen.kernel import Frame, Kernel
from thunkwright.codegen.values import Value
from thunkwright.errors import UnsupportedError
from thunkwright.ir import DType, Instr, Module, Shape, ops
from thunkwright.ir.dtypes import S64, U32
from thunkwright.ir.groups import DeviceGrid, Groups
from thunkwright.ir.ops.collectives import kind_of
from thunkwright.passes.expand.data_movement import suits_shared_memory
from thunkwright.runtime.core.language import WORD, Procedure, call
from thunkwright.runtime.devices import messages
from thunkwright.runtime.devices.in_python import in_python
from thunkwright.runtime.devices.links import Exchange, Flow, Link, Pattern, Role, current_link
from thunkwright.scheduling.buffers.steps import Buffer, Compute, View
from thunkwright.thunks.emitter import Call

_PATTERNS: dict[type[ops.Op], Pattern] = {
    ops.AllGather: Pattern.GATHER,
    ops.AllToAll: Pattern.ALL_TO_ALL,
    ops.CollectiveBroadcast: Pattern.BROADCAST,
    ops.CollectivePermute: Pattern.PERMUTE,
}
_CACHE_LINE_PAIR = 128  # bytes, which two devices should not both write
_IN_PYTHON = (ops.RaggedAllToAll, ops.CollectiveMetadata, ops.Send, ops.Infeed, ops.Outfeed)


def _kernel(name: str, *steps: Procedure) -> Kernel:
    def body(frame: Frame) -> None:
        words = current_link(frame.fn), frame.arguments, len(steps) == 1, frame.run
        for step in steps:
            call(frame.fn, messages.SYMBOL_PREFIX + step.routine.name, *words[: step.arity])

    return Kernel(name, body)


@functools.cache
def _reducing_kernel(combine: ops.Op, stored: DType, accumulated: DType) -> Kernel:
    def body(frame: Frame) -> None:
        fn, fold = frame.fn, fold_procedure(combine, stored, accumulated)
        words = current_link(fn), frame.arguments, frame.run, fold.address(fn)
        call(fn, messages.SYMBOL_PREFIX + messages.reduce_in_place.routine.name, *words)

    return Kernel("reduction", body)


def _number_kernel(field: str) -> Kernel:
    def body(frame: Frame) -> None:
        frame.argument(0, U32)[0] = getattr(Link(current_link(frame.fn)), field).to(U32)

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
        self._roles = functools.cache(self._role_table)  # it grows with the devices, so collectives share it

    @staticmethod
    def number(frame: Frame) -> Value:
        """Of the running device. A program that runs alone has no link, and is device 0."""
        link, number = Link(current_link(frame.fn)), frame.fn.variable(frame.fn.index(0))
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
        plain = op.wrapped if isinstance(op, ops.Start) else op
        if isinstance(plain, ops.AllReduce | ops.ReduceScatter) and suits_shared_memory(instr):
            return [self._reduction(run, plain)]
        kept = len(run.inputs) if isinstance(op, ops.Start) else 0
        outputs = run.outputs[len(run.inputs) - 1 if isinstance(op, ops.Send) else kept :]
        if isinstance(plain, _IN_PYTHON):
            return [Call(in_python(instr), run.inputs, outputs)]
        if (
            not isinstance(plain, ops.Collective)
            or type(plain) not in _PATTERNS
            or getattr(plain, "dimensions", (0,)) != (0,)
        ):
            raise UnsupportedError(
                f"the cpu backend has no code for {op.opcode} ({instr.name})",
                location=instr.location,
                remedy="if passes are disabled, enable expand_to_data_movement",
            )
        pattern, groups = _PATTERNS[type(plain)], plain.device_groups(self._grid)
        inputs = [self._exchange(instr, pattern, groups, run.inputs), self._roles(pattern, groups), *run.inputs]
        if isinstance(op, ops.Start):
            self._started[instr] = Call(_START, inputs, outputs)
            return [self._started[instr]]
        return [Call(_WHOLE, inputs, outputs)]

    def _reduction(self, run: Compute, op: ops.AllReduce | ops.ReduceScatter) -> Call:
        """Even a start does it all: the devices' own threads do the work, so nothing could overlap it."""
        pattern = Pattern.ALL_REDUCE if isinstance(op, ops.AllReduce) else Pattern.REDUCE_SCATTER
        root, groups = op.to_apply.root, op.device_groups(self._grid)
        kernel = _reducing_kernel(root.op, run.inputs[0].shape.dtype, root.shape.dtype)
        tables = self._exchange(run.instr, pattern, groups, run.inputs), self._roles(pattern, groups)
        return Call(kernel, [*tables, *run.inputs], run.outputs[-len(run.inputs) :])

    def _exchange(self, instr: Instr, pattern: Pattern, groups: Groups, operands: Sequence[View]) -> View:
        flows: list[int] = []
        for number, x in enumerate(operands, messages.FIRST_OPERAND):
            size, stride = _piece_and_stride(pattern, x.buffer.size, min(map(len, groups), default=1))
            flows += Flow.pack(operand=number, result=number + len(operands), piece_bytes=size, stride=stride)
        self._exchanges += 1
        header = Exchange.pack(
            tag=self._program + self._exchanges,
            label=Exchange.size + WORD * len(flows),
            pattern=pattern,
            flow_count=len(operands),
        )
        label = f"{kind_of(instr)} {instr.name.removesuffix('.start')}".encode()
        return _constant([*header, *flows, *np.frombuffer(label + bytes(WORD - len(label) % WORD), np.int64)])

    def _role_table(self, pattern: Pattern, groups: Groups) -> View:
        count = self._grid.devices
        roles, members = _roles_in_permute(groups, count) if pattern == Pattern.PERMUTE else _roles(pattern, groups)
        words: list[int] = []
        for role in (roles.get(device, {}) for device in range(count)):
            words += Role.pack(**role | {"members": count * Role.size + WORD * role.get("members", 0)})
        return _constant(words + members)


def _piece_and_stride(pattern: Pattern, size: int, members: int) -> tuple[int, int]:
    match pattern:
        case Pattern.ALL_TO_ALL:
            return size // members, size // members
        case Pattern.REDUCE_SCATTER:
            return size, size // members
        case Pattern.ALL_REDUCE:
            return size, -(-size // (members * _CACHE_LINE_PAIR)) * _CACHE_LINE_PAIR
    return size, 0


# The fields of each device's `Role`, and the list of members. Here `members` is a position in that list.
_Roles = tuple[dict[int, dict[str, int]], list[int]]


def _roles(pattern: Pattern, groups: Groups) -> _Roles:
    roles, members = {}, list[int]()
    for group in groups:
        senders = 1 if pattern == Pattern.BROADCAST else len(group)
        shared = {"members": len(members), "member_count": len(group), "group_key": _key_of(group)}
        for position, device in enumerate(group):
            targets = len(group) if position < senders else 0
            roles[device] = shared | {"position": position, "source_count": senders, "target_count": targets}
        members += group
    return roles, members


def _roles_in_permute(pairs: Groups, device_count: int) -> _Roles:
    """A device's source and target are two devices, so the members are simply all of them."""
    roles: dict[int, dict[str, int]] = {}
    for source, target in pairs:
        roles.setdefault(source, {}).update(first_target=target, target_count=1)
        roles.setdefault(target, {}).update(first_source=source, source_count=1)
    return roles, list(range(device_count))


def _key_of(group: Sequence[int]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(tuple(group)).encode(), digest_size=WORD).digest(), signed=True)


def _constant(words: Sequence[int]) -> View:
    table = np.array(words, np.int64)
    return View(Buffer(table.nbytes, "constant", table), Shape(S64, table.shape))
