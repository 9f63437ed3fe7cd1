"""All that we use of JAX that is not public, in one place for the day that it moves."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from thunkwright.jax import versions

with versions.relying_on(jax.__version__):
    from jax._src import compiler, config, core, dlpack, source_info_util, stages, traceback_util, xla_bridge
    from jax._src.array import ArrayImpl as ArrayImpl
    from jax._src.export._export import call_exported_p
    from jax._src.interpreters import mlir
    from jax._src.lax.control_flow.conditionals import platform_index_p
    from jaxlib import _hlo, _jax, xla_client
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
    _lower, _compile = mlir.lower_jaxpr_to_module, compiler.backend_compile_and_load
    _as_text = stages.Executable.as_text
    traceback_util.register_exclusion(__file__)  # our wrappers are none of the user's frames
    source_info_util.register_exclusion(__file__)
    _place_array = dlpack._place_array
    _common_rules, _platform_rules = mlir._lowerings, mlir._platform_specific_lowerings

_USES_OF_A_CONTEXT = 16
_HOST = "Host"  # the CPU, to XLA's registries


def hoisted_constants(lowered: Any) -> list[Any]:
    """Large closed-over constants, which the lowered program takes before its arguments."""
    return list(lowered._lowering.const_args)


def key_implementation(aval: Any) -> Any:
    return aval.dtype._impl


def array_maker(aval: Any) -> Callable[[Any], Any]:
    """Wraps NumPy arrays as `aval`, uncopied. `jax.device_put` takes ten times as long, and drops a weak type."""
    devices = jax.local_devices(backend="cpu")[:1]
    sharding, put = jax.device_put(False, devices[0]).sharding, xla_client.batched_device_put
    aval = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    semantics = xla_client.HostBufferSemantics.ZERO_COPY
    return lambda array: put(aval, sharding, [array], devices, False, False, semantics, True)


def stablehlo_version() -> list[int]:
    return [int(part) for part in stablehlo.get_current_version().split(".")]


def register_plugin(platform: str, capsule: object) -> None:
    """Its backend brings the CPU's along, since JAX puts the arguments of callbacks on a CPU device."""

    def start() -> Any:
        client = xla_bridge.make_pjrt_c_api_client(platform)
        if "cpu" not in (jax.config.jax_platforms or "cpu").split(","):
            xla_bridge._backends["cpu"] = xla_bridge._init_backend("cpu")
        return client

    xla_bridge._nonexperimental_plugins.add(platform)
    xla_bridge.register_plugin(platform, c_api=capsule, priority=-100, factory=start)


def lower_as_for_cpu(platform: str, with_common_rule: Sequence[Any]) -> None:
    """Have JAX lower for `platform` as for the CPU, but for some primitives and those with a rule for `platform`."""

    def swapped(names: Sequence[str]) -> tuple[str, ...]:
        return tuple({platform: "cpu", "cpu": platform}.get(name, name) for name in names)

    def of_exported(exported: Any) -> Any:
        is_for_us = platform in exported.platforms
        return dataclasses.replace(exported, platforms=swapped(exported.platforms)) if is_for_us else exported

    def of_branches(branches: Any) -> Any:
        """`platform_dependent` takes our branch or the default, as on any platform, and the CPU's as a last resort."""
        has_own = any(names is None or platform in names for names in branches)
        return tuple(names and swapped(names) for names in branches) if has_own else branches

    def editing(primitive: Any, key: str, edit: Callable[[Any], Any]) -> tuple[Any, Callable[..., Any]]:
        def rule(context: Any, *operands: Any, **parameters: Any) -> Any:
            edited = {key: edit(parameters[key])} if parameters.get(key) else {}
            return _common_rules[primitive].rule(context, *operands, **parameters | edited)

        return primitive, rule

    common = [
        editing(call_exported_p, "exported", of_exported),
        editing(platform_index_p, "platforms", of_branches),
        editing(jax.lax.cond_p, "branches_platforms", of_branches),
        *((primitive, _common_rules[primitive].rule) for primitive in with_common_rule),
    ]

    def lower(*arguments: Any, **named: Any) -> Any:
        if tuple(named["platforms"]) == (platform,):
            given = named["lowering_parameters"]
            own = [(primitive, entry.rule) for primitive, entry in _platform_rules[platform].items()]
            rules = (*(given.override_lowering_rules or ()), *own, *common)
            parameters = dataclasses.replace(given, override_lowering_rules=rules)
            named |= {"platforms": ("cpu",), "backend": None, "lowering_parameters": parameters}
        return _lower(*arguments, **named)

    mlir.lower_jaxpr_to_module = lower


def divert_callbacks(platform: str, divert: Callable[[Callable[[Any], Any], Any, Sequence[Any]], Any]) -> None:
    """A plugin is not sent a program's callbacks, so `divert(compile, options, callbacks)` compiles such a one."""

    def compile(backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any) -> Any:
        if host_callbacks and backend.platform == platform:
            return divert(lambda new: _compile(backend, module, executable_devices, new, ()), options, host_callbacks)
        return _compile(backend, module, executable_devices, options, host_callbacks)

    compiler.backend_compile_and_load = compile


def edit_compiled_text(edit: Callable[[str], str]) -> None:
    """Pass what `as_text()` of any compiled function gives through `edit`."""
    stages.Executable.as_text = lambda executable: edit(_as_text(executable))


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


def stablehlo_text(code: bytes) -> str:
    return str(stablehlo.deserialize_portable_artifact(_reading_context(), code))


def module_from_artifact(code: bytes) -> Any:
    return _jax.mlir.mlir_module_to_xla_computation(code).as_hlo_module()


def module_text(module: Any, with_metadata: bool) -> str:
    options = _hlo.HloPrintOptions.short_parsable()
    options.print_large_constants, options.print_metadata = True, with_metadata
    return str(module.to_string(options))


def result_memory_kinds(code: bytes) -> list[str]:
    with ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, code)
        results = ir.SymbolTable(module.operation)["main"].result_attrs
        return [x["mhlo.memory_kind"].value if "mhlo.memory_kind" in x else "device" for x in results]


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


def export_dlpack_through_cpu(platform: str) -> None:
    """jaxlib only exports from platforms that it knows, so a CPU array over the same memory stands in."""

    def through_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
        def export(array: Any, **named: Any) -> Any:
            if [device.platform for device in array.sharding.device_set] == [platform]:
                array = array_maker(array.aval)(np.array(array, copy=named.pop("copy", None) or None))
            return method(array, **named)

        return export

    for name in "__dlpack__", "__dlpack_device__":
        setattr(ArrayImpl, name, through_cpu(getattr(ArrayImpl, name)))


def import_dlpack_from_cpu(platform: str) -> None:
    """Else an imported array is committed to the CPU backend, and XLA runs all that is computed from it."""

    def placed(array: Any, device: Any, source: Any, copy: bool | None, *others: Any) -> Any:
        if device is None and copy is not False and source.platform == "cpu" and jax.default_backend() == platform:
            return jax.device_put(np.asarray(array))
        return _place_array(array, device, source, copy, *others)

    dlpack._place_array = placed
