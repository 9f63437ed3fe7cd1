"""All that we use of JAX that is not public, in one place for the day that it moves."""

import functools
import threading
import time
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from thunkwright.jax import versions

with versions.relying_on(jax.__version__):
    from jax._src import config, core, distributed, source_info_util, stages, traceback_util, xla_bridge
    from jax._src.array import ArrayImpl as ArrayImpl
    from jax._src.interpreters import mlir, pxla
    from jaxlib import _hlo, _jax, _profiler, xla_client
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    is_eager: Callable[[], bool] = core.trace_state_clean  # no transformation is tracing
    trace_context: Callable[[], Any] = config.trace_context  # every setting that tracing depends on, such as x64
    release_dropped_buffers: Callable[[], None] = _jax.collect_garbage  # JAX lets go of NumPy memory late
    parse_options: Callable[[bytes], Any] = xla_client.CompileOptions.ParseFromString
    module_from_text: Callable[[str], Any] = _hlo.hlo_module_from_text
    module_from_proto: Callable[[bytes], Any] = _hlo.HloModule.from_serialized_hlo_module_proto
    EXECUTE_STAGE = _jax.ffi.ExecutionStage.EXECUTE
    ir_context: Callable[[], Any] = mlir.make_ir_context
    _as_text = stages.Executable.as_text
    traceback_util.register_exclusion(__file__)  # our wrappers are none of the user's frames
    source_info_util.register_exclusion(__file__)
    _from_dlpack = _jax.dlpack_managed_tensor_to_buffer

_USES_OF_A_CONTEXT = 16
_HOST = "Host"  # the CPU, to XLA's registries

_profilers: list[object] = []


def hoisted_constants(lowered: Any) -> list[Any]:
    """Large closed-over constants, which the lowered program takes before its arguments."""
    return list(lowered._lowering.const_args)


def key_implementation(aval: Any) -> Any:
    return aval.dtype._impl


def key_data(key: Any) -> Any:
    """Unlike the function of `jax.random`, it is never traced."""
    return key._base_array


def key_like(key: Any, data: Any) -> Any:
    return type(key)(key._impl, data)


def array_maker(aval: Any) -> Callable[[Any], Any]:
    """Wraps NumPy arrays as `aval`, uncopied. `jax.device_put` takes ten times as long, and drops a weak type."""
    devices = jax.local_devices(backend="cpu")[:1]
    sharding, put = jax.device_put(False, devices[0]).sharding, xla_client.batched_device_put
    aval = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    semantics = xla_client.HostBufferSemantics.ZERO_COPY
    return lambda array: put(aval, sharding, [array], devices, False, False, semantics, True)


def stablehlo_version() -> list[int]:
    return [int(part) for part in stablehlo.get_current_version().split(".")]


def replace_cpu_backend(alias: str, start: Callable[[], Any]) -> None:
    """JAX then takes `alias` for `cpu` in its list of platforms, which may name both."""
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge._backends.get("cpu") or start(), fail_quietly=False)
    xla_bridge._alias_to_platforms[alias] = ["cpu"]


def replace_gpu_backend(alias: str, start: Callable[[], Any]) -> None:
    """After `replace_cpu_backend`. `alias` then stands for JAX's `cuda` platform, and after it for `cpu`.

    It starts under the alias, since JAX skips `cuda` on a machine with no card, and its own plugin may claim that name.
    """

    def start_as_cuda() -> Any:
        client = xla_bridge._backends["cuda"] = start()
        return client

    xla_bridge.register_backend_factory(alias, start_as_cuda, fail_quietly=False)
    xla_bridge._alias_to_platforms[alias] = [alias, "cpu"]
    (rules := _PortableRules()).data = mlir._platform_specific_lowerings["cuda"]
    mlir._platform_specific_lowerings["cuda"] = rules


