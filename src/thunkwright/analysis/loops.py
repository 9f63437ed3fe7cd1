"""How often a `while` runs."""

import math
import re

from thunkwright.ir import DType, Instr, ops

_RECORDED = re.compile(r"known_trip_count\W+n\W+(\d+)")
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}
_MAX_WRAPS = 256


def known_trip_count(instr: Instr) -> int | None:
    """The count that the loop's `backend_config` records. The standard optimisations leave only proven ones."""
    found = _RECORDED.search(instr.attributes.get("backend_config", ""))
    return int(found[1]) if found else None


def record_trip_count(instr: Instr, count: int | None) -> None:
    """Replace the loop's `backend_config`, all of which describes its counter."""
    attributes = {key: text for key, text in instr.attributes.items() if key != "backend_config"}
    if count is not None:
        attributes["backend_config"] = f'{{"known_trip_count":{{"n":"{count}"}}}}'
    instr.attributes = attributes


def trip_count(instr: Instr) -> int | None:
    """The exact count, for an integer counter with a constant start, step and bound. It may wrap round."""
    if not isinstance(loop := instr.op, ops.While) or loop.condition.has_side_effect:
        return None
    match loop.condition.root:
        case Instr(ops.Constant(literal)):
            return None if literal.array else 0
        case Instr(ops.Compare(direction), [counter, bound]) if counter.shape.dtype.is_integer:
            if _integer(bound) is None:
                counter, bound, direction = bound, counter, _MIRRORED[direction]
        case _:
            return None
    if (index := state_index(counter)) is None:
        return None
    start, limit = _integer(_element(instr.operands[0], index)), _integer(bound)
    if start is None or limit is None:
        return None
    return count_steps(
        start, counter_step(_element(loop.body.root, index), index), direction, limit, counter.shape.dtype
    )


def state_index(instr: Instr) -> int | None:
    """Which element of its computation's tuple parameter `instr` reads."""
    if type(instr.op) is ops.GetTupleElement and type(instr.operands[0].op) is ops.Parameter:
        return instr.op.index
    return None


def count_steps(start: int, step: int | None, direction: str, limit: int, dtype: DType) -> int | None:
    """How often `counter <direction> limit` holds before it first fails. None if never, or if that is unknown."""
    modulus = 1 << dtype.bits
    least = -modulus // 2 if dtype.kind == "signed" else 0
    most = least + modulus - 1
    if direction == "NE":
        if start == limit:
            return 0
        if step is None or (limit - start) % (common := math.gcd(step, modulus)):
            return None
        return (limit - start) // common * pow(step // common, -1, modulus // common) % (modulus // common)
    low = {"GT": limit + 1, "GE": limit, "EQ": limit}.get(direction, least)
    high = {"LT": limit - 1, "LE": limit, "EQ": limit}.get(direction, most)
    count, value = 0, start
    for _ in range(_MAX_WRAPS):
        if not low <= value <= high:
            return count
        if step is None or not (step := (step + modulus // 2) % modulus - modulus // 2):
            return None
        steps = ((high if step > 0 else low) - value) // step + 1
        count += steps
        value = (value + steps * step - least) % modulus + least
    return None


def _element(instr: Instr, index: int) -> Instr | None:
    return instr.operands[index] if isinstance(instr.op, ops.Tuple) else None


def _integer(instr: Instr | None) -> int | None:
    return int(instr.op.literal.array) if instr and isinstance(instr.op, ops.Constant) else None


def counter_step(following: Instr | None, index: int) -> int | None:
    """The constant that `following` adds to element `index` of the state, if that is what it does."""
    match following:
        case Instr(ops.Add(), [x, step]) if state_index(x) == index:
            return _integer(step)
        case Instr(ops.Add(), [step, x]) if state_index(x) == index:
            return _integer(step)
        case Instr(ops.Subtract(), [x, step]) if state_index(x) == index and (amount := _integer(step)) is not None:
            return -amount
    return None
