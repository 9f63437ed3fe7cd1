import os

import pytest

from thunkwright.backends.gpu.runtime.device import count_gpus


@pytest.fixture(scope="session")
def gpu_backend():
    """The simulator, unless `python -m benchmarks.gpu` asks for the card."""
    return os.environ.get("THUNKWRIGHT_TEST_GPU", "cuda-sim")


@pytest.fixture
def needs_gpus(gpu_backend):
    """A function that skips the test unless there are that many devices."""

    def require(count):
        if count_gpus(gpu_backend) < count:
            pytest.skip(f"it needs {count} GPUs")

    return require
