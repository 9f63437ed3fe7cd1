"""Custom calls that say where a value lives, and the others that need no library."""

from thunkwright.errors import ShapeError
from thunkwright.ir import ops
from thunkwright.ir.arrays import Array, pack, zeros
from thunkwright.passes.expand.random import threefry
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands


@expands(
    "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "ShardBarrierFrom", "ShardBarrierTo",
    "xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier", "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape", "annotate_device_placement", "MoveToHost", "MoveToDevice", "PinToDevice",
    "LayoutConstraint", "Pin", "Unpin", "AssumeGatherIndicesInBound", "SetBound",
)  # fmt: skip
def _marker(call: LibraryCall) -> list[Array]:
    value = call.operands[0] if len(call.operands) == 1 else Array(call.b, pack(call.b, call.operands))
    if not value.shape.compatible(call.instr.shape):
        raise call.refusal(f"a result that is not its operand's {value.shape}")
    return [value]


@expands("AllocateBuffer", "CreateBuffer", "NopReturnToken", "xla.sdy.ShardingGroup")
def _undefined(call: LibraryCall) -> list[Array]:
    return [Array(call.b, zeros(call.b, call.instr.shape))]


@expands("HostExecute")
def _host_execute(call: LibraryCall) -> list[Array]:
    (body,) = call.instr.op.called
    result = Array(call.b, call.b.add(ops.Call(body), *call.instr.operands))
    if not result.shape.compatible(call.instr.shape):
        raise ShapeError(f"{body.name} gives {result.shape}")
    return [result]


@expands(*(f"{vendor}_threefry2x32{ffi}" for vendor in ("cu", "cuda", "hip", "oneapi") for ffi in ("", "_ffi")))
def _threefry(call: LibraryCall) -> list[Array]:
    key0, key1, counter0, counter1 = call.operands
    return threefry([key0, key1], [counter0, counter1])
