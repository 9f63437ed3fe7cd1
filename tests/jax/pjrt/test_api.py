"""The table of functions, called as a client in C would call it."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.errors import LimitError, UnsupportedError
from thunkwright.ir import dtypes
from thunkwright.jax import pjrt
from thunkwright.jax.pjrt import api, protos
from thunkwright.jax.pjrt.api import Status
from thunkwright.jax.pjrt.records import Arena, words_at

F32 = api.TYPE_CODES[dtypes.F32]
FAILURES = {b"unsupported": UnsupportedError("no such op"), b"limit": LimitError("too big"), b"bug": KeyError("é")}
DOUBLE = b"ENTRY main { x = f32[2] parameter(0)  ROOT y = f32[2] add(x, x) }"
UNTOUCHED = -1


class Failure(Exception):
    pass


class Client:
    def __init__(self):
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
        capsule = pjrt.Client(
            pjrt.Topology.of_one_process(2), SimpleNamespace(compile=self.make_program), [1, 2, 3]
        ).capsule
        self.table = words_at(pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"pjrt_c_api"))
        self.arena, self.convention = Arena(), ctypes.CFUNCTYPE
        self.handle = self.call("Client_Create", *[0] * 7)[-1]
        self.device = self.call("Client_LookupDevice", self.handle, 1, 0)[-1]

    @staticmethod
    def make_program(code, options):
        if code in FAILURES:
            raise FAILURES[code]
        return pjrt.Program(tw.compile(code.decode(), donate=[0]), "double", [1], bytes, dict, bytes, donated=[0])

    def function(self, name):
        return self.convention(ctypes.c_int64, ctypes.c_int64)(self.table[5 + api.FUNCTIONS.index(name)])

    def call(self, name, *words, spare_bytes=0):
        """The words of the arguments afterwards. What follows them must not have been written."""
        args = np.array([8 * (2 + len(words)) - spare_bytes, 0, *words, UNTOUCHED], np.int64)
        if error := self.function(name)(args.ctypes.data):
            _, text, size = self.call("Error_Message", error, 0, 0)
            failure = Failure(Status(self.call("Error_GetCode", error, 0)[1]), ctypes.string_at(text, size).decode())
            self.call("Error_Destroy", error)
            raise failure
        assert args[-1] == UNTOUCHED
        return args[2:-1].tolist()

    def compile(self, text):
        code = self.arena.record(api.Code, **self.arena.sized(data=text, format="mlir"))
        return self.call("Client_Compile", self.handle, code.address, self.arena.data(b""), 0, 0)[-1]

    def put(self, *numbers, type_code=F32):
        data, dims = self.arena.array(numbers, np.float32), self.arena.array([len(numbers)])
        words = self.handle, data, type_code, dims, 1, 0, 0, 0, self.device, 0, 0, 0, 0
        return self.call("Client_BufferFromHostBuffer", *words)[-1]

    def get(self, buffer, count=2):
        array = np.zeros(count, np.float32)
        self.call("Event_Await", self.call("Buffer_ToHostBuffer", buffer, 0, array.ctypes.data, array.nbytes, 0)[-1])
        return array.tolist()

    def execute(self, executable, *buffers, kept=()):
        array = self.arena.array
        options = self.arena.record(api.ExecuteOptions, kept=array(kept), kept_count=len(kept)).address
        arguments, results = array([array(buffers)]), array([0])
        self.call("LoadedExecutable_Execute", executable, options, arguments, 1, len(buffers), array([results]), 0, 0)
        return words_at(results)[0]


@pytest.fixture(scope="module")
def client():
    return Client()


def failure_of(action, *arguments, **keywords):
    with pytest.raises(Failure) as caught:
        action(*arguments, **keywords)
    return caught.value.args


def test_the_table_states_its_size_and_a_version_that_clients_accept(client):
    assert client.table[0] == 40 + 8 * len(api.FUNCTIONS)
    assert (client.table[4] & 0xFFFFFFFF, client.table[4] >> 32 >= 29) == (0, True)
    assert failure_of(client.call, "Client_DmaMap")[0] == Status.UNIMPLEMENTED


def test_nothing_is_written_past_the_size_of_the_arguments(client):
    assert client.call("Device_LocalHardwareId", client.device, -1, spare_bytes=4)[1] == 1 - (1 << 32)
    assert client.call("Device_GetAttributes", client.device, 5, 5) == [client.device, 0, 0]
    assert client.call("Executable_GetCompiledMemoryStats", client.compile(DOUBLE), 0, 0, 0)[2:] == [8, 8]


def test_a_memory_starts_with_a_null_table_of_functions(client):
    assert words_at(client.call("Device_DefaultMemory", client.device, 0)[1])[0] == 0


@pytest.mark.parametrize("kind", ["Error", "Event", "Buffer", "Executable", "LoadedExecutable", "Client"])
def test_null_may_be_destroyed(client, kind):
    assert client.call(f"{kind}_Destroy", 0) == [0]


def test_errors_keep_their_kind_and_their_text(client):
    assert failure_of(client.compile, b"unsupported") == (Status.UNIMPLEMENTED, "error[unsupported]: no such op")
    assert failure_of(client.compile, b"limit")[0] == Status.RESOURCE_EXHAUSTED
    assert failure_of(client.compile, b"ENTRY main {")[0] == Status.INVALID_ARGUMENT
    status, text = failure_of(client.compile, b"bug")
    assert status == Status.INTERNAL and "make_program" in text and "KeyError: 'é'" in text


def test_bad_requests_are_refused(client):
    double = client.compile(DOUBLE)
    assert failure_of(client.call, "Client_LookupDevice", client.handle, 2, 0)[0] == Status.INVALID_ARGUMENT
    assert "element type" in failure_of(client.put, 1, type_code=200)[1]
    assert "too small" in failure_of(client.get, client.put(1, 2, 3))[1]
    assert "number of arguments" in failure_of(client.execute, double)[1]
    assert "size or layout of its parameter" in failure_of(client.execute, double, client.put(1, 2, 3))[1]


@pytest.mark.parametrize("convention", [ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE], ids=["without the GIL", "with it"])
def test_a_donation_is_taken_unless_the_call_withholds_it(client, convention, monkeypatch):
    monkeypatch.setattr(client, "convention", convention)
    double, x = client.compile(DOUBLE), client.put(1, 2)
    assert client.get(client.execute(double, x, kept=[0])) == [2, 4]
    assert client.get(x) == [1, 2]
    assert client.get(client.execute(double, x)) == [2, 4]
    assert client.call("Buffer_IsDeleted", x, 0)[1] == 1
    assert "deleted or donated" in failure_of(client.execute, double, x)[1]


def test_an_event_calls_back_at_once_with_its_buffers_error(client):
    x, heard = client.put(1), []
    listen = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(lambda error, tag: heard.append((bool(error), tag)))
    for tag in 7, 8:
        event = client.call("Buffer_ReadyEvent", x, 0)[1]
        client.call("Event_OnReady", event, ctypes.cast(listen, ctypes.c_void_p).value, tag)
        client.call("Buffer_Delete", x)
    assert heard == [(False, 7), (True, 8)]


def test_a_device_assignment_lists_the_replicas_of_each_partition():
    replicas, partitions, *columns = protos.fields(protos.device_assignment([0, 1, 2, 3, 4, 300], 2))
    assert (replicas, partitions) == ((1, 2), (2, 3))
    assert [[id_ for _, id_ in protos.fields(column)] for _, column in columns] == [[0, 3], [1, 4], [2, 300]]
