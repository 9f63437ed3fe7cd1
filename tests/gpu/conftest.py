import os

import pytest


@pytest.fixture(scope="session")
def gpu_backend():
    """The simulator, unless `python -m benchmarks.gpu` asks for the card."""
    return os.environ.get("THUNKWRIGHT_TEST_GPU", "cuda-sim")
