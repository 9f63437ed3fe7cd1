"""The option `save_buffers_to`: a folder for each call, with an .npz file for each run of a thunk."""

import functools
import json

import numpy as np

from thunkwright.debugging import files
from thunkwright.debugging.sites import Moment, Site, Watcher
from thunkwright.runtime.arguments import Array, storable
from thunkwright.support.files import termination_deferred
from thunkwright.thunks.tree import Thunk

VERSION = 1
_CALL, _FILES = range(2)  # the notes


class SaveBuffers(Watcher):
    def __init__(self, folder: str) -> None:
        self._folder = files.writable_folder(folder)

    def around_call(self) -> tuple[list[Thunk], list[Thunk]]:
        def begin(moment: Moment, arrays: list[Array]) -> None:
            with files.writing_in(self._folder):
                moment.notes[_CALL] = files.reserve(self._folder, self.file_stem)

        return [self.look(begin, [], "make a folder")], []

    def around(self, site: Site) -> tuple[list[Thunk], list[Thunk]]:
        return [], [self.look(functools.partial(self._save, site), site.outputs, "save", site)] if site.outputs else []

    def _save(self, site: Site, moment: Moment, arrays: list[Array]) -> None:
        about = {"format": "thunkwright buffers", "version": VERSION, "module": self.module.name, **self.describe(site)}
        about |= {"turns": moment.turns, "types": [x.shape.dtype.name for x in site.outputs]}
        folder = files.numbered(self._folder, self.file_stem, int(moment.notes[_CALL]))
        name = f"{moment.notes[_FILES]:06}.{files.plain(site.name)}.npz"
        with termination_deferred(), files.writing_in(self._folder), (folder / name).open("xb") as file:
            np.savez(file, *map(storable, arrays), about=np.array(json.dumps(about)))
        moment.notes[_FILES] += 1
