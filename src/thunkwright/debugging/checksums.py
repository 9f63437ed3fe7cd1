"""The option `checksums_to`: a log for each call, of what each thunk read and wrote.

A log has a JSON object on each line: a header, and then two entries for each run of a thunk.
"""

import functools
import json
import zlib
from collections.abc import Mapping

import numpy as np

from thunkwright.debugging import files
from thunkwright.debugging.sites import Moment, Site, Watcher
from thunkwright.runtime.arguments import Array
from thunkwright.thunks.tree import Thunk

FORMAT, VERSION, SUFFIX = "thunkwright checksums", 1, ".jsonl"
_CALL = 0  # the note


def checksum(array: Array) -> str:
    """A CRC. An XOR of the words would miss elements that trade places, and any change that comes twice."""
    return f"{zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data):08x}"


class LogChecksums(Watcher):
    def __init__(self, folder: str) -> None:
        self._folder = files.writable_folder(folder)

    def around_call(self) -> tuple[list[Thunk], list[Thunk]]:
        def begin(moment: Moment, arrays: list[Array]) -> None:
            with files.writing_in(self._folder):
                moment.notes[_CALL] = files.reserve(self._folder, self.file_stem, SUFFIX)
            self._append(moment, {"format": FORMAT, "version": VERSION, "module": self.module.name})

        return [self.look(begin, [], "start a log")], []

    def around(self, site: Site) -> tuple[list[Thunk], list[Thunk]]:
        def summing(side: str) -> list[Thunk]:
            slices = getattr(site, side)
            shapes = [str(x.shape._replace(layout=None)) for x in slices]
            entry = self.describe(site) | {"side": side, "shapes": shapes}
            return [self.look(functools.partial(self._log, entry), slices, f"sum the {side} of", site)]

        return summing("inputs"), summing("outputs")

    def _log(self, entry: Mapping[str, object], moment: Moment, arrays: list[Array]) -> None:
        self._append(moment, {**entry, "turns": moment.turns, "sums": list(map(checksum, arrays))})

    def _append(self, moment: Moment, entry: Mapping[str, object]) -> None:
        """The file is closed each time, so that it is whole even if the next kernel ends the process."""
        path = files.numbered(self._folder, self.file_stem, int(moment.notes[_CALL]), SUFFIX)
        with files.writing_in(self._folder), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
