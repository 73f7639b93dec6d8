import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from snugpack import Packing, SnugpackError
from snugpack.runner import budget
from snugpack.runner.budget import missing_state_bytes
from snugpack.runner.processes import Accelerated
from snugpack.runner.remedies import remedies
from tests.cuda.cards import SIMULATOR
from tests.oracle import random_rows, tiny_model
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, stock_trainer, trained


def fail_above(model, tokens, where):
    """Run out of memory between the layers, in training passes of more than this many tokens."""

    def fail(*_):
        raise torch.OutOfMemoryError("injected")

    def hook(module, args, output):
        if module.training and output.shape[1] > tokens:
            fail() if where == "forward" else output.register_hook(fail)

    model.model.layers[0].register_forward_hook(hook)
    return model


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_halves_the_budget_and_changes_no_result(tmp_path, where):
    expected = trained(stock_trainer(arguments(tmp_path)))
    trainer = packed_trainer(
        arguments(tmp_path), model=fail_above(tiny_model(), 45, where), packing=Packing(budget=160)
    )
    assert_same_history(trained(trainer), expected)
    assert trainer.budget == 40


def test_a_sample_that_never_fits_ends_the_run_with_remedies(tmp_path):
    trainer = packed_trainer(
        arguments(tmp_path), model=fail_above(tiny_model(), 5, "forward"), packing=Packing(budget=64)
    )
    with pytest.raises(SnugpackError, match=r"one sample in a pass.*gradient_checkpointing"):
        trainer.train()


def test_remedies_come_largest_first_and_without_those_already_on():
    def order(model, tokens):
        return re.findall("LoRA|checkpointing|4bit", remedies(model, "tokens", tokens, half=True))

    model = tiny_model(num_hidden_layers=8, hidden_size=256, intermediate_size=512)
    assert order(model, 10) == ["LoRA", "4bit", "checkpointing"]
    assert order(model, 10_000) == ["checkpointing", "LoRA", "4bit"]
    model.model.gradient_checkpointing = True
    assert order(get_peft_model(model, LoraConfig(target_modules=["q_proj"])), 10_000) == ["4bit"]


def test_a_sharded_process_that_runs_out_of_memory_stops_instead_of_trying_again(tmp_path, monkeypatch):
    monkeypatch.setattr(Accelerated, "sharded", True)
    model = fail_above(tiny_model(), 45, "backward")
    with pytest.raises(SnugpackError, match="sharded or shared among processes cannot be done again"):
        packed_trainer(arguments(tmp_path), model=model, packing=Packing(budget=160)).train()


def chosen_budget(tmp_path, monkeypatch, free, **settings):
    monkeypatch.setattr(budget, "free_bytes", lambda device: free)
    trainer = packed_trainer(arguments(tmp_path, max_steps=1, **settings))
    trainer.train()
    return trainer.budget


def test_on_a_cpu_the_budget_follows_free_memory(tmp_path, monkeypatch):
    small, large, ample = (chosen_budget(tmp_path, monkeypatch, free) for free in (1 << 21, 1 << 23, 1 << 34))
    assert 26 < small < large / 3 < large < ample == 2048
    with pytest.raises(SnugpackError, match=r"row \d+ of the data set: 26 tokens do not fit.*LoRA"):
        chosen_budget(tmp_path, monkeypatch, 1 << 18)


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_on_a_card_the_worst_pass_is_tried_beside_optimiser_state_to_come(tmp_path, monkeypatch, optim):
    """A card is simulated on which a token takes 1,000 bytes, and passes of over 900 tokens fail."""
    model, sizes = tiny_model(), []
    state = 2 * 4 * model.num_parameters() if optim == "adamw_torch" else 0
    fail_above(model, 900, "forward").get_input_embeddings().register_forward_hook(
        lambda module, args, output: sizes.append(args[0].numel())
    )
    monkeypatch.setattr(budget, "has_peak_counter", lambda device: True)
    monkeypatch.setattr(budget, "free_bytes", lambda device: 400_000)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 1000 * sizes[-1])
    trainer = packed_trainer(arguments(tmp_path, optim=optim), model=model)
    actual = trained(trainer)
    assert 0.75 < 1000 * trainer.budget / (400_000 - state) < 0.95
    assert_same_history(actual, trained(stock_trainer(arguments(tmp_path, optim=optim))))


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD, lambda p: torch.optim.SGD(p, momentum=0.9)])
def test_optimiser_state_is_foreseen(make):
    weights = [torch.nn.Parameter(torch.ones(50, 40))]
    optimiser = make(weights)
    foreseen = missing_state_bytes(optimiser, weights)
    weights[0].sum().backward()
    optimiser.step()
    assert foreseen == sum(x.nbytes for state in optimiser.state.values() for x in state.values() if x.ndim)
    assert missing_state_bytes(optimiser, weights) == 0


@pytest.mark.cuda
@pytest.mark.skipif(SIMULATOR is not None, reason="a pretend card does not count memory")
def test_a_small_card_gets_a_budget_that_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda device: 32 << 20)
    trainer = packed_trainer(arguments(tmp_path, use_cpu=False), train_dataset=random_rows(40))
    trainer.train()
    assert 26 <= trainer.budget < 16384
