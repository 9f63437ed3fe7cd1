"""The options of `compile`. `THUNKWRIGHT_OPTIONS` and `--set` name the same fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    backend: str = "cpu"
    threads: int | None = None  # None: every core that this process may use
    donate: tuple[int, ...] = ()
    cpu: str = "host"  # or an LLVM name, such as x86-64-v3 or neoverse-n1
    random_constants: bool = False  # run an elided `constant({...})` with seeded random values
    guard_pages: bool = False  # give each buffer pages of its own, so that a stray access faults
