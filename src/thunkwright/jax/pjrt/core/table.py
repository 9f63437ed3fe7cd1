"""The native function behind each entry of the API. Most only copy fields of a handle, and are generated."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic
from thunkwright.ir.dtypes import S64, U8
from thunkwright.jax.pjrt.api import Args, ClientCreateArgs, DefaultLayoutArgs, SerializeArgs, Status, UserDataArgs
from thunkwright.jax.pjrt.core import buffers, events, forms, python, queue, transfers
from thunkwright.jax.pjrt.core.execute import execute_loaded
from thunkwright.jax.pjrt.core.handles import (
    Device,
    DeviceBuffer,
    Event,
    Loaded,
    Memory,
    Order,
    Outcome,
    Plugin,
    allocate,
    outcome,
    plugin,
    release_error,
)
from thunkwright.runtime.core.language import WORD, Procedure, Struct, Word, as_int, call, leave_if, memory

_Handle = TypeVar("_Handle", bound=Struct)
_Body = Callable[[Function, Value], Any]


def _answer(args: Value, words: Sequence[Word], first_field: str = "first") -> None:
    """Write words from a field of the arguments on. The last may be an `int` or a `bool` at which they end."""
    fn, start = args.fn, Args.words[first_field] * WORD
    staged = fn.stack(S64, len(words))
    for number, word in enumerate(words):
        staged[number] = fn.index(word)
    size = intrinsic("smin", Args(args).own_size - start, len(words) * WORD)
    memory(args + start, U8).copy_from(staged.cast(U8), size)


def _getter(kind: type[_Handle], read: Callable[[_Handle], Sequence[Word]]) -> _Body:
    return lambda fn, args: _answer(args, read(kind(Args(args).handle)))


def _fields(kind: type[Struct], *names: str) -> _Body:
    return _getter(kind, lambda handle: [getattr(handle, name) for name in names])


def _constants(*words: int) -> _Body:
    return lambda fn, args: _answer(args, words)


def _in_python(name: str) -> _Body:
    return lambda fn, args: python.serve(fn, name, args)


@Procedure
def nothing(fn: Function, args: Value) -> None:
    pass


@Procedure
def unimplemented(fn: Function, args: Value) -> Value:
    return outcome(fn, Status.UNIMPLEMENTED, "thunkwright does not implement this part of the PJRT C API")


def _await_event(fn: Function, args: Value) -> Value:
    events.wait_for(fn, Args(args).handle)
    return events.error_of(Args(args).handle)


def _call_when_ready(fn: Function, args: Value) -> None:
    events.when_ready(fn, Args(args).handle, Args(args).first, Args(args).second)


def _on_handle(procedure: Procedure) -> _Body:
    return lambda fn, args: procedure(fn, Args(args).handle)


def _plugin_attributes(fn: Function, args: Value) -> None:
    _answer(args, [plugin(fn).attributes, plugin(fn).attribute_count], "handle")


def _create_client(fn: Function, args: Value) -> None:
    ClientCreateArgs(args).client = plugin(fn).address


def _look_up_device(devices: str, count: str) -> _Body:
    def body(fn: Function, args: Value) -> None:
        number = Args(args).first & 0xFFFFFFFF
        leave_if(number >= getattr(plugin(fn), count), outcome(fn, Status.INVALID_ARGUMENT, "no device has this id"))
        Args(args).second = memory(getattr(plugin(fn), devices))[number]

    return body


def _is_own(device: Device) -> list[Word]:
    return [device.process.eq(plugin(device.address.fn).process).to(S64)]


def _share_executable(fn: Function, args: Value) -> None:
    Loaded(Args(args).handle).owners.add(1)
    Args(args).first = Args(args).handle


def _delete_executable(fn: Function, args: Value) -> None:
    Loaded(Args(args).handle).is_deleted = 1


def _add_view(fn: Function, args: Value) -> Value:
    buffer = Args(args).handle
    refusal = buffers.use(fn, buffer)
    leave_if(refusal.ne(0), refusal)
    error = buffers.settle_address(fn, buffer)
    with fn.when(error.ne(0), rare=True):
        buffers.stop_using(fn, buffer)
        fn.leave(error)
    forms.expose(fn, buffer)
    return error


def _remove_view(fn: Function, args: Value) -> None:
    forms.conceal(fn, Args(args).handle)
    buffers.stop_using(fn, Args(args).handle)


def _data_address(fn: Function, args: Value) -> None:
    """Whoever asks may read the data, so this waits for it."""
    buffer = DeviceBuffer(Args(args).handle)
    leave_if(buffer.is_deleted.ne(0), buffers.already_deleted(fn))
    events.wait_for(fn, buffer.event)
    error = events.error_of(buffer.event)
    leave_if(error.ne(0), error)
    forms.expose(fn, buffer.address)  # for good
    Args(args).first = buffer.data


@Procedure
def give_row_major(fn: Function, rank: Value, found: Value) -> Value:
    with fn.when(rank >= plugin(fn).row_major_count, rare=True):
        fn.leave(python.serve(fn, "find_row_major", rank, found))
    memory(found)[0] = memory(plugin(fn).row_major)[rank]
    return fn.index(0)


def _layout_of_buffer(fn: Function, args: Value) -> Value:
    buffer = DeviceBuffer(Args(args).handle)
    Args(args).first = buffer.order
    leave_if(buffer.order.ne(0))
    return give_row_major(fn, buffer.rank, Args(args).address_of("first"))


def _default_layout(fn: Function, args: Value) -> Value:
    return give_row_major(fn, DefaultLayoutArgs(args).rank, DefaultLayoutArgs(args).address_of("layout"))


def _create_context(fn: Function, args: Value) -> None:
    Args(args).handle = allocate(fn, WORD)


def _destroy_context(fn: Function, args: Value) -> None:
    call(fn, "free", Args(args).handle)


def _add_user_data(fn: Function, args: Value) -> None:
    """All that jaxlib adds is a program's callbacks."""
    memory(UserDataArgs(args).context)[0] = UserDataArgs(args).data


