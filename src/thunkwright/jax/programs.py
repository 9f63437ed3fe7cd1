"""What the plugin does with each program that JAX sends."""

import re

from thunkwright import compiler, text
from thunkwright.compiler.profiling import names_lines
from thunkwright.errors import Error, Location
from thunkwright.jax.callbacks import Targets
from thunkwright.jax.outlines import Outline
from thunkwright.jax.translation import Settings, translate
from thunkwright.options import Options
from thunkwright.pjrt import Program

_NAME = re.compile(r"HloModule ([^\s,]+)")
_DONORS = re.compile(r"(?:input_output_alias|buffer_donor)=\{ (.*?\)) \}")


def compile(code: bytes, options: bytes, with_metadata: bool = False) -> Program:
    settings, defaults = Settings.read(options), Options.resolve()
    source, partitioned, memory_kinds = translate(code, options, with_metadata or names_lines(defaults))
    header, targets = source[: source.index("\n")].removeprefix("// "), Targets(settings.ticket)
    donated = sorted({int(number) for found in _DONORS.findall(header) for number in re.findall(r"\((\d+),", found)})

    def annotated() -> str:
        return translate(code, options, with_metadata=True).text

    def optimised_text() -> str:
        return compiler.emit(targets.bind(annotated()), "hlo", donate=donated, dump_to="")

    def costs() -> dict[str, float]:  # it also keeps `targets` alive for as long as the program
        from thunkwright.analysis.cost import computation_cost

        cost = computation_cost(text.parse(optimised_text()).entry)
        return {"flops": cost.flops, "bytes accessed": cost.bytes}

    try:
        executable = compiler.compile(targets.bind(source), donate=donated)
    except Error as error:
        if source.startswith("//"):  # only a place in HLO leads to the user's line
            return compile(code, options, with_metadata=True)
        if error.location:
            error.location = _in_python(error.location, annotated()) or error.location
        raise
    module_proto = (lambda: partitioned) if partitioned else Outline(header, optimised_text)
    name = _NAME.findall(header)[0]
    return Program(executable, name, settings.devices, module_proto, costs, donated, settings.replicas, memory_kinds)


def _in_python(location: Location, annotated: str) -> Location | None:
    """From a place in a text that the user has never seen. Metadata only adds lines above the first computation."""
    from thunkwright.text.sources import SourceLines

    lines_below = location.source.text.count("\n", location.offset)
    start = len(annotated.rsplit("\n", lines_below + 1)[0])
    line, module = range(start, annotated.find("\n", start + 1)), text.parse(annotated)
    instr = next((x for x in module.instructions() if x.location and x.location.offset in line), None)
    place = instr and SourceLines(module).of(instr)
    return place.location if place else None
