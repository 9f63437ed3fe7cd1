"""Constants whose values the text leaves out."""

from dataclasses import dataclass

import numpy as np

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module, ops


@dataclass(frozen=True)
class FillElidedConstants:
    """Refuses `constant({...})`, or with `random` gives it seeded values: floats near 0, and integers 0 or 1."""

    random: bool = False

    def __call__(self, module: Module) -> bool:
        found = [instr for instr in module.instructions() if type(instr.op) is ops.ElidedConstant]
        for seed, instr in enumerate(found):
            if not self.random:
                raise UnsupportedError(
                    f"the text leaves out the values of constant {instr.name}",
                    location=instr.location,
                    remedy="dump the module with --xla_dump_large_constants=true, or set random_constants=True",
                )
            dtype, dims, generator = instr.shape.dtype, instr.shape.dims, np.random.default_rng(seed)
            values = generator.normal(0, 0.3, dims) if dtype.real.is_float else generator.integers(0, 2, dims)
            instr.parent.update(instr, op=ops.Constant(ops.Literal(values.astype(dtype.numpy))))
        return bool(found)
