"""Loops whose turns are independent parts of one job, so that each can run on a thread of its own.

Such a loop counts from zero in the first element of its state. A turn only reads and updates its own window of the
others. It is an ordinary `while`, which gives the same results if it runs in order.
"""

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.loops import known_trip_count, record_trip_count
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.ir.graph import called_from

_KEY = "frontend_attributes"
_MARK = "independent_turns"
_SHARED = '{"shared_by_parts":true}'


def _mark(count: int | None) -> str:
    """It holds the count, so that unrolling or peeling the loop voids it."""
    return f'{{{_MARK}="{count}"}}'


def mark_as_parts(loop: Instr, count: int) -> None:
    record_trip_count(loop, count)
    loop.attributes = {**loop.attributes, _KEY: _mark(count)}


def runs_in_parts(instr: Instr) -> bool:
    is_marked = isinstance(instr.op, ops.While) and _KEY in instr.attributes
    return is_marked and instr.attributes[_KEY] == _mark(known_trip_count(instr))


def unmark(instr: Instr) -> bool:
    """For a module that was compiled before, since the passes may have rearranged the loop. True if it had the mark."""
    has_mark = _MARK in instr.attributes.get(_KEY, "")
    if has_mark:
        instr.attributes = {key: text for key, text in instr.attributes.items() if key != _KEY}
    return has_mark


def mark_as_shared_access(instr: Instr) -> Instr:
    instr.attributes = {**instr.attributes, "backend_config": _SHARED}
    return instr


def is_shared_access(instr: Instr) -> bool:
    """Whether it slices or updates an array that all the parts share, which must therefore not be copied."""
    return instr.attributes.get("backend_config") == _SHARED


def computations_within_parts(module: Module) -> set[Computation]:
    loops = [x for computation in control_flow_computations(module) for x in computation.callers if runs_in_parts(x)]
    return set(called_from([callee for loop in loops for callee in loop.op.called]))
