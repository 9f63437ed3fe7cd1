"""The GPU's part of the pipeline, and its choice of kernels."""

from collections.abc import Hashable

from thunkwright.buffers.alternate import alternate_loop_buffers
from thunkwright.buffers.schedule import schedule
from thunkwright.buffers.steps import Buffer, Run, View
from thunkwright.codegen.kernel import Implementation
from thunkwright.cpu.backend import fingerprint, rng_state, tidy_tuples
from thunkwright.cpu.lapack import tiny
from thunkwright.cpu.reductions import rewrite_reductions
from thunkwright.cpu.scatters import widen_scatters
from thunkwright.custom_calls import Plan, resolve
from thunkwright.emit import Call
from thunkwright.errors import UnsupportedError
from thunkwright.fusion import Fuse
from thunkwright.gpu import rewrites
from thunkwright.gpu.fusion import DeviceGroup
from thunkwright.gpu.kernels.device import DeviceFrame, DeviceKernel
from thunkwright.gpu.kernels.fusions import DeviceLowering, fusion_kernel
from thunkwright.gpu.kernels.sorts import implement_sort
from thunkwright.gpu.kernels.top_k import implement_top_k
from thunkwright.ir import Builder, Instr, Module, Shape, dtypes, ops
from thunkwright.loops.plan import has_plan
from thunkwright.loops.printer import print_grid
from thunkwright.options import Options
from thunkwright.passes import PassLike, Rules, cse, dce
from thunkwright.passes.hoisting import hoist_invariants
from thunkwright.scheduling import NO_OVERLAP, Overlap
from thunkwright.target import Target

_unroll_tiny_lapack = Rules("unroll_tiny_lapack")


@_unroll_tiny_lapack.rule(ops.CustomCall)
def _unroll(b: Builder, instr: Instr) -> Instr | None:
    """Spares a trip to the host."""
    assert isinstance(instr.op, ops.CustomCall)
    plan = resolve(instr) if instr.op.custom_call_target.startswith("lapack_") else None
    if isinstance(plan, Plan) and not plan.transposed and (results := tiny.unroll(b, plan, instr.operands)):
        return b.pack(results) if instr.shape.is_tuple else results[0]
    return None


def passes(target: Target, options: Options, overlap: Overlap = NO_OVERLAP) -> list[PassLike]:
    """These follow the optimisations, and the rewrites that give work to libraries."""
    return [
        *overlap.prepare,
        _unroll_tiny_lapack,
        rewrite_reductions,
        widen_scatters,
        rewrites.order_scatters(options.deterministic),
        rewrites.prepare_sorts,
        rewrites.split_long_loops,
        cse,
        hoist_invariants,
        tidy_tuples,
        dce,
        *overlap.fenced(Fuse(target, lambda instr: False, DeviceGroup)),
        alternate_loop_buffers,
        schedule,
        *overlap.last,
    ]


def print_loops(module: Module) -> str:
    """The loop IR of every fusion in an optimised module."""
    fusions = [instr for instr in module.instructions() if has_plan(instr)]
    return "\n".join(f"// {instr}\n{print_grid(DeviceLowering(instr).grids[0])}\n" for instr in fusions)


class KernelEmitter:
    """The launches for an instruction that our own kernels run."""

    def __init__(self, options: Options) -> None:
        self._deterministic = options.deterministic
        self._implementations: dict[Hashable, Implementation] = {}
        self._rng_state = rng_state()

    def calls(self, run: Run) -> list[Call]:
        instr, outputs, key = run.instr, run.outputs, fingerprint(run.instr)
        if (found := self._implementations.get(key)) is None:
            found = self._implementations[key] = self._implement(instr)
        if isinstance(instr.op, ops.RngGetAndUpdateState):
            outputs = [*outputs, View(self._rng_state, instr.shape)]
        elif size := found.workspace_bytes:
            outputs = [*outputs, View(Buffer(size), Shape(dtypes.U8, (size,)))]
        return [Call(kernel, run.inputs, outputs) for kernel in found.kernels]

    def _implement(self, instr: Instr) -> Implementation:
        match instr.op:
            case ops.Fusion() if has_plan(instr):
                return Implementation([fusion_kernel(instr, self._deterministic)])
            case ops.Sort():
                return implement_sort(instr)
            case ops.TopK():
                return implement_top_k(instr)
            case ops.RngGetAndUpdateState(delta):
                return Implementation([DeviceKernel("rng_state", lambda frame: _advance(frame, delta))])
        raise UnsupportedError(
            f"the cuda backend has no code for {instr.op.opcode} ({instr.name})",
            location=instr.location,
            remedy="if passes are disabled, enable those that expand and fuse it",
        )


def _advance(frame: DeviceFrame, delta: int) -> None:
    with frame.fn.when(frame.thread.eq(0)):
        result, counter = frame.argument(0, dtypes.U64), frame.argument(1, dtypes.U64)
        high_step, low_step = divmod(delta, 1 << 64)
        result[0], result[1] = low, high = counter[0], counter[1]
        counter[0], counter[1] = low + low_step, high + high_step + (low + low_step < low).to(dtypes.U64)
