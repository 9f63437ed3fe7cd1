"""Users' own work for the stream: kernels in PTX or in Triton's IR, and handlers."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thunkwright.backends.gpu.operations.base import DeviceOperation, Regions
from thunkwright.backends.gpu.runtime.arrays import DeviceArray, give_up
from thunkwright.backends.gpu.runtime.device import Gpu
from thunkwright.backends.gpu.runtime.driver import Binary, Prepared, Region
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.custom_calls.config import read_config
from thunkwright.custom_calls.registry import StreamHandler
from thunkwright.errors import Error, ShapeError, UnsupportedError
from thunkwright.ir import Instr
from thunkwright.runtime.arguments import dims_of

PTX, TRITON = "__gpu$xla.gpu.ptx", "__gpu$xla.gpu.triton"
_WARP = 32
_MOST_THREADS = 1024
_TRITON_SCRATCH_PARAMETERS = 2


@dataclass(frozen=True, eq=False)
class UserKernel(DeviceOperation):
    binary: Binary
    order: tuple[int | None, ...]  # for each parameter, which of the operands and then the results; None is null

    def prepare(self, gpu: Gpu) -> Prepared:
        function = gpu.driver.load_binary(self.binary, len(self.order))

        def enqueue(stream: int, inputs: Regions, outputs: Regions, workspace: Region) -> None:
            regions = [*inputs, *outputs]
            gpu.driver.launch(function, [Region(0, 0) if n is None else regions[n] for n in self.order], stream)

        return Prepared(enqueue)

    def __str__(self) -> str:
        grid, block = ("x".join(map(str, dims)) for dims in (self.binary.grid, self.binary.block))
        return f"kernel {self.binary.entry!r} grid {grid} block {block}"


class _Config:
    def __init__(self, instr: Instr) -> None:
        self.instr, self.entries = instr, read_config(instr)
        operands = [leaf for x in instr.operands for _, leaf in x.shape.leaves()]
        leaves = [*operands, *(leaf for _, leaf in instr.shape.leaves())]
        self.arrays = [number for number, leaf in enumerate(leaves) if leaf.is_array]
        self.operand_count = sum(leaf.is_array for leaf in operands)

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise ShapeError(f"the backend_config of {self.instr.name} needs {what}", location=self.instr.location)

    def text(self, key: str) -> str:
        self.require(isinstance(value := self.entries.get(key), str), f"the string {key}")
        return str(value)

    def data(self, key: str) -> bytes:
        return self.text(key).encode(errors="surrogateescape")

    def number(self, key: str, least: int, most: int) -> int:
        value: Any = self.entries.get(key)
        self.require(type(value) is int and least <= value <= most, f"{key}, an integer from {least} to {most}")
        return int(value)

    def dims(self, name: str, x: int, y: int, z: int) -> tuple[int, int, int]:
        return self.number(f"{name}_x", 1, x), self.number(f"{name}_y", 1, y), self.number(f"{name}_z", 1, z)

    def grid(self) -> tuple[int, int, int]:
        return self.dims("grid", 2**31 - 1, 65535, 65535)


def ptx_kernel(instr: Instr) -> UserKernel:
    config = _Config(instr)
    config.require(config.text("kernel_type") in ("ptx", "cubin"), "a kernel_type of ptx or cubin")
    block = config.dims("block", _MOST_THREADS, _MOST_THREADS, 64)
    config.require(block[0] * block[1] * block[2] <= _MOST_THREADS, f"a block of at most {_MOST_THREADS} threads")
    shared = config.number("shared_mem_bytes", 0, 2**31 - 1)
    binary = Binary(config.data("kernel_data"), config.text("name"), config.grid(), block, shared)
    operands, results = config.arrays[: config.operand_count], config.arrays[config.operand_count :]
    given, count = config.entries.get("output_indices", []), len(config.arrays)
    config.require(hasattr(given, "__len__"), "output_indices that are a list")
    places = list(given) if len(given) else list(range(len(operands), count))
    fits = len(places) == len(results) == sum(place in places for place in range(count))
    config.require(fits, f"output_indices that list {len(results)} different places below {count}")
    others = iter(operands)
    return UserKernel(binary, tuple(results[places.index(n)] if n in places else next(others) for n in range(count)))


def triton_kernel(instr: Instr, architecture: int) -> UserKernel:
    config = _Config(instr)
    warps, stages = config.number("num_warps", 1, _MOST_THREADS // _WARP), config.number("num_stages", 0, 2**31 - 1)
    name, grid = config.text("name"), config.grid()
    try:
        cubin, metadata = _compile_triton(config.data("ir"), warps, stages, architecture)
    except ImportError as error:
        raise UnsupportedError(
            f"{instr.name} needs Triton: {error}", location=instr.location, remedy="pip install triton"
        ) from None
    except Exception as error:
        raise Error(f"Triton cannot compile {instr.name}: {error}", location=instr.location, cause="library") from None
    config.require(metadata.name == name, f"IR whose function is {name!r}, not {metadata.name!r}")
    if metadata.global_scratch_size or metadata.num_ctas != 1:
        raise UnsupportedError(f"{instr.name} needs Triton's global scratch or clusters", location=instr.location)
    binary = Binary(cubin, name, grid, (_WARP * metadata.num_warps, 1, 1), metadata.shared)
    return UserKernel(binary, (*config.arrays, *[None] * _TRITON_SCRATCH_PARAMETERS))


@functools.lru_cache(256)
def _compile_triton(ir: bytes, warps: int, stages: int, architecture: int) -> tuple[bytes, Any]:
    import triton
    from triton.backends.compiler import GPUTarget

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ttir")).write_bytes(ir)
        if ir.startswith(b"ML\xefR"):  # bytecode, which Triton's parser reads but its compiler does not
            from triton._C.libtriton import ir as mlir

            mlir.load_dialects(context := mlir.context())
            path.write_text(mlir.parse_mlir_module(str(path), context).str())
        options = {"num_warps": warps, "num_stages": stages}
        compiled = triton.compile(str(path), target=GPUTarget("cuda", architecture, _WARP), options=options)
    return compiled.asm["cubin"], compiled.metadata


@dataclass(frozen=True, eq=False)
class Handler(DeviceOperation):
    handler: StreamHandler
    capturable = False

    def prepare(self, gpu: Gpu) -> Prepared:
        leaves = *self.handler.operands, *self.handler.results

        def enqueue(stream: int, inputs: Regions, outputs: Regions, workspace: Region) -> None:
            regions = [*inputs, *outputs]
            lent = [
                DeviceArray(gpu, Block(x.address, x.size, None), dims_of(leaf), leaf.dtype.numpy)
                for x, leaf in zip(regions, leaves, strict=True)
            ]
            try:
                call = functools.partial(self.handler, stream, lent[: len(inputs)], lent[len(inputs) :])
                gpu.driver.call_with_stream(call, regions, stream)
            finally:
                for array in lent:
                    give_up(array)

        return Prepared(enqueue)

    def __str__(self) -> str:
        return f"handler {self.handler.name!r}"
