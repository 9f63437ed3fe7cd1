"""The `lapack_*_ffi` targets that JAX emits, as plans that every backend follows.

LAPACK wants columns contiguous. So each target has a twin, `lapack_*_transposed`, whose matrices are all transposed:
a backend that calls it can fuse the transposes with their neighbours.
"""

import re

from thunkwright.custom_calls.config import read_config
from thunkwright.custom_calls.lapack.plans import LapackArray, LapackPlan
from thunkwright.custom_calls.lapack.routines import COMPLEX_NAMES, ROUTINES
from thunkwright.ir import Instr
from thunkwright.ir.dtypes import C64, C128, F32, F64

__all__ = ["LapackArray", "LapackPlan", "plan"]

_TARGET = re.compile(r"lapack_([sdcz])(\w+)_(ffi|transposed)")
_PRECISIONS = {"s": F32, "d": F64, "c": C64, "z": C128}


def plan(target: str, instr: Instr) -> LapackPlan | None:
    """None if `target` is not one of these."""
    if not (match := _TARGET.fullmatch(target)):
        return None
    precision, name, form = match.groups()
    dtype = _PRECISIONS[precision]
    kind = {COMPLEX_NAMES.get(kind, kind) if dtype.is_complex else kind: kind for kind in ROUTINES}.get(name)
    if kind is None:
        return None
    result = LapackPlan(instr, kind, precision + name, dtype, read_config(instr), transposed=form == "transposed")
    result.finish(ROUTINES[kind](result))
    return result
