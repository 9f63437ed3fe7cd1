"""The precision that a program asks of its dots and convolutions, as conversions of their operands."""

from dataclasses import dataclass

from thunkwright.ir import Builder, DType, Instr, Module, ops
from thunkwright.ir.dtypes import BF16, F16, F32

# An algorithm that is not listed asks for no more than the operands' own type gives.
_OPERAND_TYPES = {
    "dot_bf16_bf16_f32": BF16, "dot_bf16_bf16_bf16": BF16, "dot_f16_f16_f32": F16, "dot_f16_f16_f16": F16,
}  # fmt: skip


@dataclass
class RoundOperands:
    matmul_precision: str = "float32"  # of the ops that ask for none
    name = "round_operands"

    def __call__(self, module: Module) -> bool:
        changed = False
        for instr in module.instructions():
            if isinstance(instr.op, ops.Dot | ops.Convolution) and (dtype := self._operand_type(instr)):
                b = Builder(instr.parent, instr)
                rounded = [b.convert(x, dtype) if x.shape.dtype is F32 else x for x in instr.operands]
                instr.parent.update(instr, operands=rounded)
                changed |= bool(b.added)
        return changed

    def _operand_type(self, instr: Instr) -> DType | None:
        algorithm = instr.attributes.get("algorithm", "unset")
        if algorithm != "unset":
            return _OPERAND_TYPES.get(algorithm)
        is_default = "high" not in instr.attributes.get("operand_precision", "").lower()
        are_f32 = all(x.shape.dtype is F32 for x in (instr, *instr.operands))
        return BF16 if self.matmul_precision == "bfloat16" and is_default and are_f32 else None
