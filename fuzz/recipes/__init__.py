"""The steps by which a computation grows. Each returns its exact results, or gives inexact ones to `Scope.leaf`."""

from fuzz.recipes import control, elementwise, linalg, movement, reductions

RECIPES = [
    recipe
    for family in (control, elementwise, linalg, movement, reductions)
    for recipe, weight in family.WEIGHTS.items()
    for _ in range(weight)
]
