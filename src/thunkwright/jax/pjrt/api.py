"""The layout of the PJRT C API, as far as we use it.

Each function takes the address of its arguments, which start with their size and a list of extensions. It returns an
error, or null.
"""

from enum import IntEnum

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S32
from thunkwright.runtime.core.language import Field, Struct

VERSION = 0, 104

FUNCTIONS = """
Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy Event_IsReady Event_Error
Event_Await Event_OnReady Client_Create Client_Destroy Client_PlatformName Client_ProcessIndex Client_PlatformVersion
Client_Devices Client_AddressableDevices Client_LookupDevice Client_LookupAddressableDevice Client_AddressableMemories
Client_Compile Client_DefaultDeviceAssignment Client_BufferFromHostBuffer DeviceDescription_Id
DeviceDescription_ProcessIndex DeviceDescription_Attributes DeviceDescription_Kind DeviceDescription_DebugString
DeviceDescription_ToString Device_GetDescription Device_IsAddressable Device_LocalHardwareId Device_AddressableMemories
Device_DefaultMemory Device_MemoryStats Memory_Id Memory_Kind Memory_DebugString Memory_ToString
Memory_AddressableByDevices Executable_Destroy Executable_Name Executable_NumReplicas Executable_NumPartitions
Executable_NumOutputs Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis Executable_OutputMemoryKinds
Executable_OptimizedProgram Executable_Serialize LoadedExecutable_Destroy LoadedExecutable_GetExecutable
LoadedExecutable_AddressableDevices LoadedExecutable_Delete LoadedExecutable_IsDeleted LoadedExecutable_Execute
Executable_DeserializeAndLoad LoadedExecutable_Fingerprint Buffer_Destroy Buffer_ElementType Buffer_Dimensions
Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices Buffer_GetMemoryLayout Buffer_OnDeviceSizeInBytes Buffer_Device
Buffer_Memory Buffer_Delete Buffer_IsDeleted Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent
Buffer_UnsafePointer Buffer_IncreaseExternalReferenceCount Buffer_DecreaseExternalReferenceCount
Buffer_OpaqueDeviceMemoryDataPointer CopyToDeviceStream_Destroy CopyToDeviceStream_AddChunk
CopyToDeviceStream_TotalBytes CopyToDeviceStream_GranuleSize CopyToDeviceStream_CurrentBytes TopologyDescription_Create
TopologyDescription_Destroy TopologyDescription_PlatformName TopologyDescription_PlatformVersion
TopologyDescription_GetDeviceDescriptions TopologyDescription_Serialize TopologyDescription_Attributes Compile
Executable_OutputElementTypes Executable_OutputDimensions Buffer_CopyToMemory Client_CreateViewOfDeviceBuffer
Executable_Fingerprint Client_TopologyDescription Executable_GetCompiledMemoryStats Memory_Kind_Id ExecuteContext_Create
ExecuteContext_Destroy Buffer_CopyRawToHost AsyncHostToDeviceTransferManager_Destroy
AsyncHostToDeviceTransferManager_TransferData Client_CreateBuffersForAsyncHostToDevice
AsyncHostToDeviceTransferManager_RetrieveBuffer AsyncHostToDeviceTransferManager_Device
AsyncHostToDeviceTransferManager_BufferCount AsyncHostToDeviceTransferManager_BufferSize
AsyncHostToDeviceTransferManager_SetBufferError AsyncHostToDeviceTransferManager_AddMetadata Client_DmaMap
Client_DmaUnmap Client_CreateUninitializedBuffer Client_UpdateGlobalProcessInfo TopologyDescription_Deserialize
Client_CreateAliasBuffer Client_FulfillAliasBuffer LoadedExecutable_GetDeviceAssignment Client_CreateErrorBuffer
AsyncHostToDeviceTransferManager_TransferLiteral Buffer_CopyRawToHostFuture Device_PoisonExecution
Device_CreateAsyncTrackingEvent AsyncTrackingEvent_Destroy Executable_GetCompileOptions
Buffer_DonateWithControlDependency Event_Create Event_Set Device_GetAttributes Client_Load
LoadedExecutable_AddressableDeviceLogicalIds Buffer_Bitcast Error_ForEachPayload TopologyDescription_Fingerprint
Executable_ParameterMemoryKinds
""".split()  # noqa: SIM905

