"""What cannot be exported, and why."""

from collections.abc import Iterator, Sequence

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import jit, symbols
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, Module, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.passes.expand.dynamic import is_dynamic
from thunkwright.passes.expand.shards import mesh_size
from thunkwright.target import Target
from thunkwright.thunks.tree import HostCall, Launch, Program, Thunk

_JAX_CALLBACK = "python_cpu_callback"  # ends the targets of `jax.debug.print`, `pure_callback` and their kin


def check_module(module: Module, options: Options) -> None:
    """Before the passes."""
    if (count := max(DeviceGrid.of(module.attributes).devices, mesh_size(module), options.devices or 1)) > 1:
        raise UnsupportedError(f"the program is for {count} devices, and an exported library runs on one")
    for instr in (*module.entry.parameters, module.entry.root):
        if is_dynamic(instr.shape):
            raise UnsupportedError(
                f"{instr.name} is {instr.shape}, and an exported library takes and gives arrays of fixed size",
                location=instr.location,
                remedy="pad the array to its bound, and pass its size as another parameter",
            )
    for instr in module.instructions():
        if isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target.endswith(_JAX_CALLBACK):
            raise _needs_python(instr)


def check_thunks(module: Module, program: Program, kernels: Sequence[Function], target: Target) -> None:
    """`kernels` are the functions of the whole program, which spare us from defining each launch's again."""
    culprits: Iterator[Thunk] = (thunk for thunk in program.root.walk() if isinstance(thunk, HostCall))
    if _call_into_python(kernels):
        launches = (thunk for thunk in program.root.walk() if isinstance(thunk, Launch))
        culprits = (x for x in launches if _call_into_python([x.kernel.define("probe", target).fn]))
    if thunk := next(culprits, None):
        if instr := next((x for x in module.instructions() if x.name == thunk.annotation), None):
            raise _needs_python(instr)
        raise UnsupportedError("a thunk pass has added a call of Python, so the program cannot be exported")


def _call_into_python(functions: Sequence[Function]) -> bool:
    """Whether they use a symbol that a Python module has to find."""
    return any(symbols.provider_of(name) for fn, _ in jit.with_routines(functions) for name in fn.globals)


def _needs_python(instr: Instr) -> UnsupportedError:
    what, remedy = instr.op.opcode, "do that step in the caller, and pass what it needs or gives as an array"
    if isinstance(instr.op, ops.CustomCall):
        what += f" {instr.op.custom_call_target.removesuffix('_transposed')!r}"
        if instr.op.custom_call_target.startswith("lapack_"):
            remedy = "LAPACK comes from SciPy; lower for the platform tpu to get plain ops for Cholesky and solves"
    elif isinstance(instr.op, ops.Fusion):
        what, remedy = "a kernel library's fusion", "leave out the option `libraries`"
    problem = f"{what} (in {instr.name}) needs Python to run, so the program cannot be exported"
    return UnsupportedError(problem, location=instr.location, remedy=remedy)
