"""How the tools write names."""

from thunkwright.ir import Instr, ops


def op_label(instr: Instr) -> str:
    return instr.op.custom_call_target if isinstance(instr.op, ops.CustomCall) else instr.op.opcode


def printable(text: str, keeping: str = "") -> str:
    """Names come from the program, and must not steer a terminal."""
    return "".join(character if character.isprintable() or character in keeping else "?" for character in text)
