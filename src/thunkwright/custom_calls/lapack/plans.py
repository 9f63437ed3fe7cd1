"""How one custom call maps to a LAPACK routine, and running that with NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.custom_calls.lapack import library
from thunkwright.errors import LimitError, ShapeError
from thunkwright.ir import DType, Instr, Shape
from thunkwright.ir.dtypes import S32

NOT_FINITE = -4  # the `info` that JAX gives for such a matrix
_LARGEST_INTEGER = 2**31 - 1


@dataclass(eq=False)
class LapackArray:
    """One problem's part of an operand, of a result, or of neither: scratch. A matrix is in column-major order.

    A result starts as a copy of its operand, or else as zeros.
    """

    dtype: DType
    dims: tuple[int, ...]
    operand: int | None = None
    result: int | None = None
    read_only: bool = False  # so the operand itself will do, and needs no copy
    skipped: int = 0  # elements before the one whose address the routine takes

    @property
    def size(self) -> int:
        return math.prod(self.dims)


@dataclass(frozen=True)
class Work:
    """Two arguments: scratch, and its length, which the routine is asked for."""

    dtype: DType


Argument = LapackArray | Work | NDArray[Any] | int | str


class LapackPlan:
    """A checked call. A function in `routines` declares its buffers through the methods here."""

    def __init__(
        self, instr: Instr, kind: str, routine: str, dtype: DType, config: dict[str, Any], transposed: bool
    ) -> None:
        self.kind = kind  # as `getrf`
        self.routine = routine  # as `dgetrf`
        self.dtype = dtype
        self.config = config
        self.transposed = transposed
        self.buffers: list[LapackArray] = []
        self.finite: tuple[LapackArray, LapackArray] | None = (
            None  # the routine may hang unless the first is; and `info`
        )
        self.eigenvectors: list[
            tuple[LapackArray, LapackArray, LapackArray]
        ] = []  # imaginary eigenvalues, packed, and complex
        self._name = instr.name
        self._operands = [operand.shape for operand in instr.operands]
        self._results = list(instr.shape.elements) if instr.shape.is_tuple else [instr.shape]
        self.declared: Sequence[Argument] = ()  # the routine's arguments, in its order
        self.batch = self._operand(0).dims[: -1 if kind == "gtsv" else -2]

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise ShapeError(f"{self._name} does not fit LAPACK's {self.routine}: {problem}")

    def dims(self, operand: int, rank: int = 2) -> tuple[int, ...]:
        """Of one problem's part of an operand."""
        dims = self._operand(operand).dims[len(self.batch) :]
        self.require(len(dims) == rank, f"operand {operand} should have rank {len(self.batch) + rank}")
        return dims[::-1] if self.transposed else dims

    def has_square_result(self, number: int) -> bool:
        return number < len(self._results) and len(set(self._results[number].dims[-2:])) == 1

    def letter(self, key: str, choices: str) -> str:
        return chr(self.number(key, [ord(choice) for choice in choices]))

    def number(self, key: str, choices: Sequence[int]) -> int:
        value = self.config.get(key)
        self.require(isinstance(value, int) and value in choices, f"its backend_config needs a {key} in {choices}")
        return int(self.config[key])

    def buffer(
        self, *dims: int, dtype: DType | None = None, operand: int | None = None, result: int | None = None
    ) -> LapackArray:
        buffer = LapackArray(dtype or self.dtype, dims, operand, result)
        shape = Shape(buffer.dtype, self.batch + (dims[::-1] if self.transposed else dims))
        for role, number, shapes in (("operand", operand, self._operands), ("result", result, self._results)):
            fits = number is None or (number < len(shapes) and shapes[number].compatible(shape))
            self.require(fits, f"{role} {number} should be {shape}")
        self.buffers.append(buffer)
        return buffer

    def finish(self, arguments: Sequence[Argument]) -> None:
        self.declared = arguments
        operands = sum(buffer.operand is not None for buffer in self.buffers)
        results = sum(buffer.result is not None for buffer in self.buffers)
        counts = len(self._operands), len(self._results)
        self.require(counts == (operands, results), f"it should have {operands} operands and {results} results")

    def arguments(self) -> list[LapackArray | NDArray[Any]]:
        """What the routine is given, by address: buffers and constants. This loads LAPACK."""
        query: list[NDArray[Any]] = []
        for argument in self.declared:
            if isinstance(argument, Work):
                query += [np.zeros(1, argument.dtype.numpy), np.array(-1, np.int32)]
            else:
                query.append(
                    np.zeros(1, np.complex128) if isinstance(argument, LapackArray) else self._constant(argument)
                )
        if len(query) > len(self.declared):
            library.call(self.routine, query)
        answers, arguments = iter(query), list[LapackArray | NDArray[Any]]()
        for argument in self.declared:
            answer = next(answers)
            if isinstance(argument, Work):
                length = math.ceil(float(answer[0].real) * (1 + 2**-22)) or 1  # an f32 may have rounded it down
                arguments += [LapackArray(argument.dtype, (length,)), self._constant(length)]
                next(answers)
            else:
                arguments.append(argument if isinstance(argument, LapackArray) else answer)
        return arguments

    def __call__(self, operands: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        arguments = self.arguments()
        buffers = dict.fromkeys([*self.buffers, *(x for x in arguments if isinstance(x, LapackArray))])
        memory = {buffer: np.empty(buffer.size, buffer.dtype.numpy) for buffer in buffers}
        for index in np.ndindex(self.batch):
            for buffer, flat in memory.items():
                flat[:] = 0 if buffer.operand is None else self._columns(operands[buffer.operand], index).ravel()
            if self.finite and not np.isfinite(memory[self.finite[0]]).all():
                memory[self.finite[1]][:] = NOT_FINITE
            else:
                library.call(
                    self.routine, [memory[x][x.skipped :] if isinstance(x, LapackArray) else x for x in arguments]
                )
                for imaginary, packed, vectors in self.eigenvectors:
                    memory[vectors][:] = _unpacked(memory[imaginary], memory[packed].reshape(packed.dims)).ravel()
            for buffer, flat in memory.items():
                if buffer.result is not None:
                    self._columns(results[buffer.result], index)[...] = flat.reshape(buffer.dims[::-1])

    def _columns(self, array: NDArray[Any], index: tuple[int, ...]) -> NDArray[Any]:
        place: Any = (*index, ...)
        matrix: NDArray[Any] = array[place]
        return matrix if self.transposed else matrix.T

    def _operand(self, number: int) -> Shape:
        self.require(number < len(self._operands), f"operand {number} is missing")
        return self._operands[number]

    def _constant(self, value: NDArray[Any] | int | str) -> NDArray[Any]:
        if isinstance(value, int) and not 0 <= value <= _LARGEST_INTEGER:
            raise LimitError(f"{self._name} is too large for the 32-bit integers of LAPACK's {self.routine}")
        if isinstance(value, str):
            return np.array(ord(value), np.uint8)
        return np.array(value, S32.numpy) if isinstance(value, int) else value


def _unpacked(imaginary: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """For a conjugate pair of eigenvalues, LAPACK stores one vector's real part and then its imaginary part."""
    vectors = columns.astype(np.result_type(columns, np.complex64))
    first = np.flatnonzero(imaginary[:-1] > 0)
    vectors.imag[first] = columns[first + 1]
    vectors[first + 1] = vectors[first].conj()
    return vectors
