"""From a seed to a valid module with its arguments."""

import random

import numpy as np

from fuzz.cases import Case
from fuzz.recipes import RECIPES
from fuzz.scope import Draft, Scope
from thunkwright.ir import Module
from thunkwright.ir.arrays import pack

_ROOMS = {80: 45, 600: 47, 20_000: 6.5, 200_000: 1.3, 1_000_000: 0.2}  # elements per array: share of modules


def generate(seed: int, portable: bool = False) -> tuple[Case, Module]:
    """With `portable`, XLA:CPU must agree on the module too."""
    chance = random.Random(seed)
    [room] = chance.choices(list(_ROOMS), list(_ROOMS.values()))
    s = Scope(Draft(chance, room, portable, RECIPES), "main", 0)
    with np.errstate(all="ignore"):
        s.grow(s.between(1, 8 if room < 1000 else 4))
        while not s.pool and not s.leaves:
            s.grow(1)
    results = s.leaves + [x for x in s.pool if not x.instr.users or s.chance(0.1)] or s.pool[-1:]
    s.computation.root = pack(s, s.shuffled(results + results[:1] * s.chance(0.1)))
    for instr in reversed(s.added):
        s.computation.prune(instr)
    module = Module(f"seed_{seed}", s.computation)
    module.make_names_unique()
    tolerances = {instr.name: tolerance for instr, tolerance in s.tolerances.items() if instr in s.computation}
    donate = tuple(s.some(range(len(s.draft.arguments)))) if s.chance(0.4) else ()
    return Case(str(module), s.draft.arguments, tolerances, s.draft.stateful, donate=donate), module
