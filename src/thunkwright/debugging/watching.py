"""The debugging passes that the options ask for."""

from thunkwright.debugging.checksums import LogChecksums
from thunkwright.debugging.floats import CheckFloats
from thunkwright.debugging.saving import SaveBuffers
from thunkwright.options import Options
from thunkwright.thunks.passes import ThunkPass


def debug_passes(options: Options) -> list[ThunkPass]:
    """Each puts its thunks inside those of the one before. The check is outermost, so all is saved before it fails."""
    passes: list[ThunkPass] = []
    if options.check_nan != "off" or options.check_inf != "off":
        passes.append(CheckFloats())
    if options.save_buffers_to:
        passes.append(SaveBuffers(options.save_buffers_to))
    if options.checksums_to:
        passes.append(LogChecksums(options.checksums_to))
    return passes
