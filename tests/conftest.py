import os
import signal
import zlib

import pytest

from thunkwright.codegen.native import llvm
from thunkwright.support import provenance

llvm.always_verify = True
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
os.environ["THUNKWRIGHT_CACHE"] = "off"  # child processes inherit it too
os.environ["THUNKWRIGHT_OPTIONS"] = "libraries=none"  # so that no timing decides which kernels a test checks


@pytest.fixture(autouse=True)
def no_users_rules():
    """An earlier test may have added one, which would turn the cache off."""
    provenance.has_users_rules = False


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turns the disk cache on, in a folder of its own that does not exist yet."""
    monkeypatch.setenv("THUNKWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the expected half of each file test")
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run about one test in N, chosen by its name")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.option.one_in == 0]
