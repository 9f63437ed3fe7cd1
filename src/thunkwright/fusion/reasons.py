"""Why fusion stopped where it did. Each decision returns one of these in place of a plain refusal."""

from typing import NamedTuple

from thunkwright.ir import Instr, ops

# Why a value gets memory, and is not computed where it is read.
OWN_LOOPS = {
    "map": "is a copy, which packs it or changes its layout",
    "reduce": "is a reduction that needs loops of its own",
    "matmul": "is a matmul, which needs loops of its own",
    "prefix": "is a running sum, which needs loops of its own",
    "update": "is an update in place",
    "scatter": "is a scatter",
}
READ_BEFORE_UPDATE = "is a small part of an array that is updated in place, so it is read first"
TANGLED = "is read through padding or a reshape that would need an address for each lane"
SLOW_TO_REREAD = "is slow to load in vectors, and each element is read many times"
TOO_MANY_INDICES = "is a view of a computed value, and is read at too many different indices"
NEEDED_IN_MEMORY = "is also needed in memory: as a result, by an update, or by an op that is not fused"
READER_TOO_LARGE = "would be computed in a loop that is already as large as one may be"
MATMUL_OPERAND = "is an operand of a matmul, which reads from memory"
NOT_STRIDED = "is a view that a matmul cannot read through strides"
REPEATS_WORK = "would be computed more than once if each reader made it for itself"

# Why the stage that writes it and one that reads it are in different kernels.
PATH_BETWEEN = "Another op has to run between them"
PATH_CLOSED = "A third op stood between them when they were tried, and was only later fused into one of them"
ORDERED_BETWEEN = "A barrier, or an update in place that has to wait for a read, stood between them"
SEARCH_GAVE_UP = "Too many ops lie between them to prove that none has to run there"
TOO_MANY_STAGES = "Together they would have more stages than a kernel may"
TOO_LARGE = "Together they would have more ops or arrays than LLVM compiles quickly"
UPDATE_IN_PLACE = "One of them updates an array in place, and cannot do that block by block"
FENCED = "A barrier stood between them, as the scheduler puts round collectives and annotated groups"
THROUGH_ALIAS = "The reader takes the whole array under another shape"
JOINED_LATER = "They became neighbours only after fusion, as the turns of a loop do when it is unrolled"


def never_fused(instr: Instr) -> str:
    """Of an instruction that is in no fusion of ours."""
    if isinstance(instr.op, ops.While | ops.Conditional):
        return "is control flow, and fusion stays within one computation"
    if isinstance(instr.op, ops.DeviceOp):
        return "reaches beyond its device, through memory"
    if isinstance(instr.op, ops.Fusion | ops.CustomCall):
        return "is run by a library or by other code, which takes whole arrays"
    return f"is run by the {instr.op.opcode} kernel, which takes whole arrays"


class Slower(NamedTuple):
    """The cost model's estimates, in cycles, for the two groups of stages as they were when they were tried."""

    together: float
    apart: float
    share_an_axis: bool

    def __str__(self) -> str:
        cause = "" if self.share_an_axis else ", since no axis can be cut into blocks that suit both"
        return f"The cost model expects {self.together:,.0f} cycles together against {self.apart:,.0f} apart{cause}"


Refusal = str | Slower


class Boundary(NamedTuple):
    """A value that passes through memory from one fusion to another."""

    writer: Instr
    reader: Instr
    value: Instr  # as it was before fusion
    stored_because: str
    apart_because: Refusal
