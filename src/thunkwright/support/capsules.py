"""Reading CPython's capsules, in which extensions hand out addresses."""

import ctypes

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def name(capsule: object) -> bytes:
    return _name(capsule) or b""


def address(capsule: object) -> int:
    return int(_pointer(capsule, _name(capsule)))
