"""Measured times of instructions, as a file."""

import json
from dataclasses import dataclass
from pathlib import Path

from thunkwright.errors import Error
from thunkwright.ir import Instr

VERSION = 1
_FORMAT = "thunkwright latency profile"
_LONGEST = 1e12  # microseconds


def profile_key(instr: Instr) -> str:
    return f"{instr.parent.name}/{instr.name}"


@dataclass(frozen=True)
class Profile:
    """Microseconds by `profile_key`. A collective's time runs from its start to its done."""

    microseconds: dict[str, float]

    def text(self) -> str:
        return json.dumps({"format": _FORMAT, "version": VERSION, "microseconds": self.microseconds}, indent=1) + "\n"

    @staticmethod
    def load(path: str) -> "Profile":
        def refusal(problem: str) -> Error:
            remedy = "record one with `thunkwright bench FILE --record-profile PROFILE.json`"
            return Error(f"the latency profile {path} {problem}", remedy=remedy, cause="profile")

        try:
            fields = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise refusal(f"cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise refusal(f"is not JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            raise refusal(f'lacks "format": "{_FORMAT}"')
        if fields.get("version") != VERSION:
            raise refusal(f"has version {fields.get('version')}, and this release reads version {VERSION}")
        if not isinstance(times := fields.get("microseconds"), dict):
            raise refusal('lacks the table "microseconds"')
        for key, time in times.items():
            if type(time) not in (int, float) or not 0 <= time <= _LONGEST:
                raise refusal(f"gives {key} a time of {time!r}")
        return Profile(times)
