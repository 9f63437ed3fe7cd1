"""libcufft."""

import math
from dataclasses import dataclass

import numpy as np

from stand_ins import device
from stand_ins.device import CUDA_TYPES, behind
from stand_ins.shared_objects import SharedObject, i32, put, words

INVALID_VALUE, NOT_SUPPORTED = 4, 16
WORK_BYTES = 512

library = SharedObject("libcufft.so.12", INVALID_VALUE)
install, export = library.load, library.export


@dataclass
class Plan:
    allocates: bool = True
    stream: int = 0
    work: int = 0
    lengths: tuple = ()
    sides: tuple = ()  # the type, the dimensions and the strides of the input and of the output


@export
def cufftCreate(plan):
    put(plan, device.new_handle(Plan()), i32)


@export
def cufftDestroy(plan: i32):
    device.destroy(plan, Plan)


@export
def cufftSetAutoAllocation(plan: i32, allocates: i32):
    behind(plan, Plan).allocates = allocates


@export
def cufftSetStream(plan: i32, stream):
    behind(plan, Plan).stream = stream


@export
def cufftSetWorkArea(plan: i32, address):
    behind(plan, Plan).work = address


@export
def cufftXtMakePlanMany(
    handle: i32, rank: i32, lengths, in_dims, in_step, in_distance, in_type: i32,
    out_dims, out_step, out_distance, out_type: i32, batch, work_bytes, working_type: i32,
):  # fmt: skip
    def side(dims, step, distance, kind):
        dims = words(dims, rank)
        return CUDA_TYPES[kind], (batch, *dims), (distance, *(step * math.prod(dims[d + 1 :]) for d in range(rank)))

    plan = behind(handle, Plan)
    assert not plan.allocates and np.dtype(CUDA_TYPES[working_type]).kind == "c"
    plan.lengths = words(lengths, rank)
    plan.sides = side(in_dims, in_step, in_distance, in_type), side(out_dims, out_step, out_distance, out_type)
    put(work_bytes, WORK_BYTES)


@export
def cufftXtExec(handle: i32, source, result, direction: i32):
    plan = behind(handle, Plan)
    device.span(plan.work, WORK_BYTES)
    x, y = (device.array(address, *side) for address, side in zip((source, result), plan.sides, strict=True))
    axes = range(1, x.ndim)

    def run():
        if direction < 0:
            y[...] = (np.fft.fftn if x.dtype.kind == "c" else np.fft.rfftn)(x, plan.lengths, axes)
        elif y.dtype.kind == "c":
            y[...] = np.fft.ifftn(x, plan.lengths, axes, norm="forward")
        else:
            y[...] = np.fft.irfftn(x, plan.lengths, axes, norm="forward")
            x.fill(np.nan)  # as the library may

    device.submit(plan.stream, run)
