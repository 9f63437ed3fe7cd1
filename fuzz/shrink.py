"""Cuts a failing case down. Every value that stays is the same as before, so a smaller case raises no false alarm."""

import dataclasses
from collections.abc import Callable, Sequence

import thunkwright as tw
from fuzz.cases import Case
from thunkwright.ir import Builder, Instr, Module, ops


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    def attempt(smaller: Case | None) -> bool:
        nonlocal case
        if smaller is None or smaller.text == case.text or not still_fails(smaller):
            return False
        case = smaller
        return True

    if case.donate and still_fails(undonated := dataclasses.replace(case, donate=())):
        case = undonated
    results = [x.name for x in tw.parse(case.text).entry.root.operands]
    for name in list(results):
        if (rest := [other for other in results if other != name]) and attempt(_returning(case, rest)):
            results = rest
    while len(results) == 1 and (
        earlier := next((x for x in _sources(case, results[0]) if attempt(_returning(case, [x]))), None)
    ):
        results = [earlier]
    for name in reversed(_computed(tw.parse(case.text))):
        attempt(_as_argument(case, name) if name not in results else None)
    return case


def _computed(module: Module) -> list[str]:
    return [x.name for x in module.entry.instructions if _is_plain(x) and type(x.op) is not ops.Parameter]


def _is_plain(instr: Instr) -> bool:
    return instr.shape.is_array and not instr.shape.dynamic and not instr.shape.layout


def _sources(case: Case, name: str) -> list[str]:
    """The nearest arrays that `name` is computed from."""
    pending, found = [x for x in tw.parse(case.text).entry.instructions if x.name == name], {}
    while pending:
        for operand in pending.pop().operands:
            if _is_plain(operand):
                found[operand.name] = None
            else:
                pending.append(operand)
    return list(found)


def _returning(case: Case, names: Sequence[str]) -> Case:
    module = tw.parse(case.text)
    by_name = {x.name: x for x in module.entry.instructions}
    module.entry.root = Builder(module.entry).pack(by_name[name] for name in names)
    return _tidied(case, module, case.arguments)


def _as_argument(case: Case, name: str) -> Case | None:
    module = tw.parse(case.text)
    if name not in _computed(module):
        return None
    probe = _returning(case, [name])
    try:
        [value] = tw.compile(probe.text, backend="interpreter")(*probe.arguments)
    except Exception:  # the failure that is being shrunk may be the interpreter's
        return None
    [instr] = [x for x in module.entry.instructions if x.name == name]
    module.entry.replace(instr, Builder(module.entry).parameter(instr.shape, name))
    return _tidied(case, module, [*case.arguments, value])


def _tidied(case: Case, module: Module, arguments: Sequence[object]) -> Case:
    """Without what nothing uses, parameters included."""
    entry, kept = module.entry, []
    for instr in reversed(entry.instructions):
        if not instr.users and instr is not entry.root and type(instr.op) is not ops.Parameter:
            entry.remove(instr)
    for number, parameter in enumerate(entry.parameters):
        if parameter.users:
            entry.update(parameter, op=ops.Parameter(len(kept)))
            kept.append(number)
        else:
            entry.remove(parameter)
    donate = tuple(new for new, old in enumerate(kept) if old in case.donate)
    text = str(Module(module.name, entry))
    return dataclasses.replace(case, text=text, arguments=[arguments[n] for n in kept], donate=donate)
