import gc
import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The slowest tests start first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: "two_processes" not in item.name)
    gc.freeze()  # or every full collection walks all that the libraries have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGPACK_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("SNUGPACK_DATA"):
        pytest.skip("SNUGPACK_DATA does not name the folder of real data")
    return Path(os.environ["SNUGPACK_DATA"])
