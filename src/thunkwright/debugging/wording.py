"""How the tools write names."""

from thunkwright.ir import Instr, Shape, ops


def op_label(instr: Instr) -> str:
    return instr.op.custom_call_target if isinstance(instr.op, ops.CustomCall) else instr.op.opcode


def shape_text(shape: Shape) -> str:
    """Without layouts, and with only the start of a long tuple."""
    if not shape.is_tuple:
        return str(shape._replace(layout=None))
    parts, more = [shape_text(element) for element in shape.elements[:3]], len(shape.elements) - 3
    return f"({', '.join(parts)}{f', and {more} more' if more > 0 else ''})"


def printable(text: str, keeping: str = "") -> str:
    """Names come from the program, and must not steer a terminal."""
    return "".join(character if character.isprintable() or character in keeping else "?" for character in text)
