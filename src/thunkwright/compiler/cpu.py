"""The `cpu` backend: native code, from the disk cache where it can."""

from thunkwright.compiler import lowering
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request
from thunkwright.runtime import loader
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.image import build_image
from thunkwright.target import find_target


def compile(request: Request) -> Executable:
    options = request.options
    target = find_target(options.cpu, options.threads)
    with Progress() as progress:
        module, program, names = lowering.lower(request, target, progress)
        image = build_image(program, target, names, options.verify_passes, progress.started)
    return loader.load(image, target, options, lambda: (module, program.root))


def emit(request: Request, stage: str) -> str:
    target = find_target(request.options.cpu, request.options.threads)
    with Progress() as progress:
        return lowering.stage_text(lowering.lower(request, target, progress), target, stage)