class _PortableRules(UserDict[Any, Any]):
    """The rules that lower primitives for `cuda`. JAX's own call jaxlib's kernels, so those for the CPU come first."""

    _KEPT = ("dot_general",)  # the CPU's rule refuses most algorithms
    _GENERAL = ("threefry2x32", "random_gamma", "triangular_solve", "bcsr_dot_general")  # loops or calls of the host

    def _table_for(self, primitive: Any) -> Mapping[Any, Any]:
        """An empty one leaves the primitive to its rule for all platforms."""
        cpu: Mapping[Any, Any] = mlir._platform_specific_lowerings["cpu"]
        if primitive.name in self._KEPT:
            return self.data
        if primitive in cpu and primitive.name not in self._GENERAL:
            return cpu
        return {} if primitive in mlir._lowerings else self.data

    def __contains__(self, primitive: Any) -> bool:
        return primitive in self._table_for(primitive)

    def __getitem__(self, primitive: Any) -> Any:
        return self._table_for(primitive)[primitive]


def register_array_type(kind: type) -> None:
    """So that JAX can trace with one. It has a `shape` and a `dtype`."""
    core.pytype_aval_mappings[kind] = lambda array: core.ShapedArray(array.shape, array.dtype)


def make_client(name: str, capsule: object) -> Any:
    """`name` only tells jaxlib's plugins apart. The client reports its platform for itself."""
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_with_c_api(name, capsule)
    if not xla_client.pjrt_plugin_initialized(name):
        xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name)  # given JAX's coordinator, it would watch that and warn at every exit


def register_profiler(capsule: object) -> None:
    """Of the first plugin alone: any of ours traces the whole process, and jaxlib would run them all."""
    if not _profilers:
        _profilers.append(capsule)
        _profiler.register_plugin_profiler(capsule)


def process_count() -> int:
    """Without starting a backend."""
    return int(distributed.global_state.num_processes)


def process_id() -> int:
    return int(distributed.global_state.process_id)


def edit_compiled_text(edit: Callable[[str], str]) -> None:
    """Pass what `as_text()` of any compiled function gives through `edit`."""
    stages.Executable.as_text = lambda executable: edit(_as_text(executable))


class CompiledProgram(NamedTuple):
    name: str  # of the Python function
    file: str | None
    line: int | None
    text: str  # with no locations, and no constants other than scalars
    seconds: float  # that the backend took to compile it
    run: Callable[..., Any]  # from flat arguments to a list of results
    is_pure: bool
    has_state: bool  # it reads references that are not among its arguments
    is_used: Callable[[int], bool]  # of an argument, by its number


def wrap_executables(wrap: Callable[[CompiledProgram], Callable[..., Any]]) -> None:
    """Call what `wrap` gives in place of each program's `run`. JAX then makes every call from Python."""
    compile_ = pxla.MeshComputation.compile

    def compile_and_wrap(computation: Any, *others: Any, **named: Any) -> Any:
        start = time.perf_counter()
        executable = compile_(computation, *others, **named)
        seconds, run = time.perf_counter() - start, executable.unsafe_call
        if isinstance(run, pxla.ExecuteReplicated):  # or else it is from JAX's cache, and is wrapped already
            info = executable._all_args_info and executable._all_args_info.debug_info
            name, file, line = (
                (info.func_name, info.func_filename, info.func_lineno) if info else (run.name, None, None)
            )
            text = computation.stablehlo().operation.get_asm(large_elements_limit=1, enable_debug_info=False)
            is_pure = not (run.ordered_effects or run.has_unordered_effects or run.has_host_callbacks or run.mut)
            has_state, is_used = bool(run.mut and run.mut.in_mut), run.kept_var_idx.__contains__
            program = CompiledProgram(name, file, line, text, seconds, run, is_pure, has_state, is_used)
            executable._unsafe_call = wrap(program)
        return executable

    pxla.MeshComputation.compile = compile_and_wrap


class _Contexts:
    """An MLIR context takes milliseconds to make, and grows with every program, so each serves a few."""

    def __init__(self) -> None:
        self._uses: list[Any] = []

    def __call__(self) -> Any:
        uses = self._uses or [ir_context()] * _USES_OF_A_CONTEXT
        self._uses = uses[1:]
        return uses[0]


