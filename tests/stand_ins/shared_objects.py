"""A shared library whose symbols are Python functions. It holds no code: each symbol is an absolute address."""

import ctypes
import inspect
import struct
import sys
import tempfile
import traceback
from pathlib import Path

i32 = ctypes.c_int32  # a parameter with no annotation is a 64-bit word

calls = []  # the name and the arguments of each
faults = []  # what was wrong with any
failing = {}  # a status to give in place of the work, by the function's name

_HEADERS_BYTES, _ABSOLUTE, _GLOBAL_FUNCTION = 64 + 3 * 56, 0xFFF1, 0x12
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 4, 5, 6, 10, 11, 14
_LOAD, _DYNAMIC, _STACK, _READ_WRITE = 1, 2, 0x6474E551, 6


def put(address, value, kind=ctypes.c_int64):
    """Give a result through a pointer, unless that is null."""
    if address:
        kind.from_address(address).value = value


def words(address, count):
    return (ctypes.c_int64 * count).from_address(address)[:] if count else []


def constant_text(text, _kept={}):  # noqa: B006
    return ctypes.addressof(_kept.setdefault(text, ctypes.create_string_buffer(text.encode())))


class SharedObject:
    """`fault_status` is what a function gives if its arguments fail an assertion."""

    def __init__(self, soname, fault_status=1):
        self.soname, self.addresses = soname, {}
        self._fault_status, self._callbacks = fault_status, []

    def export(self, function, *names):
        """A decorator. A function that returns nothing has succeeded."""
        kinds = [
            ctypes.c_int64 if parameter.annotation is parameter.empty else parameter.annotation
            for parameter in inspect.signature(function).parameters.values()
        ]
        for name in names or [function.__name__]:
            callback = ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)(self._recorded(name, function))
            self._callbacks.append(callback)
            self.addresses[name] = ctypes.cast(callback, ctypes.c_void_p).value
        return function

    def _recorded(self, name, function):
        def call(*arguments):
            calls.append((name, arguments))
            try:
                return failing.get(name) or function(*arguments) or 0
            except Exception:
                faults.append(f"{name}{arguments}\n{traceback.format_exc()}")
                print(faults[-1], file=sys.stderr)
                return self._fault_status

        return call

    def load(self):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the bindings call it while Python shuts down
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, self.soname)).write_bytes(_elf(self.soname, self.addresses))
            return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def _elf(soname, addresses):
    """One segment: the headers, the symbols, a hash table with one chain, the dynamic section and the names."""
    strings, symbols = b"\0" + soname.encode() + b"\0", bytes(24)
    for name, address in addresses.items():
        symbols += struct.pack("<IBBHQQ", len(strings), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        strings += name.encode() + b"\0"
    count = len(addresses)
    chain = struct.pack(f"<{4 + count}I", 1, count + 1, count, 0, *range(count)) + bytes(count % 2 * 4)
    chain_at = _HEADERS_BYTES + len(symbols)
    dynamic_at, dynamic_size = chain_at + len(chain), 7 * 16
    entries = {_SYMBOLS: _HEADERS_BYTES, _HASH: chain_at, _STRINGS: dynamic_at + dynamic_size, _SONAME: 1}
    entries |= {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: 24, 0: 0}
    body = symbols + chain + b"".join(struct.pack("<QQ", *entry) for entry in entries.items()) + strings
    segments = (_LOAD, 0, _HEADERS_BYTES + len(body), 65536), (_DYNAMIC, dynamic_at, dynamic_size, 8), (_STACK, 0, 0, 8)
    with open(sys.executable, "rb") as python:
        identity, machine = python.read(16), python.read(4)[2:]
    header = identity + struct.pack("<H2sIQQQIHHHHHH", 3, machine, 1, 0, 64, 0, 0, 64, 56, len(segments), 0, 0, 0)
    for kind, at, size, alignment in segments:
        header += struct.pack("<IIQQQQQQ", kind, _READ_WRITE, at, at, at, size, size, alignment)
    return header + body
