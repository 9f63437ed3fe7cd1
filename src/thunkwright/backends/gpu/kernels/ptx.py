"""Kernels as PTX, through LLVM's NVPTX target. Each is a module of its own, and needs no library."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from thunkwright.backends.gpu.kernels.device import DeviceKernel, definitions
from thunkwright.codegen.maths.conversions import ROUND_TO_BF16
from thunkwright.codegen.native import jit
from thunkwright.target import Target

_MOST_PLAIN_PARAMETERS = 512  # more need PTX 8.1, which every architecture after sm_90 has anyway
_ROUNDING = re.compile(rf"^(%\w+) = call i16 @{ROUND_TO_BF16}\((.*)\)$", re.MULTILINE)


class Ptx(NamedTuple):
    entry: str
    text: str


def _module(kernel: DeviceKernel, target: Target) -> tuple[str, Target]:
    fn = kernel.define(kernel.name, target).fn
    declared, code = definitions([fn])
    declared.pop(ROUND_TO_BF16, None)
    code = _ROUNDING.sub(r"\1.rounded = fptrunc \2 to bfloat\n\1 = bitcast bfloat \1.rounded to i16", code)
    bounds = f'"nvvm.reqntid"="{kernel.threads}"' + f' "nvvm.minctasm"="{kernel.resident}"' * (kernel.resident > 1)
    code = code.replace("define", "define ptx_kernel", 1).replace("#0", f"#0 {bounds}", 1)
    if len(fn.parameters) > _MOST_PLAIN_PARAMETERS and int(target.cpu.removeprefix("sm_")) <= 90:
        target = dataclasses.replace(target, features=frozenset({"ptx81"}))
    lines = [f'target triple = "{target.triple}"', *declared.values(), code, "attributes #0 = { convergent nounwind }"]
    return "\n".join(lines) + "\n", target


def llvm_text(kernel: DeviceKernel, target: Target) -> str:
    return _module(kernel, target)[0]


def compile_kernels(kernels: Sequence[DeviceKernel], target: Target) -> list[Ptx]:
    """Kernels with the same code are compiled once."""
    modules = [_module(kernel, target) for kernel in kernels]
    texts = {module: jit.compile_object(*module, assembly=True).decode() for module in dict.fromkeys(modules)}
    return [Ptx(kernel.name, texts[module]) for kernel, module in zip(kernels, modules, strict=True)]
