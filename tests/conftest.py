import gc
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--brief", action="store_true", help="run only the first cases of each CUDA test")


def pytest_collection_modifyitems(config, items):
    """The slowest tests start first, so that no worker is left alone with them at the end."""
    if config.getoption("--brief"):
        items[:] = _first_cases(items)
    items.sort(
        key=lambda item: not any(slow in item.name for slow in ("two_processes", "four_processes", "pretend_cards"))
    )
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


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Tiny models, in folders that are named like the hub's."""
    import diffusers
    import transformers

    folder = tmp_path_factory.mktemp("hub")
    for name in "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct":
        config = transformers.AutoConfig.from_pretrained(name, num_key_value_heads=1, **SMALL)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)
    name = "distilbert/distilbert-base-uncased"
    config = transformers.DistilBertConfig(dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(32, block_out_channels=[8, 8], norm_num_groups=4, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "google/ddpm-cifar10-32")
    return folder
