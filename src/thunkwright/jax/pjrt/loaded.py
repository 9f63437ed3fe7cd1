"""A compiled program, as the client holds it."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from thunkwright.compiler.weights import Preparation, WithPreparations
from thunkwright.errors import DeviceError
from thunkwright.ir import Layout, Shape, dtypes
from thunkwright.jax.pjrt import orders, protos
from thunkwright.jax.pjrt.api import TYPE_CODES, Args, Code, HostCallbacks, SerializeArgs
from thunkwright.jax.pjrt.core.execute import LONGEST_INLINE_NS
from thunkwright.jax.pjrt.core.forms import Packing
from thunkwright.jax.pjrt.core.handles import Loaded, Result
from thunkwright.jax.pjrt.program import MEMORY_KINDS, Order, Program
from thunkwright.jax.pjrt.records import Arena, Record, object_at, words_at
from thunkwright.jax.pjrt.topology import Topology
from thunkwright.runtime import host
from thunkwright.runtime.core.entry import LEAVES_OFFSET, CallPlan, Leaf
from thunkwright.runtime.core.language import WORD
from thunkwright.runtime.linked import aligned
from thunkwright.support import cancelling

if TYPE_CHECKING:
    from thunkwright.jax.pjrt.spread import Spread

_CACHE_LINE_PAIR = 128  # which two devices should not share
_form_keys: dict[str, int] = {}  # by the text of the program that makes the form
_fresh_keys = itertools.count()


class LoadedProgram:
    def __init__(self, program: Program, topology: Topology, device_handles: Sequence[int]) -> None:
        self.program, self._arena = program, Arena()
        signature = program.executable._signature
        result = signature.result or program.executable.module.entry.root.shape
        self.parameters = [_as_array(shape) for shape in signature.shapes]
        self._results = [_as_array(leaf) for _, leaf in result.leaves()]
        self._partitions = len(program.devices) // program.replicas
        result_orders = program.result_orders or [Layout.row_major(x.rank).minor_to_major for x in self._results]
        arena, results = self._arena, list(map(_logical, self._results, result_orders))
        kinds = program.result_memory_kinds or MEMORY_KINDS[:1] * len(results)
        kind_names = {kind: arena.data(kind.encode()) for kind in set(kinds)}
        self._own = topology.own_among(program.devices)
        self.spread = _spread(program, topology)
        one = self.spread.executable.one if self.spread else program.executable
        core, preparations = (one.core, one.preparations) if isinstance(one, WithPreparations) else (one, ())
        plan = host.start().plan_of(core.__call__)
        leaves_end = LEAVES_OFFSET + (len(self.parameters) + len(results)) * WORD
        self._scratch_bytes = aligned(Record(CallPlan, plan)["scratch_bytes"] if plan else leaves_end, _CACHE_LINE_PAIR)
        logical_ids = (divmod(position, self._partitions) for position in self._own)
        self.handle = arena.record(
            Loaded,
            python_object=id(self),
            owners=1,
            plan=plan,
            shelf=self.spread.shelf if self.spread and plan else 0,
            is_pure=program.is_pure and bool(self._own) and not (self.spread and self.spread.involves_other_processes),
            last_nanoseconds=LONGEST_INLINE_NS,
            scratch_bytes=self._scratch_bytes,
            parameter_bytes=arena.array(shape.bytes for shape in self.parameters),
            parameter_orders=arena.array(
                map(orders.of_buffer, program.parameter_orders or [()] * len(self.parameters))
            ),
            parameter_count=len(self.parameters),
            packings=arena.array(itertools.chain(*map(_packing, preparations if plan else ()))),
            packing_count=len(preparations) if plan else 0,
            donated=arena.array(program.donated),
            donated_count=len(program.donated),
            results=arena.array(itertools.chain(*map(self._result, results, result_orders, kinds))),
            result_count=len(results),
            replicas=program.replicas,
            partitions=self._partitions,
            devices=arena.array(device_handles[program.devices[position]] for position in self._own),
            device_count=len(self._own),
            logical_ids=arena.array(itertools.chain(*logical_ids), np.int32),
            result_types=arena.array((TYPE_CODES[shape.dtype] for shape in results), np.int32),
            result_dims=arena.array(size for shape in results for size in shape.dims),
            result_ranks=arena.array(shape.rank for shape in results),
            result_kinds=arena.array(kind_names[kind] for kind in kinds),
            result_kind_sizes=arena.array(map(len, kinds)),
            **arena.sized(name=program.name, assignment=protos.device_assignment(program.devices, program.replicas)),
        ).address

    @staticmethod
    def behind(handle: int) -> "LoadedProgram":
        loaded: LoadedProgram = object_at(Record(Loaded, handle)["python_object"])
        return loaded

    def _result(self, shape: Shape, order: Order, memory_kind: str) -> list[int]:
        return Result.pack(
            type=TYPE_CODES[shape.dtype],
            rank=shape.rank,
            dims=self._arena.array(shape.dims),
            bytes=shape.bytes,
            order=orders.of_buffer(order),
            memory_kind=MEMORY_KINDS.index(memory_kind),
        )

    def execute(self, call: Record, scratch: int) -> None:
        """For each device, run on the blocks of the arguments, and put the blocks of the results after them."""
        pool = host.start()
        parts = [words_at(scratch + n * self._scratch_bytes + LEAVES_OFFSET) for n in range(len(self._own))]
        arguments = [[pool.share_block(leaf, blocks[n]) for n, leaf in enumerate(self._leaves)] for blocks in parts]
        self.take_callbacks(call)
        with cancelling.watched_by(functools.partial(_end_if_cancelled, call)):
            results = self.spread.run(arguments) if self.spread else self.program.executable.run_replicated(arguments)
        for blocks, result in zip(parts, results, strict=True):
            for n, array in enumerate(result if isinstance(result, tuple) else (result,), len(self._leaves)):
                blocks[n] = pool.take_block(array)

    def take_callbacks(self, call: Record) -> None:
        if self.program.take_callbacks and call["context"]:
            self.program.take_callbacks(_callbacks(words_at(call["context"])[0]))

    @functools.cached_property
    def _leaves(self) -> list[int]:
        arena = self._arena
        return [
            arena.record(Leaf, descr=id(shape.dtype.numpy), rank=shape.rank, dims=arena.array(shape.dims)).address
            for shape in self.parameters
        ]

    @functools.cached_property
    def _optimized(self) -> tuple[bytes, dict[str, int]]:
        program, module = self.program, self.program.module_proto()
        signed = program.signature_proto() if program.signature_proto else module
        data = protos.module_with_config(module, signed, program.replicas, self._partitions)
        return data, self._arena.sized(format="hlo_with_config")

    def optimized_program(self, args: Record) -> None:
        """The client asks once for the size, and again with room for that."""
        code, (data, format_fields) = Record(Code, args["first"]), self._optimized
        code.set(data_size=len(data), **format_fields)
        if code["data"]:
            ctypes.memmove(code["data"], data, len(data))

    @functools.cached_property
    def _costs(self) -> tuple[int, int]:
        values = [self._arena.named_value(name, float(cost)) for name, cost in self.program.costs().items()]
        return len(values), self._arena.array(itertools.chain(*values))

    def costs(self, args: Record) -> None:
        args.set(first=self._costs[0], second=self._costs[1])

    def serialize(self, args: Record) -> None:
        data = self.program.serialize()
        host.add_reference(data)  # until the client calls the deleter
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
        Record(SerializeArgs, args.address).set(data=address, data_size=len(data), owner=id(data))

    def memory_statistics(self, args: Record) -> None:
        arguments, results = (sum(shape.bytes for shape in shapes) for shapes in (self.parameters, self._results))
        aliased = sum(self.parameters[number].bytes for number in self.program.donated)
        temp = self.program.executable.temp_bytes
        peak = arguments + results - aliased + temp
        # The code's size comes first. The five zeros are the same figures for a host that is not the device.
        figures = [0, arguments, results, aliased, temp, 0, 0, 0, 0, 0, peak, peak, peak, 0, peak]
        start = Args.words["first"]
        figures = figures[: args["own_size"] // WORD - start]
        words_at(args.address)[start : start + len(figures)] = figures


def _spread(program: Program, topology: Topology) -> "Spread | None":
    if len(program.devices) == 1:
        return None
    from thunkwright.jax.pjrt.spread import Spread  # only a program on several devices pays for the import

    return Spread(program, topology)


def _packing(preparation: Preparation) -> list[int]:
    packer = preparation.executable
    assert packer._signature.result is not None
    return Packing.pack(
        source=preparation.source,
        plan=host.start().plan_of(packer.__call__),
        key=_form_keys.setdefault(preparation.text, next(_fresh_keys)),
        bytes=packer._signature.result.bytes,
    )


def _callbacks(address: int) -> list[object]:
    table = Record(HostCallbacks, address)
    count = ctypes.c_uint32(table["count"]).value
    return [object_at(function) for function in words_at(table["functions"])[:count]]


def _end_if_cancelled(call: Record) -> None:
    if call["is_cancelled"]:
        raise DeviceError("the call was cancelled, since its results were dropped")


def _logical(in_memory: Shape, minor_to_major: Order) -> Shape:
    sizes = dict(zip(reversed(minor_to_major), in_memory.dims, strict=True))
    return in_memory.with_dims(sizes[d] for d in range(in_memory.rank))


def _as_array(leaf: Shape) -> Shape:
    """JAX holds a token in an empty buffer."""
    return leaf if leaf.is_array else Shape(dtypes.PRED, (0,))
