"""A few of the fuzzer's modules, with plans that only large ones would get."""

import pytest

from fuzz.checks import Settings, check
from fuzz.generate import generate


@pytest.mark.parametrize("seed", range(24))
def test_against_the_interpreter(seed, gpu_backend):
    settings = Settings(passes=False, arbitrary_plans=True, backend=gpu_backend)
    assert check(generate(seed, False)[0], settings) is None
