"""Room on Python's stack for programs whose calls, loops and branches nest deeply."""

import sys

_FRAMES_PER_LEVEL = 20  # the most that any stage takes to step into a callee, with some to spare
_FRAMES_BESIDES = 1000  # Python's usual limit, for the caller and for the work at the innermost level
_SHALLOW = 16


def make_room(depth: int) -> None:
    """Raise the recursion limit to what a walk over `depth` levels needs.

    It is never lowered again, since the executable and other threads go on to walk the same program.
    """
    if depth > _SHALLOW:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES_BESIDES + _FRAMES_PER_LEVEL * depth))
