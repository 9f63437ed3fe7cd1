"""What the processes of a trial leave in its folder."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "THUNKWRIGHT_TRIAL"  # PLATFORM:FOLDER. JAX's entry point to us reads it too
XLA, OURS = "cpu", "thunkwright"  # as JAX_PLATFORMS names them
EAGER = "(eager ops)"


@dataclass
class Tally:
    """Of one function on one backend, over all its signatures. Only our side compares results."""

    calls: int = 0
    run_seconds: float = 0
    compile_seconds: float = 0
    compared: int = 0
    disagreed: int = 0
    difference: float = 0  # the largest

    def add(self, other: "Tally") -> None:
        self.calls += other.calls
        self.run_seconds += other.run_seconds
        self.compile_seconds += other.compile_seconds
        self.compared += other.compared
        self.disagreed += other.disagreed
        self.difference = max(self.difference, other.difference)


def write_tallies(folder: Path, platform: str, tallies: dict[str, Tally]) -> None:
    draft = folder / f"{platform}.{os.getpid()}.partial"
    draft.write_text(json.dumps({name: asdict(tally) for name, tally in tallies.items()}))
    draft.replace(draft.with_suffix(".json"))


def read_tallies(folder: Path, platform: str) -> dict[str, Tally]:
    """Summed over the script's processes."""
    tallies: dict[str, Tally] = {}
    for path in folder.glob(f"{platform}.*.json"):
        for name, fields in json.loads(path.read_text()).items():
            tallies.setdefault(name, Tally()).add(Tally(**fields))
    return tallies
