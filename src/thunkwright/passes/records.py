"""What a pipeline notes about each pass: records, metrics, dumps and a fingerprint of the module."""

import re
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from thunkwright.errors import OptionError
from thunkwright.ir import Computation, Module, ops
from thunkwright.options import Options
from thunkwright.support.files import termination_deferred


def _microseconds() -> int:
    return time.perf_counter_ns() // 1000


@dataclass
class PassRecord:
    """One invocation of a pass, in `module.pass_records`. Times are in microseconds. A failed pass has no end."""

    id: int
    name: str
    pipeline: str
    module_ids: tuple[int, ...]  # of the whole group
    start: int = field(default_factory=_microseconds)
    end: int | None = None
    changed: bool = False
    dumps: list[str] = field(default_factory=list)
    metrics: dict[str, int] = field(default_factory=dict)
    rules: Counter[str] = field(default_factory=Counter)  # how often each rule fired
    remarks: list[object] = field(default_factory=list)  # a pass's reasons, which it gives if `after_pass` is set

    def close(self, changed: bool) -> None:
        self.changed, self.end = changed, _microseconds()


def set_metric(module: Module, key: str, value: int) -> None:
    """Note a figure in the record of the pass that is running."""
    for record in reversed(module.pass_records):
        if record.end is None:
            record.metrics[key] = value
            return
    warnings.warn(f"metric {key} is dropped, since no pipeline is running", stacklevel=2)


def offer_dump(module: Module, record: PassRecord, following: str, options: Options) -> None:
    """Write the module as it is between the recorded pass and the `following` one, if the options ask for that."""
    if not (
        re.search(options.dump_modules, module.name)
        and re.search(options.dump_pipelines, record.pipeline)
        and (re.search(options.dump_passes, record.name) or re.search(options.dump_passes, following))
    ):
        return
    step = sum(len(earlier.dumps) for earlier in module.pass_records)
    parts = [f"{step:04}", record.pipeline, f"after_{record.name}", f"before_{following}", "txt"]
    record.dumps.append(write_dump(module, parts, str(module), options))


def write_dump(module: Module, parts: Sequence[str], text: str, options: Options) -> str:
    """Write a file that is named for the module and then the `parts`, and return its name."""
    plain = (re.sub(r"[^A-Za-z0-9_-]", "_", part)[:56] for part in (module.name, *parts))
    name = ".".join([f"module_{module.id:04}", *plain])
    try:
        Path(options.dump_to).mkdir(parents=True, exist_ok=True)
        with termination_deferred():
            Path(options.dump_to, name).write_text(text, encoding="utf-8")
    except OSError as error:
        problem = f"cannot write a dump in {options.dump_to}: {error.strerror}"
        raise OptionError(problem, remedy="set dump_to or THUNKWRIGHT_DUMP to a folder that you can write") from None
    return name


def fingerprint(module: Module) -> int:
    """A hash of all that the module's text says, but for the names of instructions and computations."""
    numbers = {computation: number for number, computation in enumerate(module.computations())}

    def describe(computation: Computation) -> int:
        places = {instr: place for place, instr in enumerate(computation.instructions)}
        lines = [
            (
                instr.op.literal.array.tobytes() if isinstance(instr.op, ops.Constant) else b"",
                re.sub(r"<computation .*?>", "", repr(instr.op)),
                tuple(numbers[callee] for callee in instr.op.called),
                instr.shape,
                tuple(places[operand] for operand in instr.operands),
                tuple(places[before] for before in instr.control_predecessors),
                tuple(instr.attributes.items()),
            )
            for instr in places
        ]
        return hash((*lines, places[computation.root], computation.execution_thread))

    return hash((*map(describe, numbers), module.is_scheduled, *module.attributes.items()))
