"""Custom calls on the CPU."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.backends import lapack
from thunkwright.backends.cpu.algorithms.sparse import implement_sparse_product
from thunkwright.backends.cpu.lapack import kernels
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native import symbols
from thunkwright.codegen.values import ADDRESS
from thunkwright.custom_calls import ForeignCall, LapackPlan, NativeCall, registry, resolve
from thunkwright.custom_calls.sparse import SparseProduct
from thunkwright.fusion.prepare import tiny_linalg
from thunkwright.ir import Builder, Instr, Shape, ops
from thunkwright.ir.dtypes import U8
from thunkwright.ir.groups import DeviceGrid
from thunkwright.passes import Rules
from thunkwright.runtime.core import language
from thunkwright.target import Target

_NATIVE_PREFIX = "custom_call."  # followed by the name in hexadecimal, since it is the user's text
_LARGE_BATCH = 64
_UNROLLED_IN_A_LARGE_BATCH = 3  # above this order our loops are as fast there, and compile much sooner

symbols.provide(
    _NATIVE_PREFIX, lambda symbol: registry.native_address(bytes.fromhex(symbol.removeprefix(_NATIVE_PREFIX)).decode())
)

prepare = Rules("prepare_custom_calls")


@prepare.rule(ops.CustomCall)
def _prepare_lapack(b: Builder, instr: Instr) -> Instr | None:
    """Checks every call. LAPACK's are unrolled if tiny. Those that the library runs get their matrices transposed."""
    plan = resolve(instr)
    if not isinstance(plan, LapackPlan) or plan.transposed:
        return None
    from thunkwright.backends.cpu import linalg  # only programs with linear algebra pay for the import

    if plan.kind == "syevd" and lapack.drop_unused_eigenvectors(plan, instr):
        return instr
    largest = _UNROLLED_IN_A_LARGE_BATCH if math.prod(plan.batch) >= _LARGE_BATCH else tiny_linalg.LARGEST_ORDER
    results = tiny_linalg.unroll(b, plan, instr.operands, largest)
    if results is None and linalg.takes(plan):
        return None
    results = results or [lapack.transposed(b, plan, x) for x in b.unpack(lapack.transposed_call(b, plan, instr))]
    return b.pack(results) if instr.shape.is_tuple else results[0]


def implement(
    instr: Instr, target: Target, grid: DeviceGrid
) -> Implementation | Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]:
    """Kernels, or a Python function that fills the results. `prepare` must have run."""
    call = resolve(instr)
    if isinstance(call, LapackPlan):
        from thunkwright.backends.cpu import linalg

        return kernels.implement(call, target) if call.transposed else linalg.implement(call, target)
    if isinstance(call, SparseProduct):
        return implement_sparse_product(call, target)
    if isinstance(call, NativeCall):
        return Implementation([Kernel("custom_call", lambda frame: _call_native(frame, call))])
    if isinstance(call, ForeignCall):
        symbol = replace(call, grid=grid).symbol
        return Implementation([Kernel("foreign_call", lambda frame: _call_foreign(frame, symbol))])
    return call


def _call_foreign(frame: Frame, symbol: str) -> None:
    site = language.symbol(frame.fn, symbol)
    language.call(frame.fn, language.memory(site)[0], site, frame.arguments, frame.run)


def _call_native(frame: Frame, call: NativeCall) -> None:
    fn = frame.fn

    def addresses(leaves: tuple[Shape, ...], first: int) -> Pointer:
        table = fn.stack(ADDRESS, len(leaves))
        for slot, number in enumerate(number for number, leaf in enumerate(leaves, first) if leaf.is_array):
            table[slot] = frame.argument(number, U8).address
        return table

    config = fn.table(np.frombuffer(call.config + b"\0", np.uint8))
    tables = addresses(call.operands, 0), addresses(call.results, len(call.operands)), fn.table(call.shapes), config
    fn.call(_NATIVE_PREFIX + call.name.encode().hex(), None, *(table.address for table in tables))
