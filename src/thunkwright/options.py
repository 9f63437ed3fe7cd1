"""The options of `compile`. `THUNKWRIGHT_OPTIONS` and `--set` name the same fields."""

import dataclasses
import difflib
import numbers
import os
import re
import shlex
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from thunkwright.errors import OptionError

PassOrName = Callable[..., bool] | str  # a name is looked up among the registered passes

_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}


@dataclass(frozen=True)
class Options:
    backend: str = "cpu"
    threads: int | None = None  # None: every core that this process may use
    devices: int | None = None  # how many replicas to run, if the module does not say
    collective_timeout: float = 300.0  # the seconds that a device waits for another before the run fails
    shared_memory: bool | None = None  # whether the devices will be threads of one process. None: unless MPI started it
    donate: tuple[int, ...] = ()
    weights: Literal["auto", "guess"] | tuple[int, ...] = "auto"  # to pack apart. Auto is what `bind` or JAX says
    cpu: str = "host"  # or an LLVM name, such as x86-64-v3 or neoverse-n1
    libraries: str = "auto"  # auto, none, or the names of those to force, with commas between
    fast_math: bool = False  # allow rewrites that change rounding or the sign of zero; a GPU's ReLU may lose NaN
    matmul_precision: Literal["float32", "bfloat16"] = "float32"  # of f32 dots and convolutions that ask for none
    flush_subnormals: bool = False
    random_constants: bool = False  # run an elided `constant({...})` with seeded random values
    guard_pages: bool = False  # give each buffer pages of its own, so that a stray access faults

    gpu: str = "auto"  # the architecture to compile for, such as sm_80; auto is the device's, or else sm_90
    gpu_libraries: str = "auto"  # auto, none, or the names of those that may be used, with commas between
    deterministic: bool = False  # the same bits on any number of cores, and on a GPU in each run
    tf32: bool = False  # let a GPU's libraries round f32 products to TF32, where the op's precision allows

    onednn_path: str = ""  # a shared object, in place of the installed wheel's
    xnnpack_path: str = ""
    ynnpack_path: str = ""  # it has no wheel
    onednn_fusions: tuple[str, ...] = ()  # what may start a fusion: a new list, or edits such as -dot and +reduce
    xnnpack_fusions: tuple[str, ...] = ()
    ynnpack_fusions: tuple[str, ...] = ()
    report_libraries: bool = False  # print each choice, and its reason, on standard error

    latency_hiding: bool = True  # overlap collectives with compute, and keep annotated groups together
    annotation_gaps: Literal["error", "fill", "dissolve"] = "error"
    link_latency: int = 50  # microseconds that a small collective takes
    combine_bytes: int = 32 << 10  # the largest collective that small ones are combined into
    overlap_limit: int = 8  # how many collectives may be in flight at once
    resource_limits: tuple[str, ...] = ()  # the same for one kind: each KIND:N, as in all-reduce:1
    memory_limit: int | None = None  # the bytes of scratch that overlap may raise a call's need to
    latency_profile: str = ""  # a file that `thunkwright bench --record-profile` wrote

    passes: tuple[PassOrName, ...] = ()  # run after inlining and a first simplification
    thunk_passes: tuple[Callable[..., Any], ...] = ()

    profile_to: str = ""  # a folder for a table of times and a trace, written at exit
    check_nan: Literal["off", "warn", "fail"] = "off"  # name the first op that makes a NaN
    check_inf: Literal["off", "warn", "fail"] = "off"
    checksums_to: str = ""  # a folder for each run's log of the checksums of buffers
    save_buffers_to: str = ""  # a folder for what each thunk writes
    debug_thunk_ids: tuple[str, ...] = ()  # limits the last four to some thunks: each N or FIRST:LAST
    debug_thunk_names: tuple[str, ...] = ()  # the same, by regular expressions

    disable_all_passes: bool = False
    disable_passes: tuple[str, ...] = ()  # each NAME, NAME:N, PIPELINE/NAME, PIPELINE/NAME:N or @ID
    enable_only_passes: tuple[str, ...] = ()
    start_from_pass: str = ""

    verify_passes: bool = False  # run the verifier and the debug-only checkers after each change
    check_silent_change: bool = False
    check_noop_change: bool = False
    detect_cycles: bool = False
    fail_at_iteration_limit: bool = False

    dump_to: str = ""  # a folder
    dump_modules: str = ".*"  # these three are regular expressions
    dump_pipelines: str = ".*"
    dump_passes: str = ".*"
    before_pass: tuple[Callable[..., Any], ...] = ()  # each is called with the module and the record of every pass
    after_pass: tuple[Callable[..., Any], ...] = ()

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            if (value := getattr(self, name)) is not getattr(Options, name):  # checking every default is slow
                object.__setattr__(self, name, _checked(name, kind, value))
        if self.threads is not None and self.threads < 1:
            raise OptionError(f"threads is {self.threads}", remedy="give 1 or more, or None for every core")
        for name, least in ("overlap_limit", 1), ("link_latency", 1), ("combine_bytes", 0), ("memory_limit", 0):
            if (value := getattr(self, name)) is not None and not least <= value < 2**62:
                raise OptionError(f"{name} is {value}", remedy=f"give {least} or more, and less than 2**62")
        if self.devices is not None and self.devices < 1:
            raise OptionError(f"devices is {self.devices}", remedy="give 1 or more")
        if not self.collective_timeout > 0:
            raise OptionError(f"collective_timeout is {self.collective_timeout}", remedy="give a number of seconds")
        if any(number < 0 for number in self.donate):
            raise OptionError(f"donate lists {min(self.donate)}", remedy="list parameter numbers, counted from 0")
        if self.disable_passes and self.enable_only_passes:
            raise OptionError("disable_passes and enable_only_passes are both set", remedy="use one of them")
        for name in ("dump_modules", "dump_pipelines", "dump_passes"):
            try:
                re.compile(getattr(self, name))
            except re.error as error:
                raise OptionError(f"{name} is not a regular expression: {error}") from None

    @property
    def has_weights(self) -> bool:
        return self.weights not in ("auto", ())

    @property
    def watches_thunks(self) -> bool:
        return self.check_nan != "off" or self.check_inf != "off" or bool(self.checksums_to or self.save_buffers_to)

    @staticmethod
    def resolve(**given: Any) -> "Options":
        """The `given` options, over the defaults that the environment sets."""
        for name in given:
            if name not in _KINDS:
                raise unknown("option", name, _KINDS)
        defaults: dict[str, Any] = {"dump_to": os.environ.get("THUNKWRIGHT_DUMP", "")}
        try:
            defaults |= parse_fields(Options, split_settings(shlex.split(os.environ.get("THUNKWRIGHT_OPTIONS", ""))))
        except ValueError as error:
            raise OptionError(f"THUNKWRIGHT_OPTIONS cannot be read: {error}") from None
        except OptionError as error:
            error.message += " (in THUNKWRIGHT_OPTIONS)"
            raise
        return Options(**defaults | given)


