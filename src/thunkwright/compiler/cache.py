"""The disk cache of compiled code. Whatever goes wrong with it costs a recompile and nothing more.

An entry is one file: a magic number with the format's version, a SHA-256 of its key and all that follows, the length
of a JSON header, the header, and then raw blobs whose sizes the header lists.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from thunkwright.codegen.native.linker import Code
from thunkwright.custom_calls.registry import PythonCall, python_function
from thunkwright.ir import Shape, dtypes
from thunkwright.runtime.core.driver import Command
from thunkwright.runtime.image import Image
from thunkwright.support import provenance
from thunkwright.support.files import termination_deferred
from thunkwright.thunks.tree import Allocation, HostCall, Slice, Thunk

LIMIT_BYTES = 1 << 30
LEAST_CHARGE = 128 << 10  # for an entry, however small, so that their number is bounded too

_MAGIC = b"thunkwright cache 1\n"
_OFF = ("off", "0", "false", "no", "none")
_ON = ("on", "1", "true", "yes")
_SUFFIX = ".twc"
_OUR_FILES = re.compile(r"[0-9a-f]{64}\w*\.twc")
_SCALARS = (bool, int, float, str)
_TRIMS_PER_TURNOVER = 64
_PLAIN_FIELDS = (
    "symbols", "kinds", "sizes", "parameters", "results", "parameter_names", "threads", "local_bytes",
    "labels", "name", "devices", "preparations",
)  # fmt: skip

Blob = bytes | memoryview

_carried: ContextVar[dict[str, bytes] | None] = ContextVar("carried", default=None)


def folder() -> Path | None:
    """None if the cache is off."""
    chosen = os.environ.get("THUNKWRIGHT_CACHE", "").strip()
    if chosen.lower() in _OFF:
        return None
    if chosen and chosen.lower() not in _ON:
        return Path(os.path.expanduser(chosen))
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "thunkwright")
    return default if default.is_absolute() else None


def _checksum(key: str, parts: Iterable[Blob]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def is_on() -> bool:
    return (folder() is not None or _carried.get() is not None) and provenance.is_source_as_imported()


@contextlib.contextmanager
def carrying(entries: dict[str, bytes]) -> Iterator[None]:
    """Within this, entries are looked for here before the folder, and all that are read or written are put here."""
    token = _carried.set(entries)
    try:
        yield
    finally:
        _carried.reset(token)


def pack(key: str, header: Any, blobs: Sequence[Blob]) -> list[Blob]:
    text = json.dumps([header, [len(blob) for blob in blobs]]).encode()
    parts = [len(text).to_bytes(8, "little"), text, *blobs]
    return [_MAGIC, _checksum(key, parts), *parts]


def unpack(key: str, entry: bytes) -> tuple[Any, list[memoryview]] | None:
    """The header and the blobs of an entry, if it is sound."""
    checksum, rest = entry[len(_MAGIC) : len(_MAGIC) + 32], memoryview(entry)[len(_MAGIC) + 32 :]
    if not entry.startswith(_MAGIC) or checksum != _checksum(key, [rest]):
        return None
    start = 8 + int.from_bytes(rest[:8], "little")
    header, sizes = json.loads(bytes(rest[8:start]))
    return header, [rest[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=start))]


def read(key: str) -> tuple[Any, list[memoryview]] | None:
    if not is_on():
        return None
    carried = _carried.get()
    entry = (carried or {}).get(key) or _read_file(key)
    if (found := unpack(key, entry)) and carried is not None:
        carried[key] = entry
    return found


def _read_file(key: str) -> bytes:
    if (home := folder()) is None:
        return b""
    try:
        with open(home / (key + _SUFFIX), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:  # it holds code, so only we may have written it
                return b""
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # trimming spares what was used last
            return file.read()
    except OSError:
        return b""


def write(key: str, header: Any, blobs: Sequence[Blob]) -> None:
    if not is_on():
        return
    parts = pack(key, header, blobs)
    if (carried := _carried.get()) is not None:
        carried[key] = b"".join(parts)
    size = sum(map(len, parts))
    if (home := folder()) is None or size > LIMIT_BYTES // 4:
        return
    with termination_deferred(), contextlib.suppress(OSError):
        home.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, key, home)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.replace(temporary, home / (key + _SUFFIX))
        except BaseException:
            os.unlink(temporary)
            raise
        # Listing the folder is slow, so the key draws lots, with odds in proportion to what this entry adds.
        if int(key, 16) % LIMIT_BYTES < _TRIMS_PER_TURNOVER * max(size, LEAST_CHARGE):
            _trim(home)


def _trim(home: Path) -> None:
    """Keep the most recently used entries, and leave room for what is written before the next trim."""
    entries = []
    for item in os.scandir(home):
        with contextlib.suppress(OSError):  # another process may be trimming too
            if _OUR_FILES.fullmatch(item.name):
                entries.append((item.stat().st_mtime_ns, item.stat().st_size, item.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += max(size, LEAST_CHARGE)
        if total > LIMIT_BYTES * 3 // 4:
            with contextlib.suppress(OSError):
                os.unlink(path)


def code(key: str, build: Callable[[], Code]) -> Code:
    """The stored code, or else what `build` gives, which is then stored."""
    if entry := read(key):
        return Code(list(map(bytes, entry[1])), entry[0])
    built = build()
    write(key, built.provided, built.objects)
    return built


def can_store(call: HostCall) -> bool:
    """Whether its function can be found again by name, and its attributes survive JSON."""
    return isinstance(call.function, PythonCall) and all(type(x) in _SCALARS for x in call.function.attributes.values())


def write_image(key: str, image: Image, custom_targets: Sequence[str]) -> None:
    """Only for a program whose host calls can all be stored."""
    header = {name: getattr(image, name) for name in _PLAIN_FIELDS} | {
        "provided": image.code.provided,
        "contents": list(image.contents),
        "host_calls": [[after - 1, *_call_to_json(call)] for after, call in image.host_calls.items()],
        "shapes": [_shape_to_json(shape) for shape in (image.result_shape, *image.parameter_shapes)],
    }
    contents = [array.data for array in image.contents.values()]
    tables = [image.commands.tobytes(), image.slots.tobytes()]
    write(key, [header, custom_targets], [*tables, *contents, *image.code.objects])


def read_image(key: str) -> tuple[Image, list[str]] | None:
    """With the targets of the custom calls that its module had."""
    if (entry := read(key)) is None:
        return None
    (header, custom_targets), (commands, slots, *blobs) = entry
    result_shape, *parameter_shapes = map(_shape_from_json, header["shapes"])
    if not all(python_function(name) for _, name, *_ in header["host_calls"]):
        return None
    indices = header["contents"]
    image = Image(
        code=Code(list(map(bytes, blobs[len(indices) :])), header["provided"]),
        commands=np.frombuffer(commands, np.int64).reshape(-1, len(Command.words)),
        slots=np.frombuffer(slots, np.int64).reshape(-1, 2),
        contents={index: np.frombuffer(blob, np.uint8) for index, blob in zip(indices, blobs, strict=False)},
        parameter_shapes=parameter_shapes,
        result_shape=result_shape,
        thunks={number: _call_from_json(header, *rest) for number, *rest in header["host_calls"]},
        **{name: header[name] for name in _PLAIN_FIELDS},
    )
    return image, custom_targets


def _call_to_json(call: HostCall) -> list[Any]:
    assert isinstance(function := call.function, PythonCall)
    sides = [
        [[x.allocation.index, x.offset, _shape_to_json(x.shape)] for x in xs] for xs in (call.inputs, call.outputs)
    ]
    return [function.name, function.attributes, sides]


def _call_from_json(header: dict[str, Any], name: str, attributes: dict[str, Any], sides: list[Any]) -> Thunk:
    def place(index: int, offset: int, shape_data: list[Any]) -> Slice:
        shape = _shape_from_json(shape_data)
        return Slice(Allocation(index, header["kinds"][index], header["sizes"][index]), offset, shape, shape.bytes)

    inputs, outputs = ([place(*x) for x in side] for side in sides)
    operands, results = (tuple(x.shape for x in side) for side in (inputs, outputs))
    function = python_function(name)
    assert function
    return HostCall(PythonCall(name, operands, results, function, attributes), inputs, outputs)


def _shape_to_json(shape: Shape) -> list[Any]:
    return [shape.dtype.name, shape.dims, [_shape_to_json(element) for element in shape.elements]]


def _shape_from_json(data: list[Any]) -> Shape:
    name, dims, elements = data
    return Shape(dtypes.BY_NAME[name], tuple(dims), elements=tuple(map(_shape_from_json, elements)))
