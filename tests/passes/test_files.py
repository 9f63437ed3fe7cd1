"""Each file names its passes, then gives a module and what they make of it. `pytest --update` rewrites the latter."""

from pathlib import Path

import pytest
from support.passes import assert_same_values, run

from thunkwright import passes, text
from thunkwright.passes.expand.layouts import expand_bitcasts

DIVIDER = "// expect:\n"


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("files").glob("*.hlo")), ids=lambda path: path.stem)
def test_file(path, request):
    source, _, expected = path.read_text().partition(DIVIDER)
    names = source.splitlines()[0].removeprefix("// passes:").replace(",", " ").split()
    module = text.parse(source, path.name)
    run(module, *(passes.standard.optimisations() if names == ["standard"] else map(passes.lookup, names)))
    actual = str(module).split("\n", 1)[1].strip() + "\n"
    halves = [text.parse(source), text.parse(actual)]
    for half in halves:
        expand_bitcasts(half)
    assert_same_values(*halves)
    if request.config.getoption("--update"):
        path.write_text(source + DIVIDER + actual)
    else:
        assert actual == expected
