"""The native function behind each entry of the API. Most only copy fields of a handle, and are generated."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import S64, U8
from thunkwright.pjrt.api import Args, ClientCreateArgs, Status
from thunkwright.pjrt.core import buffers, python
from thunkwright.pjrt.core.execute import execute_loaded
from thunkwright.pjrt.core.handles import Buffer, Device, Loaded, Memory, Outcome, Plugin, failed, outcome, plugin
from thunkwright.runtime.core import blocks
from thunkwright.runtime.core.language import WORD, Procedure, Struct, Word, call, leave_if, memory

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


def _refuse_to_serialize(fn: Function, args: Value) -> Value:
    message = "thunkwright's executables cannot be serialized: its own disk cache keeps them between runs"
    return outcome(fn, Status.UNIMPLEMENTED, message)


def _destroy_error(fn: Function, args: Value) -> None:
    error = Outcome(Args(args).handle)
    with fn.when(error.address.ne(0)), fn.when(error.is_allocated.ne(0)):
        call(fn, "free", error.address)


def _error_of_event(fn: Function, args: Value) -> Value:
    return select(failed(Args(args).handle), Args(args).handle, 0)


def _call_when_ready(fn: Function, args: Value) -> None:
    call(fn, Args(args).first, _error_of_event(fn, args), Args(args).second)


def _plugin_attributes(fn: Function, args: Value) -> None:
    _answer(args, [plugin(fn).attributes, plugin(fn).attribute_count], "handle")


def _create_client(fn: Function, args: Value) -> None:
    ClientCreateArgs(args).client = plugin(fn).address


def _look_up_device(fn: Function, args: Value) -> None:
    number = Args(args).first & 0xFFFFFFFF
    leave_if(number >= plugin(fn).device_count, outcome(fn, Status.INVALID_ARGUMENT, "no device has this id"))
    Args(args).second = memory(plugin(fn).devices)[number]


def _share_executable(fn: Function, args: Value) -> None:
    Loaded(Args(args).handle).owners.add(1)
    Args(args).first = Args(args).handle


def _delete_executable(fn: Function, args: Value) -> None:
    Loaded(Args(args).handle).is_deleted = 1


def _block_address(fn: Function, args: Value) -> None:
    buffer = Buffer(Args(args).handle)
    leave_if(failed(buffer.outcome), buffer.outcome)
    Args(args).first = buffer.block


def _no_deleter(handle: Struct) -> list[Word]:
    """What the client is to free, and the function with which."""
    return [0, nothing.address(handle.address.fn)]


_dimensions = _getter(Buffer, lambda buffer: [buffer.address + Buffer.size, buffer.rank])
_platform_name = _getter(Device, lambda device: [plugin(device.address.fn).name, plugin(device.address.fn).name_size])

_BODIES: dict[str, _Body | Procedure] = {
    "Error_Destroy": _destroy_error,
    "Error_Message": _getter(Outcome, lambda error: [error.address + Outcome.size, error.message_size]),
    "Error_GetCode": _fields(Outcome, "status"),
    "Error_ForEachPayload": nothing,
    "Plugin_Initialize": nothing,
    "Plugin_Attributes": _plugin_attributes,
    "Event_Destroy": nothing,
    "Event_IsReady": _constants(True),
    "Event_Error": _error_of_event,
    "Event_Await": _error_of_event,
    "Event_OnReady": _call_when_ready,
    "Client_Create": _create_client,
    "Client_Destroy": nothing,
    "Client_PlatformName": _fields(Plugin, "name", "name_size"),
    "Client_PlatformVersion": _fields(Plugin, "version", "version_size"),
    "Client_ProcessIndex": _constants(0),
    "Client_Devices": _fields(Plugin, "devices", "device_count"),
    "Client_AddressableDevices": _fields(Plugin, "devices", "device_count"),
    "Client_AddressableMemories": _fields(Plugin, "memories", "memory_count"),
    "Client_LookupDevice": _look_up_device,
    "Client_LookupAddressableDevice": _look_up_device,
    "Client_DefaultDeviceAssignment": _in_python("assign_devices"),
    "Client_Compile": _in_python("compile"),
    "Client_BufferFromHostBuffer": buffers.from_host,
    "DeviceDescription_Id": _fields(Device, "id"),
    "DeviceDescription_ProcessIndex": _constants(0),
    "DeviceDescription_Attributes": _constants(0, 0),
    "DeviceDescription_Kind": _platform_name,
    "DeviceDescription_DebugString": _fields(Device, "label", "label_size"),
    "DeviceDescription_ToString": _fields(Device, "text", "text_size"),
    "Device_GetDescription": _fields(Device, "address"),
    "Device_GetAttributes": _getter(Device, lambda device: [0, 0, *_no_deleter(device)]),
    "Device_IsAddressable": _constants(True),
    "Device_LocalHardwareId": _fields(Device, "id"),
    "Device_AddressableMemories": _fields(Device, "memories", "memory_count"),
    "Device_DefaultMemory": _fields(Device, "default_memory"),
    "Memory_Id": _fields(Memory, "id"),
    "Memory_Kind": _fields(Memory, "kind", "kind_size"),
    "Memory_Kind_Id": _fields(Memory, "kind_id"),
    "Memory_DebugString": _fields(Memory, "text", "text_size"),
    "Memory_ToString": _fields(Memory, "text", "text_size"),
    "Memory_AddressableByDevices": _getter(Memory, lambda home: [home.address + Memory.words["device"] * WORD, 1]),
    "Executable_Destroy": python.destroy_executable,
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
    "Executable_Serialize": _refuse_to_serialize,
    "Executable_DeserializeAndLoad": _refuse_to_serialize,
    "LoadedExecutable_Destroy": python.destroy_executable,
    "LoadedExecutable_GetExecutable": _share_executable,
    "LoadedExecutable_AddressableDevices": _fields(Loaded, "devices", "device_count"),
    "LoadedExecutable_AddressableDeviceLogicalIds": _fields(Loaded, "logical_ids", "device_count"),
    "LoadedExecutable_GetDeviceAssignment": _getter(
        Loaded, lambda x: [x.assignment, x.assignment_size, *_no_deleter(x)]
    ),
    "LoadedExecutable_Delete": _delete_executable,
    "LoadedExecutable_IsDeleted": _fields(Loaded, "is_deleted"),
    "LoadedExecutable_Execute": execute_loaded,
    "Buffer_Destroy": lambda fn, args: buffers.discard(fn, Args(args).handle),
    "Buffer_Delete": lambda fn, args: buffers.delete(fn, Args(args).handle),
    "Buffer_IsDeleted": _fields(Buffer, "is_deleted"),
    "Buffer_ElementType": _fields(Buffer, "type"),
    "Buffer_Dimensions": _dimensions,
    "Buffer_UnpaddedDimensions": _dimensions,
    "Buffer_DynamicDimensionIndices": _constants(0, 0),
    "Buffer_OnDeviceSizeInBytes": _fields(Buffer, "bytes"),
    "Buffer_Device": _getter(Buffer, lambda buffer: [Memory(buffer.memory).device]),
    "Buffer_Memory": _fields(Buffer, "memory"),
    "Buffer_IsOnCpu": _constants(True),
    "Buffer_ReadyEvent": _fields(Buffer, "outcome"),
    "Buffer_ToHostBuffer": buffers.to_host,
    "Buffer_CopyToMemory": buffers.copy_to_memory,
    "Buffer_UnsafePointer": _block_address,
    "Buffer_OpaqueDeviceMemoryDataPointer": _fields(Buffer, "block"),
    "Buffer_IncreaseExternalReferenceCount": lambda fn, args: buffers.pin(fn, Args(args).handle),
    "Buffer_DecreaseExternalReferenceCount": lambda fn, args: blocks.release(fn, Buffer(Args(args).handle).block),
}

ENTRIES = {name: body if isinstance(body, Procedure) else Procedure(body, name) for name, body in _BODIES.items()}
EXPORTS = list(dict.fromkeys([unimplemented, *ENTRIES.values()]))
