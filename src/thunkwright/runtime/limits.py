"""Refusing a program that does not fit in memory."""

from thunkwright.errors import LimitError
from thunkwright.systems import this_system


def require_memory(needed: int) -> None:
    if needed > this_system().memory_bytes():
        raise lack_of_memory(needed)


def most_packed_bytes() -> int:
    """Of weights that are kept in a second, packed form."""
    return this_system().memory_bytes() // 8


def lack_of_memory(needed: int) -> LimitError:
    limit = this_system().memory_bytes()
    have = "there is only" if needed > limit else "too little is free of"
    return LimitError(
        f"the program needs {_amount(needed)} of memory, and {have} {_amount(limit)}",
        remedy="use smaller arrays, donate arguments, or run it with more memory",
    )


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB ({size} bytes)"
