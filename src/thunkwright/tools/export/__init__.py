"""A program as a shared library and a C header, which need no Python."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from thunkwright.compiler import cpu
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request
from thunkwright.errors import Error, OptionError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.support.files import replacing_together, termination_deferred
from thunkwright.systems import this_architecture
from thunkwright.target import Target, find_target
from thunkwright.tools.export import header, refusals
from thunkwright.tools.export.library import build_object

__all__ = ["export"]

_FIXED_OPTIONS = (
    "backend", "donate", "guard_pages", "profile_to", "check_nan", "check_inf", "checksums_to", "save_buffers_to",
)  # fmt: skip


def export(program: Module | str, path: str | os.PathLike[str], **options: Any) -> tuple[Path, Path]:
    """Write `libNAME.so` at `path` and `NAME.h` beside it. `options` are those of `compile`.

    Returns the paths of the two. The first is an object file if `path` ends in `.o`, or if there is no linker.
    """
    library, chosen = Path(path), _settled(Options.resolve(**options))
    name, target = library.stem.removeprefix("lib") or "lib", find_target(chosen.cpu, chosen.threads)
    if library.suffix not in (target.system.library_suffix, ".o"):
        remedy = f"call it {target.system.library_file('NAME')}, or NAME.o"
        raise Error(f"{library} is not the name of a library", cause="file", remedy=remedy)
    header_path, prefix = library.with_name(f"{name}.h"), _identifier(name)
    if header_path.is_file() and not header.is_ours(header_path):
        problem = f"{header_path} is not an exported header, and would be overwritten"
        raise Error(problem, cause="file", remedy="move it, or give the library another name")
    linker = _linker(target) if library.suffix != ".o" else []
    library = library if linker else library.with_suffix(".o")

    module = Request(program, chosen).verified_module()
    refusals.check_module(module, chosen)
    interface = header.Interface.of(module)
    with replacing_together([str(header_path), str(library)]) as (header_file, library_file), Progress() as progress:
        lowered = cpu.lower(module, chosen, target, progress)
        progress.show("generating machine code")
        code, scratch_bytes = build_object(module, lowered, target, chosen, f"{prefix}_run")
        library_file.write(_link(linker, code, target.system.link_flags(library.name)) if linker else code)
        header_file.write(header.text(prefix, interface, target, scratch_bytes).encode())
    return library, header_path


def _settled(options: Options) -> Options:
    for name in _FIXED_OPTIONS:
        if getattr(options, name) != getattr(Options, name):
            raise OptionError(f"an exported library cannot have {name}={getattr(options, name)}", remedy="leave it out")
    return dataclasses.replace(options, libraries="none") if options.libraries == "auto" else options


def _identifier(name: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return word if word[0].isalpha() else f"lib{word}"


def _linker(target: Target) -> list[str]:
    """The command of a C compiler for the target, or nothing."""
    usual = target.system.c_compiler(target.architecture, is_cross=target.architecture != this_architecture())
    command = shlex.split(os.environ.get("CC", "")) or usual
    return command if shutil.which(command[0]) else []


def _link(linker: list[str], code: bytes, flags: list[str]) -> bytes:
    with termination_deferred(), tempfile.TemporaryDirectory(prefix="thunkwright-") as folder:
        source, linked = Path(folder, "program.o"), Path(folder, "linked")
        source.write_bytes(code)
        command = [*linker, str(source), "-o", str(linked), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(
                f"{linker[0]} could not link the library: {done.stderr.strip()[-2000:]}",
                cause="linker",
                remedy="set CC to a C compiler for the target, or ask for NAME.o and link that yourself",
            )
        return linked.read_bytes()
