"""What runs each instruction on a GPU: a kernel of ours, a library, a user's code or the host."""

import re
from collections.abc import Callable, Sequence

from thunkwright import custom_calls
from thunkwright.backends.gpu.kernel_emitter import KernelEmitter
from thunkwright.backends.gpu.operations import collectives, custom, transfers
from thunkwright.backends.gpu.operations.base import LibraryCall
from thunkwright.backends.gpu.operations.reductions import library_reduction
from thunkwright.backends.gpu.vendor import Libraries
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, Module, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.ir.ops.collectives import transfer_pairs
from thunkwright.options import Options
from thunkwright.runtime.devices.in_python import in_python
from thunkwright.scheduling.buffers.steps import Compute, Loop, View
from thunkwright.target import Target
from thunkwright.thunks.emitter import Call, HostFunction
from thunkwright.thunks.tree import Operation

_ASKS_FOR_NVSHMEM = re.compile(r"backend\W+NVSHMEM")


class GpuEmitter:
    """`on_host` gives the function for a custom call that the compiler has set aside for the CPU."""

    def __init__(
        self,
        module: Module,
        target: Target,
        options: Options,
        libraries: Libraries,
        on_host: Callable[[Instr], HostFunction | None],
    ) -> None:
        self._kernels, self._libraries, self._on_host = KernelEmitter(options), libraries, on_host
        self._architecture = int(target.cpu.removeprefix("sm_"))
        self._grid = DeviceGrid.of(module.attributes)
        self._started: dict[Instr, Call] = {}

    def loop_as_call(self, loop: Loop) -> Call | None:
        return None

    def calls(self, run: Compute) -> Sequence[Call]:
        instr = run.instr
        if isinstance(instr.op, ops.DeviceOp):
            return self._device_calls(run)
        if isinstance(instr.op, ops.CustomCall | ops.Fft) and (descriptor := self._libraries.implement(instr)):
            return [Call(LibraryCall(descriptor), run.inputs, run.outputs)]
        if isinstance(instr.op, ops.CustomCall):
            return [Call(self._custom(instr, instr.op.custom_call_target), run.inputs, run.outputs)]
        return self._kernels.calls(run)

    def _custom(self, instr: Instr, target: str) -> Operation | HostFunction:
        if target == custom.PTX:
            return custom.ptx_kernel(instr)
        if target == custom.TRITON:
            return custom.triton_kernel(instr, self._architecture)
        if handler := custom_calls.registry.bind_on_stream(target, instr):
            return custom.Handler(handler)
        return self._on_host(instr) or custom_calls.resolve(instr)

    def _device_calls(self, run: Compute) -> Sequence[Call]:
        instr, op = run.instr, run.instr.op
        match op:
            case ops.ReplicaId() | ops.PartitionId():
                return [Call(collectives.DeviceNumber(isinstance(op, ops.PartitionId)), [], run.outputs)]
            case ops.Infeed() | ops.Outfeed():
                return [Call(in_python(instr), run.inputs, run.outputs)]
            case ops.Recv():
                return []
            case ops.Send(channel, is_host_transfer=False):
                return [Call(transfers.Send(transfer_pairs(instr, self._grid), channel), run.inputs, [])]
            case ops.Send():
                return [Call(in_python(instr), run.inputs, run.outputs[len(run.inputs) - 1 :])]
            case ops.Done():
                return self._done(run, instr.operands[0])
            case ops.Start(wrapped):
                outputs = run.outputs if isinstance(wrapped, ops.AllReduce) else run.outputs[len(run.inputs) :]
                self._started[instr] = Call(None, run.inputs, outputs)
                return [Call(self._collective(instr, wrapped, run.inputs), run.inputs, outputs)]
        return [Call(self._collective(instr, op, run.inputs), run.inputs, run.outputs)]

    def _done(self, run: Compute, start: Instr) -> Sequence[Call]:
        if not isinstance(start.op, ops.Recv):
            return [self._started.pop(start)] if start in self._started else []
        if start.op.is_host_transfer:
            return [Call(in_python(run.instr), run.inputs, run.outputs)]
        return [Call(transfers.Recv(transfer_pairs(start, self._grid), start.op.channel_id), [], run.outputs)]

    def _collective(self, instr: Instr, op: ops.Op, inputs: Sequence[View]) -> Operation:
        reduction, everyone = library_reduction(instr), (tuple(range(self._grid.devices)),)
        reduces = isinstance(op, ops.AllReduce | ops.ReduceScatter)
        if not isinstance(op, ops.Collective) or getattr(op, "dimensions", (0,)) != (0,) or (reduces and not reduction):
            raise UnsupportedError(
                f"the cuda backend has no code for {instr.op.opcode} ({instr.name})",
                location=instr.location,
                remedy="if passes are disabled, enable expand_to_data_movement",
            )
        groups = op.device_groups(self._grid)
        if isinstance(op, ops.CollectiveMetadata):
            return collectives.Metadata(op, groups)
        if isinstance(op, ops.RaggedAllToAll):
            return collectives.RaggedAllToAll(op, groups, tuple(x.shape for x in inputs), f"{op.opcode} {instr.name}")
        plain: collectives.Permute | collectives.Collective
        if isinstance(op, ops.CollectivePermute):
            plain, fits_nvshmem = collectives.Permute(op, everyone, groups), True
        else:
            plain = collectives.Collective(op, groups, reduction)
            over_all = isinstance(op, ops.AllReduce) and len(groups) == 1
            fits_nvshmem = over_all and reduction is not None and reduction.operator != "prod"
        if fits_nvshmem and _ASKS_FOR_NVSHMEM.search(instr.attributes.get("backend_config", "")):
            return collectives.OnNvshmem(plain, max(x.buffer.size for x in inputs))
        return plain
