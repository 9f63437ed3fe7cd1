"""A new pass: log(exp(x)) becomes x. It changes values, which is why the compiler does not do it unasked.

The command line can load it too: thunkwright opt FILE --plugin examples/new_pass.py --passes cancel_log_of_exp
"""

import numpy as np

import thunkwright as tw
from thunkwright.ir import Instr, ops
from thunkwright.passes import Rules

cancel_log_of_exp = Rules("cancel_log_of_exp")


@cancel_log_of_exp.rule(ops.Log)
def cancel(builder, root):
    match root:
        case Instr(ops.Log(), [Instr(ops.Exp(), [x])]) if x.shape.dtype.is_float:
            return x
    return None


PROGRAM = """ENTRY main {
  x = f32[3] parameter(0)
  grown = f32[3] exponential(x)
  back = f32[3] log(grown)
  ROOT y = f32[3] negate(back)
}"""

if __name__ == "__main__":
    for title, passes in (("without the pass", []), ("with the pass", [cancel_log_of_exp])):
        executable = tw.compile(PROGRAM, passes=passes)
        print(f"{title}: {executable(np.float32([1, 10, 100]))}\n{executable.module}")
