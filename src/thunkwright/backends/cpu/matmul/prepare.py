"""The pass that puts each large dot and convolution in the form that the micro-kernels take."""

import dataclasses
from dataclasses import dataclass

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.backends.cpu.matmul import convolutions, dots
from thunkwright.backends.cpu.matmul.operands import Operands, sum_type
from thunkwright.backends.cpu.matmul.weights import Weights
from thunkwright.fusion.loops import definitions
from thunkwright.ir import Builder, Instr, Module, dtypes, ops
from thunkwright.options import Options
from thunkwright.target import Target


@dataclass
class PrepareMatmuls:
    target: Target
    options: Options

    def __call__(self, module: Module) -> bool:
        changed, weights = False, Weights.of(module, self.options)
        for computation in control_flow_computations(module):
            layers = sum(isinstance(instr.op, ops.Convolution) for instr in computation.instructions)
            for instr in computation.instructions:
                is_product = isinstance(instr.op, ops.Dot | ops.Convolution) and instr.shape.size
                operands = Operands(Builder(computation, instr), self.target, weights, layers) if is_product else None
                if operands and (new := self._rewrite(operands, instr)):
                    for made in operands.b.added:
                        if isinstance(made.op, ops.Dot | ops.Convolution):
                            made.name = instr.name  # so that a profile can be traced back to the input
                    computation.replace(instr, new)
                    changed = True
        return changed

    def _rewrite(self, operands: Operands, instr: Instr) -> Instr | None:
        b, is_dot, total = operands.b, isinstance(instr.op, ops.Dot), definitions.product_type(instr)
        if is_dot and all(map(operands.weights.holds, instr.operands)):  # one of them must be the data
            operands = dataclasses.replace(operands, weights=Weights())
        build = (dots.as_matmul if is_dot else convolutions.as_matmul)(operands, instr)
        if build is None or total is dtypes.PRED:
            return None if is_dot else convolutions.for_plain_loops(operands, instr)
        if not total.is_complex:
            return b.convert(build(instr.operands[0], instr.operands[1], sum_type(instr)), instr.shape.dtype)
        wide = [b.convert(x, total) for x in instr.operands]
        (lr, li), (rr, ri) = ([b.add(part, x) for part in (ops.Real(), ops.Imag())] for x in wide)
        real = b.add(ops.Subtract(), build(lr, rr, total.real), build(li, ri, total.real))
        imaginary = b.add(ops.Add(), build(lr, ri, total.real), build(li, rr, total.real))
        return b.convert(b.add(ops.Complex(), real, imaginary), instr.shape.dtype)