def unknown(what: str, name: str, known: Iterable[str]) -> OptionError:
    """The error for a name that is not among `known`. It suggests the nearest."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    remedy = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"
    return OptionError(f"there is no {what} named {name!r}", remedy=remedy)


def split_settings(settings: Iterable[str]) -> dict[str, str]:
    """From `KEY=VALUE` texts to a table. A hyphen in a key stands for an underscore."""
    table = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise OptionError(f"{setting!r} is not a setting", remedy="write KEY=VALUE")
        table[key.strip().replace("-", "_")] = value
    return table


def field_kinds(cls: type) -> dict[str, Any]:
    """The type of each field that the constructor of a dataclass takes. Any other class has none."""
    if not dataclasses.is_dataclass(cls):
        return {}
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def parse_fields(cls: type, settings: Mapping[str, str]) -> dict[str, Any]:
    """Read each text as a value for the field of that name in the dataclass `cls`. Commas separate a tuple's items."""
    kinds = _KINDS if cls is Options else field_kinds(cls)
    values = {}
    for name, text in settings.items():
        if name not in kinds:
            raise unknown("option", name, kinds)
        try:
            values[name] = _parse(kinds[name], text)
        except ValueError:
            raise _bad_value(name, kinds[name], text) from None
    return values


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def _parse(kind: Any, text: str) -> Any:
    choices = _alternatives(kind)
    if types.NoneType in choices and text.lower() in ("", "none"):
        return None
    for choice in choices:
        origin, arguments = typing.get_origin(choice), typing.get_args(choice)
        if origin in (tuple, list):
            return origin(_parse(arguments[0], item.strip()) for item in text.split(",") if item.strip())
        if origin is Literal and text in arguments:
            return text
        if choice is bool and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if choice in (int, float, str):
            return choice(text)
    raise ValueError(text)


def _checked(name: str, kind: Any, value: Any) -> Any:
    """`value` in the form that its field keeps, so that a list may stand for a tuple and a path for a string."""
    for choice in _alternatives(kind):
        origin = typing.get_origin(choice)
        if origin is tuple:
            items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            return tuple(_checked(name, typing.get_args(choice)[0], item) for item in items)
        if choice is int:
            if isinstance(value, numbers.Integral) and not isinstance(value, bool):
                return int(value)
        elif choice is float and isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
        elif choice is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        elif value in typing.get_args(choice) if origin is Literal else isinstance(value, origin or choice):
            return value
    raise _bad_value(name, kind, value)


def _bad_value(name: str, kind: Any, value: Any) -> OptionError:
    return OptionError(f"{name} cannot be {value!r}", remedy=f"give {_describe(kind)}")


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if len(_alternatives(kind)) > 1:
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return " or ".join(arguments)
    if origin in (tuple, list):
        return f"a list, each item {_describe(arguments[0])}"
    words = {bool: "true or false", int: "an integer", float: "a number", str: "text", types.NoneType: "None"}
    return words.get(kind, "a Python function or object")


_KINDS = field_kinds(Options)
