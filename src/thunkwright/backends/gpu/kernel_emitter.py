"""The GPU's choice among its own kernels."""

from collections.abc import Hashable

from thunkwright.backends.gpu.kernels.device import DeviceFrame, DeviceKernel
from thunkwright.backends.gpu.kernels.fusions import fusion_kernel
from thunkwright.backends.gpu.kernels.sorts import implement_sort
from thunkwright.backends.gpu.kernels.top_k import implement_top_k
from thunkwright.backends.shared import fingerprint, no_code_for, rng_state, with_workspace
from thunkwright.codegen.kernel import Implementation
from thunkwright.fusion.loops.plan import has_plan
from thunkwright.ir import Instr, dtypes, ops
from thunkwright.options import Options
from thunkwright.scheduling.buffers.steps import Compute
from thunkwright.thunks.emitter import Call


class KernelEmitter:
    """The launches for an instruction that our own kernels run."""

    def __init__(self, options: Options) -> None:
        self._deterministic = options.deterministic
        self._implementations: dict[Hashable, Implementation] = {}
        self._rng_state = rng_state()

    def calls(self, run: Compute) -> list[Call]:
        instr, key = run.instr, fingerprint(run.instr)
        if (found := self._implementations.get(key)) is None:
            found = self._implementations[key] = self._implement(instr)
        return with_workspace(found, run, self._rng_state)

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
        raise no_code_for(instr, "cuda")


def _advance(frame: DeviceFrame, delta: int) -> None:
    with frame.fn.when(frame.thread.eq(0)):
        result, counter = frame.argument(0, dtypes.U64), frame.argument(1, dtypes.U64)
        high_step, low_step = divmod(delta, 1 << 64)
        result[0], result[1] = low, high = counter[0], counter[1]
        counter[0], counter[1] = low + low_step, high + high_step + (low + low_step < low).to(dtypes.U64)
