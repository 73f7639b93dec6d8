"""Where drivers and libraries differ from the usual card. No card is needed."""

from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments

import snugpack
from snugpack.models import precision
from snugpack.runner import free_memory
from snugpack.settings.model import Model
from tests.oracle import random_rows, tiny_model

CARD, GB = torch.device("cuda", 0), 1 << 30


@pytest.fixture
def driver(monkeypatch):
    """A card of 16 GB with 3 free, of which PyTorch has reserved 5 and uses 4."""
    state = SimpleNamespace(is_integrated=0, fraction=1.0)
    answers = {
        "mem_get_info": lambda _: (3 * GB, 16 * GB),
        "memory_reserved": lambda _: 5 * GB,
        "memory_allocated": lambda _: 4 * GB,
        "get_device_properties": lambda _: state,
        "get_per_process_memory_fraction": lambda _: state.fraction,
        "set_per_process_memory_fraction": lambda share, _: setattr(state, "fraction", share),
    }
    for name, answer in answers.items():
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, answer)
    return state


def test_a_card_that_shares_the_hosts_memory_may_have_its_page_cache(driver, monkeypatch):
    monkeypatch.setattr(free_memory, "available_bytes", lambda: 10 * GB)
    assert free_memory.free_bytes(CARD) == 4 * GB
    driver.is_integrated = 1
    assert free_memory.free_bytes(CARD) == 11 * GB


@pytest.mark.parametrize(
    ("system", "release", "share"),
    [("Windows", "11", 0.5), ("Linux", "6.6-microsoft-standard-WSL2", 0.5), ("Linux", "6.8", 1)],
)
def test_where_the_driver_would_spill_a_pass_is_held_to_what_is_free(driver, system, release, share, monkeypatch):
    monkeypatch.setattr(free_memory, "platform", SimpleNamespace(system=lambda: system, release=lambda: release))
    with pytest.raises(torch.OutOfMemoryError), free_memory.failing_when_full(CARD):
        assert driver.fraction == share
        raise torch.OutOfMemoryError
    assert driver.fraction == 1


@pytest.mark.parametrize("engine", [None, "fsdp", "zero3"])
def test_4_bit_weights_that_are_sharded_are_stored_as_floats_and_placed_by_the_engine(engine, monkeypatch, tmp_path):
    pytest.importorskip("bitsandbytes")
    args = TrainingArguments(tmp_path, use_cpu=True)
    args.fsdp = engine == "fsdp"
    monkeypatch.setattr(precision, "is_deepspeed_zero3_enabled", lambda: engine == "zero3")
    options = precision.quantisation(Model(quantize="4bit"), torch.bfloat16, CARD, args)
    assert options["quantization_config"].bnb_4bit_quant_storage == (torch.bfloat16 if engine else torch.uint8)
    assert options.get("device_map") == (None if engine else {"": 0})


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_no_pass_may_use_cudnns_attention_and_the_process_still_may(mode, monkeypatch):
    model, seen = tiny_model(), []
    model.gradient_checkpointing_enable()
    forward = type(model.model.layers[0].mlp).forward
    snugpack.backward(model.train(), random_rows(3), packing=snugpack.Packing(mode=mode))
    watched = lambda *args: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or forward(*args)  # noqa: E731
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", watched)
    snugpack.backward(model, random_rows(3), packing=snugpack.Packing(mode=mode))
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()
