"""From a program or its image to an executable."""

from collections.abc import Callable
from typing import Any, NoReturn

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.runtime import host
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.direct import make_builtin
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.image import Image
from thunkwright.runtime.limits import require_memory
from thunkwright.runtime.linked import Linked, announce
from thunkwright.runtime.stepping import Stepper
from thunkwright.target import Target, runs_here
from thunkwright.thunks.tree import Sequential


def load(
    image: Image,
    target: Target,
    options: Options,
    explain: Callable[[], tuple[Module, Sequential]],
    attach: Callable[[Linked], None] | None = None,
) -> Executable:
    """`explain` gives the executable's `module` and `thunks`, when they are first asked for.

    `attach` may edit the linked commands before they first run.
    """
    if not runs_here(target):
        signature = Signature(image.parameter_names, image.parameter_shapes)
        return Executable(_cannot_run(target), signature, image.temp_bytes, explain)
    require_memory(sum(image.sizes) + image.threads * image.local_bytes)
    linked = Linked(image, host.start(), target, options)
    if attach:
        attach(linked)
    needs_python = image.host_calls or options.guard_pages
    call = Stepper(image, linked, options.guard_pages) if needs_python else make_builtin(image, linked)
    announce(linked)
    return Executable(call, linked.signature, image.temp_bytes, explain)


def _cannot_run(target: Target) -> Callable[..., Any]:
    def refuse(*arguments: Any) -> NoReturn:
        raise UnsupportedError(
            f"this program was compiled for {target.cpu}, and this machine cannot run that code",
            remedy='compile it with cpu="host"',
        )

    return refuse
