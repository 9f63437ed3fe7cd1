"""Which versions of JAX we work with. This is checked before anything private is imported."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from thunkwright.errors import UnsupportedError

OLDEST, NEWEST = (0, 10, 2), (0, 12, 2)  # that are tested
_OLDEST_USABLE = (0, 10)
_TESTED = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))


@contextmanager
def relying_on(version: str) -> Iterator[None]:
    """Refuse a JAX that is too old or lacks what the block uses, and warn of one that is only untested."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if numbers < _OLDEST_USABLE:
        raise _refusal(version, "it is too old")
    is_tested = numbers >= OLDEST and numbers[:2] <= NEWEST[:2]
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _refusal(version, str(error)) from error
    if not is_tested:
        warnings.warn(f"thunkwright is tested with JAX {_TESTED}, and this is {version}", stacklevel=3)


def _refusal(version: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"thunkwright cannot work with JAX {version}: {reason}", remedy=f"use JAX {_TESTED}")
