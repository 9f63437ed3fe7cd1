import os

import pytest

from thunkwright.backends.gpu.runtime.device import count_gpus, find_gpu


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


@pytest.fixture
def no_stand_ins(gpu_backend):
    if find_gpu(gpu_backend).driver.model == "stand-in":
        pytest.skip("the stand-ins read no PTX, run no JAX, and block where NCCL would return")


def pytest_itemcollected(item):
    """`-m card` picks the tests that use a card if there is one. A library that fails in one must not go unnoticed."""
    if "gpu_backend" in item.fixturenames:
        item.add_marker("card")
        item.add_marker(pytest.mark.filterwarnings("error::thunkwright.backends.gpu.vendor.LibraryWarning"))
