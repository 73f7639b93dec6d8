import gc
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--brief", action="store_true", help="run only the first cases of each CUDA test")


def pytest_collection_modifyitems(config, items):
    """The slowest tests start first, so that no worker is left alone with them at the end."""
    if config.getoption("--brief"):
        items[:] = _first_cases(items)
    items.sort(key=lambda item: "two_processes" not in item.name and "pretend_cards" not in item.name)
    gc.freeze()  # or every full collection walks all that the libraries have imported


def _first_cases(items):
    seen = Counter()
    for item in items:
        marker = item.get_closest_marker("cuda")
        seen[item.function] += marker is not None
        if marker is None or seen[item.function] <= marker.kwargs.get("brief", 1):
            yield item


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """For a CUDA test, the name of the card that it has been given as a parameter, or else of the first."""
    if not request.node.get_closest_marker("cuda"):
        return None
    from tests.cuda.cards import CARDS, plug_in

    plug_in(name := getattr(request, "param", CARDS[0]), monkeypatch)
    return name


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGPACK_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("SNUGPACK_DATA"):
        pytest.skip("SNUGPACK_DATA does not name the folder of real data")
    return Path(os.environ["SNUGPACK_DATA"])
