"""A reader of StableHLO text.

`parser` turns either spelling of an op, pretty or generic, into the same `tree.Operation`. `lowering` then builds the
IR from that tree, by one rule per op.
"""

from thunkwright.errors import Source
from thunkwright.ir import Module
from thunkwright.text.stablehlo import (
    arith,
    chlo,
    collectives,
    contractions,
    custom_calls,
    dynamic,
    plain,
    regions,
    sizes,
)
from thunkwright.text.stablehlo.lowering import RULES, lower_program
from thunkwright.text.stablehlo.parser import Parser

__all__ = ["parse_stablehlo"]

# Importing them fills RULES.
_RULE_MODULES = (arith, chlo, collectives, contractions, custom_calls, dynamic, plain, regions, sizes)


def parse_stablehlo(source: Source, entry: str | None = None) -> Module:
    return lower_program(Parser(source, RULES).program(), entry)
