"""What the plugin does with each program that JAX sends."""

import functools
from typing import Any, NamedTuple

from thunkwright import compiler, text
from thunkwright.compiler import cache
from thunkwright.compiler.profiling import is_profiled, names_lines
from thunkwright.errors import Error, Location, UnsupportedError
from thunkwright.ir import Module
from thunkwright.jax import callbacks, layouts, precision
from thunkwright.jax.boundaries import Boundary
from thunkwright.jax.outlines import Outline
from thunkwright.jax.pjrt import Program
from thunkwright.jax.translation import Settings, translate
from thunkwright.options import Options, PassOrName

users_passes: list[PassOrName] = []  # for every program, beside those of the options

_SERIALIZED = "thunkwright executable 1"


class Compiler(NamedTuple):
    backend: str | None  # in place of the one that the options name

    def compile(self, code: bytes, options: bytes) -> Program:
        return _compile(code, options, self.backend)

    def deserialize(self, data: bytes, options: bytes) -> Program:
        return _deserialize(data, options, self.backend)


def _compile(code: bytes, options: bytes, backend: str | None, with_metadata: bool = False) -> Program:
    settings, defaults = Settings.read(options), Options.resolve()
    source, partitioned, boundary = translate(code, options, with_metadata or names_lines(defaults))
    header, targets = source[: source.index("\n")].removeprefix("// "), callbacks.Targets()
    chosen: dict[str, Any] = {"donate": boundary.donated, "passes": (*defaults.passes, *users_passes)}
    chosen["backend"] = backend or defaults.backend

    chosen |= precision.asked_for(defaults)
    is_pure = not callbacks.calls_users_code(source)
    if is_pure and defaults.weights == "auto" and len(settings.devices) == 1:
        chosen["weights"] = "guess"

    def annotated() -> str:
        return translate(code, options, with_metadata=True).text

    def optimised_text() -> str:
        return compiler.emit(_laid_out(targets.bind(annotated()), boundary)[0], "hlo", dump_to="", **chosen)

    def costs() -> dict[str, float]:
        from thunkwright.analysis.cost import computation_cost

        cost = computation_cost(text.parse(optimised_text()).entry)
        return {"flops": cost.flops, "bytes accessed": cost.bytes}

    try:
        module, laid_out = _laid_out(targets.bind(source), boundary)
        executable = compiler.compile(module, **chosen)
    except Error as error:
        if source.startswith("//"):  # only a place in HLO leads to the user's line
            return _compile(code, options, backend, with_metadata=True)
        if error.location:
            error.location = _in_python(error.location, annotated()) or error.location
        raise
    outline = Outline(laid_out.header if laid_out else header, optimised_text)
    is_watched = defaults.watches_thunks or is_profiled(defaults) or bool(defaults.thunk_passes)
    return Program(
        executable,
        name=header.split()[1].removesuffix(","),
        devices=settings.devices,
        module_proto=(lambda: partitioned) if partitioned else outline,
        costs=costs,
        serialize=functools.partial(_serialize, code, options, backend),
        donated=boundary.donated,
        replicas=settings.replicas,
        result_memory_kinds=boundary.result_memory_kinds,
        is_pure=is_pure and not is_watched,
        take_callbacks=targets.take_callbacks,
        parameter_orders=laid_out.parameter_orders if laid_out else (),
        result_orders=laid_out.result_orders if laid_out else (),
        signature_proto=outline if laid_out else None,
    )


def _laid_out(program: Module | str, boundary: Boundary) -> tuple[Module | str, layouts.LaidOut | None]:
    if not boundary.parameter_layouts and not boundary.result_layouts:
        return program, None
    module = text.parse(program) if isinstance(program, str) else program
    return module, layouts.lay_out(module, boundary)


def _serialize(code: bytes, options: bytes, backend: str | None) -> bytes:
    """The program, and its entries of the disk cache. Where their keys no longer fit, loading compiles it again."""
    entries: dict[str, bytes] = {}
    with cache.carrying(entries):
        _compile(code, options, backend)
    return b"".join(cache.pack(_SERIALIZED, list(entries), [code, options, *entries.values()]))


def _deserialize(data: bytes, options: bytes, backend: str | None) -> Program:
    if not (found := cache.unpack(_SERIALIZED, data)):
        raise UnsupportedError(
            "this executable is damaged, or was serialised by XLA or by another release of thunkwright",
            remedy="compile the function again",
        )
    keys, (code, own_options, *entries) = found
    with cache.carrying(dict(zip(keys, map(bytes, entries), strict=True))):
        return _compile(bytes(code), options or bytes(own_options), backend)


def _in_python(location: Location, annotated: str) -> Location | None:
    """From a place in a text that the user has never seen. Metadata only adds lines above the first computation."""
    from thunkwright.text.sources import SourceLines

    lines_below = location.source.text.count("\n", location.offset)
    start = len(annotated.rsplit("\n", lines_below + 1)[0])
    line, module = range(start, annotated.find("\n", start + 1)), text.parse(annotated)
    instr = next((x for x in module.instructions() if x.location and x.location.offset in line), None)
    place = instr and SourceLines(module).of(instr)
    return place.location if place else None
