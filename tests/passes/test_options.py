from dataclasses import dataclass

import numpy as np
import pytest

from thunkwright import passes
from thunkwright.errors import OptionError
from thunkwright.options import Options
from thunkwright.passes import registry


def test_the_environment_gives_defaults(monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_OPTIONS", "cpu=x86-64-v3 libraries=none fast-math=on donate=0,2 threads=3")
    monkeypatch.setenv("THUNKWRIGHT_DUMP", "dumps")
    expected = Options(cpu="x86-64-v3", libraries="none", fast_math=True, donate=(0, 2), dump_to="dumps")
    assert Options.resolve(threads=None) == expected


def test_values_take_their_usual_forms(tmp_path):
    options = Options(donate=[np.int64(1)], disable_passes="cse", dump_to=tmp_path)
    assert (options.donate, options.disable_passes, options.dump_to) == ((1,), ("cse",), str(tmp_path))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"thread": 2}, "did you mean threads"),
        ({"threads": 0}, "1 or more"),
        ({"threads": True}, "an integer or None"),
        ({"fast_math": "no"}, "true or false"),
        ({"libraries": None}, "give text"),
        ({"donate": [-1]}, "counted from 0"),
        ({"donate": None}, "an integer"),
        ({"passes": [3]}, "passes cannot be 3"),
        ({"dump_passes": "("}, "regular expression"),
        ({"disable_passes": ["a"], "enable_only_passes": ["b"]}, "use one of them"),
    ],
)
def test_bad_values(given, message):
    with pytest.raises(OptionError, match=message):
        Options.resolve(**given)


@pytest.mark.parametrize("text", ["threads", "threads=two", "cpu='host", "colour=red"])
def test_bad_environment(monkeypatch, text):
    monkeypatch.setenv("THUNKWRIGHT_OPTIONS", text)
    with pytest.raises(OptionError, match="THUNKWRIGHT_OPTIONS"):
        Options.resolve()


def test_settings_fill_a_registered_class(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    seen = []

    @passes.register
    @dataclass
    class NoteSettings:
        scale: float
        axes: tuple[int, ...] = ()

        def __call__(self, module):
            seen.append((self.scale, self.axes))
            return False

    (made, _), options = passes.configure(["note-settings", "cse"], {"scale": "0.5", "axes": "1,2", "threads": "2"})
    made(None)
    assert seen == [(0.5, (1, 2))] and options == {"threads": 2}
    with pytest.raises(OptionError, match="needs a value for scale"):
        passes.lookup("note_settings")
    with pytest.raises(OptionError, match="did you mean scale"):
        passes.configure(["note_settings"], {"scal": "1"})
    with pytest.raises(OptionError, match="did you mean simplify"):
        passes.lookup("simplfy")
