"""Protocol buffers: two that the plugin writes, and a writer and a reader for any."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_NUMBER, _WIDE, _BYTES, _NARROW = 0, 1, 2, 5  # wire types


def device_assignment(devices: Sequence[int], replicas: int) -> bytes:
    """A DeviceAssignmentProto, which lists each partition's replicas."""
    partitions = len(devices) // replicas
    columns = (b"".join(_field(1, id_) for id_ in devices[first::partitions]) for first in range(partitions))
    return _field(1, replicas) + _field(2, partitions) + b"".join(_field(3, column) for column in columns)


def module_with_config(module: bytes, signed: bytes, replicas: int, partitions: int) -> bytes:
    """An HloModuleProtoWithConfig. The config has the signature of the module `signed`."""
    config = _field(1, dict(fields(signed))[4]) + _field(4, replicas) + _field(5, partitions)
    return _field(1, module) + _field(2, config)


def message(**numbered: int | str | bytes | list[bytes]) -> bytes:
    """`f3=x` sets field 3. A list is a repeated field."""
    parts = []
    for name, given in numbered.items():
        for value in given if isinstance(given, list) else [given]:
            parts.append(_field(int(name[1:]), value.encode(errors="replace") if isinstance(value, str) else value))
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _NUMBER) + _varint(value)
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and the value of each, which is an integer for a varint and bytes for all else."""
    position = 0

    def varint() -> int:
        nonlocal position
        position += 1
        low = message[position - 1]
        return low if low < 128 else low & 127 | varint() << 7

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == _NUMBER:
            yield number, varint()
            continue
        size = varint() if wire_type == _BYTES else {_WIDE: 8, _NARROW: 4}[wire_type]
        yield number, message[position : position + size]
        position += size


def values(message: bytes, wanted: int) -> list[Any]:
    return [value for number, value in fields(message) if number == wanted]


def assigned_devices(assignment: bytes) -> list[int]:
    """The ids in a DeviceAssignmentProto, replica by replica."""
    packed = (b"".join(values(column, 1)) for column in values(assignment, 3))
    # With a tag before each, the packed numbers read as fields.
    columns = [values(re.sub(rb"[\x80-\xff]*[\x00-\x7f]", b"\x08\\g<0>", ids), 1) for ids in packed]
    return [id_ for replica in zip(*columns, strict=True) for id_ in replica]


def with_field(message: bytes, number: int, value: bytes) -> bytes:
    """Of several values for a field that is not repeated, the last counts."""
    return message + _field(number, value)
