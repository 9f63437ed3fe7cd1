"""NVIDIA's libraries: the passes that give them work, and a descriptor of each call."""

import warnings
from collections.abc import Callable

from thunkwright import expand
from thunkwright.errors import Error
from thunkwright.gpu.libraries.base import Descriptor, LibraryError, MissingLibrary, Prepared, Settings, Unfit
from thunkwright.ir import Instr, ops
from thunkwright.options import Options, unknown
from thunkwright.passes import PassLike

__all__ = ["NAMES", "Descriptor", "Libraries", "LibraryError", "Prepared"]

NAMES = ("cublas", "cublaslt", "cufft", "cudnn", "cub")


class Libraries:
    """The libraries that one compile may use.

    `probe` prepares a call on a real device; what it refuses is left to our own kernels. With none, every library
    counts as present, and none is imported.
    """

    def __init__(
        self, options: Options, architecture: int = 90, probe: Callable[[Descriptor], object] | None = None
    ) -> None:
        self._options = options

    def expansions(self) -> list[PassLike]:
        """Stands in for `expand.for_native`."""
        return expand.for_native(self._options, self.implement)

    def rewrites(self) -> list[PassLike]:
        """These run after the optimisations, and before any pass that shapes an op for our own kernels."""
        return []

    def implement(self, instr: Instr) -> Descriptor | None:
        """The call that computes a custom call or an `fft`, if a library takes it."""
        return None