# The functions of each extension that we have, by its type. An empty name stands for one that the client does without.
EXTENSIONS = {
    4: [
        "Layout_Destroy",
        "Layout_Serialize",
        "Client_DefaultLayout",
        "Buffer_Layout",
        "Topology_DefaultLayout",
        "",
        "",
    ],
    5: ["FFI_RegisterType", "FFI_AddUserData", "FFI_RegisterHandler"],
}
PROFILER_EXTENSION = 1  # it points to a table of its own, of these
PROFILER_FUNCTIONS = [
    "Error_Destroy", "Error_Message", "Error_GetCode",
    "Profiler_Create", "Profiler_Destroy", "Profiler_Start", "Profiler_Stop", "Profiler_CollectData",
]  # fmt: skip

_TYPE_NAMES = """
invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz
s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn
""".split()  # noqa: SIM905
ONE_BIT_CODES = _TYPE_NAMES.index("s1"), _TYPE_NAMES.index("u1")  # buffers may have them, and JAX's programs cannot
TYPE_CODES = {dtypes.BY_NAME[name]: code for code, name in enumerate(_TYPE_NAMES) if name in dtypes.BY_NAME}


class Status(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class ValueKind(IntEnum):
    STRING = 0
    INTEGERS = 2
    FLOAT = 3


class NamedValue(Struct):
    own_size = Field()
    name = Field(at=16)
    name_size = Field()
    kind = Field(dtype=S32)
    value = Field()
    count = Field()


class Code(Struct):
    """A program, in some format."""

    data = Field(at=16)
    data_size = Field()
    format = Field()
    format_size = Field()


class Layout(Struct):
    minor_to_major = Field(at=32)
    rank = Field()
    tile_count = Field(at=64)
    is_strided = Field(dtype=S32)


class ExecuteOptions(Struct):
    kept = Field(at=56)  # the numbers of the arguments that may not be donated
    kept_count = Field()
    context = Field()


class HostCallbacks(Struct):
    """What jaxlib puts in the context of each call: the Python functions that the program's callbacks number."""

    functions = Field()
    count = Field(dtype=S32)


# The arguments of functions


class Args(Struct):
    """Most functions take one handle, and what they take or give besides follows it."""

    own_size = Field()
    handle = Field(at=16)
    first = Field()
    second = Field()


class ClientCreateArgs(Struct):
    client = Field(at=64)


class CompileArgs(Struct):
    code = Field(at=24)
    options = Field()
    options_size = Field()
    executable = Field()


class SerializeArgs(Struct):
    data = Field(at=24)
    data_size = Field()
    owner = Field()
    deleter = Field()


class DeserializeArgs(Struct):
    data = Field(at=24)
    data_size = Field()
    executable = Field()
    options = Field()
    options_size = Field()


class DefaultAssignmentArgs(Struct):
    count = Field(at=32)
    ids = Field()


class FromHostArgs(Struct):
    data = Field(at=24)
    type = Field(dtype=S32)
    dims = Field()
    rank = Field()
    strides = Field()
    stride_count = Field()
    device = Field(at=80)
    memory = Field()
    layout = Field()
    done = Field()
    buffer = Field()


class ViewArgs(Struct):
    data = Field(at=24)
    dims = Field()
    rank = Field()
    type = Field(dtype=S32)
    layout = Field()
    device = Field()
    give_back = Field()
    lender = Field()
    buffer = Field(at=96)
    memory = Field()


class DefaultLayoutArgs(Struct):
    rank = Field(at=40)
    layout = Field()


class UserDataArgs(Struct):
    context = Field(at=16)
    data = Field(at=32)


class ToHostArgs(Struct):
    buffer = Field(at=16)
    layout = Field()
    destination = Field()
    room = Field()
    done = Field()


class ProfilerCreateArgs(Struct):
    profiler = Field(at=24)


class CollectArgs(Struct):
    data = Field(at=16)
    data_size = Field()


class ExecuteArgs(Struct):
    executable = Field(at=16)
    options = Field()
    arguments = Field()  # a list for each device
    device_count = Field()
    argument_count = Field()
    results = Field()  # likewise
    done = Field()  # an event for each device, or null
    device = Field()  # to run on in place of the executable's own, or null
