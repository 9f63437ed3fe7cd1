"""A library of your own: the C library's `cbrtf`, `erff` and `powf` take the subgraphs that are made of those ops.

From the command line: thunkwright compile FILE --plugin examples/own_library.py --set libraries=libm
"""

import numpy as np

import thunkwright as tw
from thunkwright import libraries
from thunkwright.codegen.kernel import Implementation, Kernel
from thunkwright.ir import dtypes, ops

FUNCTIONS = {ops.Cbrt: "cbrtf", ops.Erf: "erff", ops.Power: "powf"}


@libraries.register
class Libm(libraries.Library):
    name = "libm"
    fusion_types = ("eltwise",)

    def supports(self, instr):
        return type(instr.op) in FUNCTIONS and instr.shape.dtype is dtypes.F32

    def implement(self, body):
        def emit(frame):
            *inputs, result = (frame.argument(n, dtypes.F32) for n in range(len(body.parameters) + 1))
            with frame.fn.loop(0, body.root.shape.size) as i:
                values = {parameter: x[i] for parameter, x in zip(body.parameters, inputs, strict=True)}
                for instr in body.instructions:
                    if instr not in values:
                        arguments = [values[x] for x in instr.operands]
                        values[instr] = frame.fn.call(FUNCTIONS[type(instr.op)], dtypes.F32, *arguments)
                result[i] = values[body.root]

        return Implementation([Kernel("libm", emit)])


PROGRAM = """ENTRY main {
  x = f32[3] parameter(0)
  y = f32[3] parameter(1)
  side = f32[3] cbrt(x)
  raised = f32[3] power(side, y)
  ROOT total = f32[3] add(raised, x)
}"""

if __name__ == "__main__":
    executable = tw.compile(PROGRAM, libraries="libm")
    print(executable.module)
    print(executable(np.float32([1, 8, 64]), np.float32([2, 2, 2])))
