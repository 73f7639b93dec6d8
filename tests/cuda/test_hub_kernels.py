"""The kernels that transformers fetches once a model trains on a card. No test reaches the hub."""

import pytest
import torch
from torch import nn

from snugpack import Packing
from snugpack.attach.model import OWN_CALL
from tests.oracle import random_rows, tiny_model
from tests.trainer.runs import arguments, packed_trainer

pytestmark = pytest.mark.cuda(brief=2)

kernels = pytest.importorskip("kernels")


@pytest.mark.parametrize("fault", [ConnectionError, FileNotFoundError], ids=["no hub", "no build of the others"])
def test_training_goes_without_them_if_the_hub_fails_and_is_probed_with_them_otherwise(
    fault, tmp_path, monkeypatch, caplog
):
    asked, calls = [], []

    class Silu(nn.Module):
        def forward(self, input):
            calls.append("training" if torch.is_grad_enabled() else "probe" if OWN_CALL.get() else "other")
            return nn.functional.silu(input)

    def load(repository):
        asked.append(repository.layer_name)
        if repository.layer_name != "Silu":
            raise fault
        return Silu

    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    tiny_model().save_pretrained(tmp_path / "model")
    model = type(tiny_model()).from_pretrained(tmp_path / "model")
    args = arguments(tmp_path, use_cpu=False, max_steps=1, gradient_accumulation_steps=1)
    packed_trainer(args, model=model, train_dataset=random_rows(3), packing=Packing(budget=256)).train()
    is_unreachable = fault is ConnectionError
    assert caplog.text.count("cannot load some kernels from the hub (ConnectionError)") == is_unreachable
    assert kernels.LayerRepository.load is load and model.eval().use_kernels != is_unreachable
    if is_unreachable:
        assert len(asked) == len(set(asked)) and not calls  # no layer waits for the network again
    else:
        assert {"probe", "training"} <= set(calls)
