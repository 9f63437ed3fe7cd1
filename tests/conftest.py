import os

import pytest

from thunkwright.native import llvm

llvm.always_verify = True
os.environ["THUNKWRIGHT_CACHE"] = "off"  # child processes inherit it too


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turns the disk cache on, in a folder of its own that does not exist yet."""
    monkeypatch.setenv("THUNKWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the expected half of each file test")