def _serialize(fn: Function, args: Value) -> Value:
    SerializeArgs(args).deleter = free_serialized.address(fn)
    return python.serve(fn, "serialize", args)


@Procedure
def free_serialized(fn: Function, data: Value) -> None:
    gil = call(fn, "PyGILState_Ensure")
    call(fn, "Py_DecRef", data)
    call(fn, "PyGILState_Release", gil)


def _stop_trace(fn: Function, args: Value) -> Value:
    """A trace that is left running is stopped as Python exits."""
    leave_if(as_int(call(fn, "Py_IsInitialized")).eq(0))
    return python.serve(fn, "stop_trace", args)


def _no_deleter(handle: Struct) -> list[Word]:
    """What the client is to free, and the function with which."""
    return [0, nothing.address(handle.address.fn)]


_dimensions = _getter(DeviceBuffer, lambda buffer: [buffer.dims, buffer.rank])
_platform_name = _getter(Device, lambda device: [plugin(device.address.fn).name, plugin(device.address.fn).name_size])

_BODIES: dict[str, _Body | Procedure] = {
    "Error_Destroy": _on_handle(release_error),
    "Error_Message": _getter(Outcome, lambda error: [error.address + Outcome.size, error.message_size]),
    "Error_GetCode": _fields(Outcome, "status"),
    "Error_ForEachPayload": nothing,
    "Plugin_Initialize": nothing,
    "Plugin_Attributes": _plugin_attributes,
    "Event_Destroy": _on_handle(events.release_event),
    "Event_IsReady": _getter(Event, lambda event: [events.has_happened(event.address).to(S64)]),
    "Event_Error": _await_event,
    "Event_Await": _await_event,
    "Event_OnReady": _call_when_ready,
    "Client_Create": _create_client,
    "Client_Destroy": nothing,
    "Client_PlatformName": _fields(Plugin, "name", "name_size"),
    "Client_PlatformVersion": _fields(Plugin, "version", "version_size"),
    "Client_ProcessIndex": _fields(Plugin, "process"),
    "Client_Devices": _fields(Plugin, "devices", "device_count"),
    "Client_AddressableDevices": _fields(Plugin, "own_devices", "own_device_count"),
    "Client_AddressableMemories": _fields(Plugin, "memories", "memory_count"),
    "Client_LookupDevice": _look_up_device("devices", "device_count"),
    "Client_LookupAddressableDevice": _look_up_device("own_devices", "own_device_count"),
    "Client_DefaultDeviceAssignment": _in_python("assign_devices"),
    "Client_Compile": _in_python("compile"),
    "Client_BufferFromHostBuffer": transfers.from_host,
    "Client_CreateViewOfDeviceBuffer": transfers.borrow,
    "Client_DefaultLayout": _default_layout,
    "DeviceDescription_Id": _fields(Device, "id"),
    "DeviceDescription_ProcessIndex": _fields(Device, "process"),
    "DeviceDescription_Attributes": _constants(0, 0),
    "DeviceDescription_Kind": _platform_name,
    "DeviceDescription_DebugString": _fields(Device, "label", "label_size"),
    "DeviceDescription_ToString": _fields(Device, "text", "text_size"),
    "Device_GetDescription": _fields(Device, "address"),
    "Device_GetAttributes": _getter(Device, lambda device: [0, 0, *_no_deleter(device)]),
    "Device_IsAddressable": _getter(Device, _is_own),
    "Device_LocalHardwareId": _fields(Device, "local_id"),
    "Device_AddressableMemories": _fields(Device, "memories", "memory_count"),
    "Device_DefaultMemory": _fields(Device, "default_memory"),
    "Memory_Id": _fields(Memory, "id"),
    "Memory_Kind": _fields(Memory, "kind", "kind_size"),
    "Memory_Kind_Id": _fields(Memory, "kind_id"),
    "Memory_DebugString": _fields(Memory, "label", "label_size"),
    "Memory_ToString": _fields(Memory, "text", "text_size"),
    "Memory_AddressableByDevices": _getter(Memory, lambda home: [home.address + Memory.words["device"] * WORD, 1]),
    "Executable_Destroy": _on_handle(python.release_executable),
    "Executable_Name": _fields(Loaded, "name", "name_size"),
    "Executable_NumReplicas": _fields(Loaded, "replicas"),
    "Executable_NumPartitions": _fields(Loaded, "partitions"),
    "Executable_NumOutputs": _fields(Loaded, "result_count"),
    "Executable_SizeOfGeneratedCodeInBytes": _constants(0),
    "Executable_OutputElementTypes": _fields(Loaded, "result_types", "result_count"),
    "Executable_OutputDimensions": _fields(Loaded, "result_count", "result_dims", "result_ranks"),
    "Executable_OutputMemoryKinds": _fields(Loaded, "result_count", "result_kinds", "result_kind_sizes"),
    "Executable_OptimizedProgram": _in_python("optimized_program"),
    "Executable_GetCostAnalysis": _in_python("costs"),
    "Executable_GetCompiledMemoryStats": _in_python("memory_statistics"),
    "Executable_Serialize": _serialize,
    "Executable_DeserializeAndLoad": _in_python("deserialize"),
    "LoadedExecutable_Destroy": _on_handle(python.release_executable),
    "LoadedExecutable_GetExecutable": _share_executable,
    "LoadedExecutable_AddressableDevices": _fields(Loaded, "devices", "device_count"),
    "LoadedExecutable_AddressableDeviceLogicalIds": _fields(Loaded, "logical_ids", "device_count"),
    "LoadedExecutable_GetDeviceAssignment": _getter(
        Loaded, lambda x: [x.assignment, x.assignment_size, *_no_deleter(x)]
    ),
    "LoadedExecutable_Delete": _delete_executable,
    "LoadedExecutable_IsDeleted": _fields(Loaded, "is_deleted"),
    "LoadedExecutable_Execute": execute_loaded,
    "Buffer_Destroy": _on_handle(buffers.destroy),
    "Buffer_Delete": _on_handle(buffers.delete),
    "Buffer_IsDeleted": _fields(DeviceBuffer, "is_deleted"),
    "Buffer_ElementType": _fields(DeviceBuffer, "type"),
    "Buffer_Dimensions": _dimensions,
    "Buffer_UnpaddedDimensions": _dimensions,
    "Buffer_DynamicDimensionIndices": _constants(0, 0),
    "Buffer_OnDeviceSizeInBytes": _fields(DeviceBuffer, "bytes"),
    "Buffer_Device": _getter(DeviceBuffer, lambda buffer: [Memory(buffer.memory).device]),
    "Buffer_Memory": _fields(DeviceBuffer, "memory"),
    "Buffer_IsOnCpu": _constants(True),
    "Buffer_ReadyEvent": _getter(DeviceBuffer, lambda buffer: [buffers.ready_event(buffer.address.fn, buffer.address)]),
    "Buffer_ToHostBuffer": transfers.to_host,
    "Buffer_CopyToMemory": transfers.copy_to_memory,
    "Buffer_UnsafePointer": _data_address,
    "Buffer_OpaqueDeviceMemoryDataPointer": _fields(DeviceBuffer, "data"),
    "Buffer_IncreaseExternalReferenceCount": _add_view,
    "Buffer_DecreaseExternalReferenceCount": _remove_view,
    "Buffer_Layout": _layout_of_buffer,
    "Layout_Destroy": nothing,
    "Layout_Serialize": _getter(Order, lambda order: [order.text, order.text_size, *_no_deleter(order)]),
    "ExecuteContext_Create": _create_context,
    "ExecuteContext_Destroy": _destroy_context,
    "FFI_AddUserData": _add_user_data,
    "Profiler_Create": _in_python("create_tracer"),
    "Profiler_Destroy": nothing,
    "Profiler_Start": _in_python("start_trace"),
    "Profiler_Stop": _stop_trace,
    "Profiler_CollectData": _in_python("collect_trace"),
}

ENTRIES = {name: body if isinstance(body, Procedure) else Procedure(body, name) for name, body in _BODIES.items()}
OTHER_EXPORTS = unimplemented, queue.install_handlers, queue.before_fork, queue.in_forked_child
