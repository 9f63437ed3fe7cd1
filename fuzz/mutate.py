"""Damages program text. Reading, verifying, printing and expanding it may only succeed or raise `tw.Error`."""

import random
import re
import traceback
from collections.abc import Callable
from pathlib import Path

import thunkwright as tw
from fuzz.generate import generate
from thunkwright.tools.worker import Failure

_TOKEN = re.compile(r"\d+|[A-Za-z_]\w*|\s+|.", re.DOTALL)
_NUMBERS = ["0", "1", "2", "3", "7", "-1", "64", "2147483648", "9223372036854775807", "1" + "0" * 30, "1e999", "0x7f"]
_ODDITIES = [*'(){}[]<>,:=%"#?*\\\0é', "...", "->", "/*", "//", "<=", "nan", "token[]", "()", "tuple<>", "ROOT"]
_FUNCTIONS = (Path(__file__).parent / "stablehlo_seeds.mlir").read_text().split("\n\n")


def mutant(seed: int) -> str:
    chance = random.Random(seed)
    tokens = _TOKEN.findall(chance.choice(_FUNCTIONS) if seed % 2 else generate(seed)[0].text)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at = chance.choice([i for i, token in enumerate(tokens) if not token.isspace()] or [0])
        alike = [t for t in tokens if t[:1].isalpha() and tokens[at][:1].isalpha()]
        match chance.randrange(10):
            case 0:
                tokens[at : at + chance.choice([1, 1, 2, 6])] = [""]
            case 1:
                tokens.insert(at, chance.choice(_ODDITIES + tokens[at : at + 1] * 5))
            case 2:
                tokens[at:] = [""] if chance.random() < 0.3 else tokens[at : at + chance.randint(1, 30)] + tokens[at:]
            case 3 | 4 | 5:
                tokens[at] = chance.choice(alike or tokens)
            case _:
                numbers = [i for i, token in enumerate(tokens) if token.isdigit() and not tokens[i - 1].endswith(".")]
                tokens[chance.choice(numbers or [at])] = chance.choice(_NUMBERS)
    return "".join(tokens)


def check_text(text: str, announce: Callable[[str], None] = lambda stage: None) -> Failure | None:
    announce("text")
    try:
        module = tw.parse(text)
        str(module)
        tw.compile(module, backend="interpreter")
    except tw.Error as error:
        str(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(place.filename).stem} {place.name}"
        return Failure("text", kind, "".join(traceback.format_exception(error, limit=-4)))
    return None
