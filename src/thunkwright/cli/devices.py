"""Runs on the command line of a program for several devices, or of one that talks to the host."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import thunkwright as tw
from thunkwright.ir import Module, ops
from thunkwright.options import Options
from thunkwright.tools import values


def own_rank(executable: tw.Executable) -> int | None:
    """Under MPI, the one device that this process runs."""
    if executable.devices == 1:
        return None
    from thunkwright.runtime.devices import mpi  # slow to import

    rank = mpi.world()
    return rank.number if rank else None


def run(executable: tw.Executable, arguments: dict[int, list[Any]]) -> dict[int, Any]:
    """Arguments and results are keyed by the devices of this process."""
    if len(arguments) == executable.devices > 1:
        return dict(enumerate(executable.run_replicated(list(arguments.values()))))
    return {device: executable(*given) for device, given in arguments.items()}


def call_on_gpus(executable: tw.Executable, arguments: dict[int, list[Any]], options: Options) -> Callable[[], None]:
    """A call whose arguments and results stay on the devices, and which waits for those."""
    from thunkwright.backends.gpu.runtime import calls, network  # only a user of GPUs pays for the import
    from thunkwright.backends.gpu.runtime.device import find_gpu
    from thunkwright.runtime.devices import mpi

    of_rank = network.own_gpu(options.backend, mpi.world()) if executable.devices > 1 else None
    gpus = {device: of_rank or find_gpu(options.backend, device) for device in arguments}
    placed = {device: tw.to_device(tuple(arguments[device]), gpu.backend, gpu.number) for device, gpu in gpus.items()}

    def call() -> None:
        given = {  # a donated array is gone after a call
            device: [copy.deepcopy(x) if number in options.donate else x for number, x in enumerate(own)]
            for device, own in placed.items()
        }
        with calls.staying_on(next(iter(gpus.values()))):
            run(executable, given)
        for gpu in gpus.values():
            gpu.wait()

    return call


def arguments(executable: tw.Executable, module: Module, paths: Sequence[str], seed: int) -> dict[int, list[Any]]:
    """With `{}` in the name of a file, each device reads its own. Random ones differ, unless they are whole arrays."""

    rank = own_rank(executable)
    is_whole = executable.devices > 1 and _has_mesh(module)
    return {
        device: values.arguments(module, [p.replace("{}", str(device)) for p in paths], seed + device * (not is_whole))
        for device in (range(executable.devices) if rank is None else [rank])
    }


def output_path(executable: tw.Executable, path: str) -> str:

    rank = own_rank(executable)
    return path if rank is None else str(Path(path).with_suffix(f".{rank}{Path(path).suffix}"))


def serve_host(executable: tw.Executable, module: Module, seed: int, quiet: bool = False) -> tw.Executable:
    """The host supplies random data, and prints what it is given."""
    for instr in module.instructions():
        op = instr.op
        channel = op.channel_id if isinstance(op, ops.Transfer) else op.opcode

        def supply(device: int, instr: Any = instr) -> Any:
            return values.random_value(instr.shape.elements[0], seed + device)

        def show(device: int, value: Any, name: str = instr.name) -> None:
            if not quiet:
                click.echo(values.describe(values.flatten(value), f"device {device}, {name}, array"), nl=False)

        if isinstance(op, ops.Infeed | ops.Recv | ops.Outfeed | ops.Send):
            executable.handlers[channel] = supply if isinstance(op, ops.Infeed | ops.Recv) else show
    return executable


def _has_mesh(module: Module) -> bool:
    from thunkwright.passes.expand.shards import mesh_size  # slow to import

    return mesh_size(module) > 1