_reading_context = _Contexts()  # not a thread's own, since JAX may compile each program on a new thread


def reuse_ir_contexts() -> None:
    """Newer versions of JAX do that themselves. Only on the main thread: freeing one with a thread of XLA's crashes."""
    if not hasattr(mlir, "_thread_local_context"):
        reused, main = _Contexts(), threading.main_thread().ident
        mlir.make_ir_context = lambda: reused() if threading.get_ident() == main else ir_context()


def module_from_artifact(code: bytes) -> Any:
    return _jax.mlir.mlir_module_to_xla_computation(code).as_hlo_module()


def module_text(module: Any, with_metadata: bool) -> str:
    options = _hlo.HloPrintOptions.short_parsable()
    options.print_large_constants, options.print_metadata = True, with_metadata
    return str(module.to_string(options))


def read_artifact(code: bytes) -> Any:
    """Its MLIR module."""
    return stablehlo.deserialize_portable_artifact(_reading_context(), code)


def main_attributes(module: Any) -> list[list[dict[str, Any]]]:
    """The plain attributes of each argument of an MLIR module's main function, and then those of each result."""
    attributes = ir.SymbolTable(module.operation)["main"].attributes
    sides = (attributes[name] if name in attributes else () for name in ("arg_attrs", "res_attrs"))  # noqa: SIM401
    return [[{x.name: getattr(x.attr, "value", None) for x in each} for each in side] for side in sides]


def renamed_artifact(code: bytes, name: str) -> tuple[Any, str]:
    """Its MLIR module, and the name that it had."""
    with ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, code)
        attributes = module.operation.attributes
        old, attributes["sym_name"] = attributes["sym_name"].value, ir.StringAttr.get(name)
        return module, old


def compile_with_xla(module: Any, options: Any) -> None:
    """For a CPU client of its own."""
    replicas, partitions = options.num_replicas, options.num_partitions
    client = xla_client.make_cpu_client(num_devices=replicas * partitions)
    ids = np.arange(replicas * partitions, dtype=np.int32).reshape(replicas, partitions)
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)


def cpu_handlers() -> Mapping[str, Any]:
    """What is registered with `jax.ffi`: a capsule for each stage of a handler, or one capsule for an untyped one."""
    handlers: Mapping[str, Any] = xla_client.custom_call_targets(_HOST)
    return handlers


def watch_ffi_registrations(on_handler: Callable[[str, Any], None], on_type: Callable[[Any], None]) -> None:
    """jaxlib holds those for the CPU back until it is told where to send them, so the earlier ones are seen too."""

    def register_handler(name: str, capsules: Any, *others: Any) -> None:
        _jax.register_custom_call_target(name, capsules, *others)
        on_handler(name.decode() if isinstance(name, bytes) else name, capsules)

    def register_type(name: str, capsules: Any) -> None:
        _jax.register_custom_type(name, capsules)
        on_type(capsules)

    xla_client._custom_callback_handler.pop(_HOST, None)  # which a CPU client that exists has set
    xla_client._custom_type_id_handler.pop(_HOST, None)
    xla_client.register_custom_type_handler("cpu", register_type)  # first, since a handler reports its state's type
    xla_client.register_custom_call_handler("cpu", register_handler)


def wrap_dlpack_import(wrapper: Callable[..., Any]) -> None:
    """It is given jaxlib's function, and then that function's arguments."""
    _jax.dlpack_managed_tensor_to_buffer = functools.partial(wrapper, _from_dlpack)


@functools.lru_cache(maxsize=64)
def check_xla_options(overrides: tuple[tuple[str, Any], ...]) -> None:
    """Raise what XLA would for an unknown name or a bad value. Only a compile checks them, so it gets an empty one."""
    options, client = xla_client.CompileOptions(), xla_client.make_cpu_client(num_devices=1)
    options.env_option_overrides = [(name, value) for name, value in overrides if not name.startswith("xla_dump")]
    client.compile_and_load("func.func @main() { return }", xla_client.DeviceList(tuple(client.devices())), options)
