"""Which runs of thunks become CUDA graphs."""

import itertools

from thunkwright.thunks import tree
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import AsyncDone, AsyncStart, CommandBuffer, Program, Sequential, Thunk

MOST_TURNS = 2**32 - 1  # that a graph can count


def convert_to_command_buffers(program: Program, context: Context) -> bool:
    """Turn each run of thunks that needs no host, loops and branches included, into one command buffer."""
    return _convert(program.root)


def _needs_host(thunk: Thunk) -> bool:
    return any(
        isinstance(inner, tree.HostCall)
        or (isinstance(inner, tree.StreamCall) and not inner.operation.capturable)
        or (isinstance(inner, tree.While) and (inner.trip_count or 0) > MOST_TURNS)
        for inner in thunk.walk()
    )


def _left_out(thunks: list[Thunk]) -> set[Thunk]:
    """A graph holds both a start and its done, or neither."""
    out = {thunk for thunk in thunks if _needs_host(thunk)}
    pairs = [(thunk.start, thunk) for thunk in thunks if isinstance(thunk, AsyncDone)]
    while True:
        runs = dict(zip(thunks, itertools.accumulate(thunk in out for thunk in thunks), strict=True))
        parted = [pair for pair in pairs if pair[0] in out or runs[pair[0]] != runs[pair[1]]]
        if out.issuperset(ends := [end for pair in parted for end in pair]):
            return out
        out.update(ends)


def _convert(sequence: Sequential) -> bool:
    converted: list[Thunk] = []
    changed = False
    for is_left_out, group in itertools.groupby(sequence.thunks, _left_out(sequence.thunks).__contains__):
        run = list(group)
        if is_left_out:
            for thunk in (thunk for thunk in run if not isinstance(thunk, AsyncStart)):
                for child in (thunk,) if isinstance(thunk, Sequential) else thunk.children:
                    changed |= _convert(child)
        elif len(run) > 1 or isinstance(run[0], tree.While | tree.Conditional):  # one launch is as quick as a graph's
            run, changed = [CommandBuffer(Sequential(run))], True
        converted += run
    sequence.thunks = converted
    return changed
