"""From what JAX sends to one device's program as text. That takes milliseconds at least, so it is cached."""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jaxlib

from thunkwright import text
from thunkwright.compiler import cache
from thunkwright.compiler.identity import runtime_key
from thunkwright.errors import Error, OptionError
from thunkwright.jax import boundaries, internals
from thunkwright.jax.boundaries import Boundary
from thunkwright.jax.pjrt import protos

_CALLS_TO_PARTITIONERS = b"CustomSPMDPartitioning", b"InspectSharding"  # they run the user's Python
_SMALL_ARTIFACT, _SMALL_TEXT = 32_000, 8_000
_WORTH_IMPORTING_THE_READER = 12  # small programs, on which StableHLO's reader would have saved what its import takes
_small_programs = itertools.count()
# What is only dealt with in HLO, and composites, which jaxlib expands in ways of its own.
_NOT_PLAIN = re.compile(
    r"custom_call|token|aliasing|donor|memory_kind|layout_mode|composite|sdy\.(?!mesh\b|sharding\b)"
)


class Settings(NamedTuple):
    """What we use of the options of a compile."""

    devices: Sequence[int]  # replica by replica
    replicas: int
    partitions: int
    partitioning: str  # all else that decides what the partitioner makes

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def read(serialized: bytes) -> "Settings":
        options = internals.parse_options(serialized)
        build, replicas, partitions = options.executable_build_options, options.num_replicas, options.num_partitions
        if options.env_option_overrides:
            _check_overrides(options.env_option_overrides)
        assignment = options.device_assignment
        devices = protos.assigned_devices(assignment.serialize()) if assignment else range(replicas * partitions)
        free = build.allow_spmd_sharding_propagation_to_parameters, build.allow_spmd_sharding_propagation_to_output
        return Settings(devices, replicas, partitions, repr((free, build.use_shardy_partitioner)))


def _check_overrides(overrides: Sequence[tuple[str, Any]]) -> None:
    """`compiler_options` set XLA's passes and have no effect on ours, but a mistake in them is still an error."""
    try:
        internals.check_xla_options(tuple(overrides))
    except RuntimeError as error:
        raise OptionError(str(error)) from None


class Translation(NamedTuple):
    text: str  # it starts with the header of an HLO module, which in StableHLO is a comment
    partitioned: bytes  # the HloModuleProto, if there are several partitions
    boundary: Boundary


def translate(code: bytes, options: bytes, with_metadata: bool) -> Translation:
    """Without metadata, the text stays the same when the user's lines move, and so does its entry in the cache."""
    settings = Settings.read(options)
    if not cache.is_on() or any(target in code for target in _CALLS_TO_PARTITIONERS):
        return _translate(code, options, with_metadata)
    grid = settings.replicas, settings.partitions, settings.partitioning
    key = runtime_key(f"translation {jaxlib.__version__} {grid} {with_metadata} {hashlib.sha256(code).hexdigest()}")
    if entry := cache.read(key):
        boundary, (source, partitioned) = entry
        return Translation(str(source, "utf-8"), bytes(partitioned), Boundary(*boundary))
    made = _translate(code, options, with_metadata)
    cache.write(key, made.boundary, [made.text.encode(), made.partitioned])
    return made


def _translate(code: bytes, options: bytes, with_metadata: bool) -> Translation:
    settings, partitioned = Settings.read(options), b""
    if len(settings.devices) == 1 and not with_metadata and (plain := _as_plain_stablehlo(code)):
        return Translation(plain, b"", Boundary())
    if settings.partitions > 1:
        from thunkwright.jax.partitioning import partition  # only a program on several devices pays for the import

        module = internals.module_from_proto(partitioned := partition(code, options))
    else:
        module = internals.module_from_artifact(code)
    header, _, rest = internals.module_text(module, with_metadata).partition("\n")
    for name, count in ("replica_count", settings.replicas), ("num_partitions", settings.partitions):
        if count > 1 and f", {name}=" not in header:
            header += f", {name}={count}"
    return Translation(f"{header}\n{rest}", partitioned, boundaries.of_artifact(code))


def _as_plain_stablehlo(code: bytes) -> str | None:
    """jaxlib's way to HLO costs as much as the passes of an eager op, so a small program skips it if it can."""
    if len(code) > _SMALL_ARTIFACT or next(_small_programs) < _WORTH_IMPORTING_THE_READER:
        return None
    if len(source := str(internals.read_artifact(code))) > _SMALL_TEXT:
        return None
    if _NOT_PLAIN.search(source):
        return None
    try:
        module = text.parse(source)
    except Error:
        return None
    signature = f"({', '.join(str(x.shape) for x in module.entry.parameters)})->{module.entry.root.shape}"
    return f"// HloModule {module.name}, entry_computation_layout={{{signature}}}\n{source}"
