import json

import datasets
import pytest
import torch
from peft import LoraConfig, get_peft_model

import snugpack
from snugpack import Packing
from snugpack.attach.checkpointing import is_checkpointing
from snugpack.runner import budget, free_memory, recomputation
from tests.oracle import random_rows, tiny_model
from tests.packed.trl_runs import trl_trainer
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, stock_trainer, trained

SAVING = {"save_strategy": "steps", "save_steps": 1}


def watched(model):
    """For each call of the first MLP in a step, whether it came in backward."""
    calls = []
    mlp = next(module for name, module in model.named_modules() if name.endswith(("mlp", "mixer")))
    mlp.register_forward_pre_hook(lambda *_: calls.append(torch._C._current_graph_task_id() >= 0))
    return calls


def recomputes(trainer, **options):
    calls = watched(trainer.model)
    trainer.train(**options)
    return any(calls)


def fitting(monkeypatch, plain, recomputed):
    monkeypatch.setattr(
        recomputation, "fitting_budget", lambda runner, *_: recomputed if is_checkpointing(runner.model) else plain
    )


def test_with_room_the_flag_is_passed_over_unless_a_budget_is_given(tmp_path, caplog):
    trainer = packed_trainer(arguments(tmp_path, max_steps=1, gradient_checkpointing=True))
    assert not recomputes(trainer) and is_checkpointing(trainer.model)
    assert caplog.text.count("without gradient checkpointing") == 1
    assert recomputes(packed_trainer(trainer.args, packing=Packing(budget=2048)))
    assert not recomputes(trl_trainer("sft", tmp_path, sft=snugpack.trl.SFTTrainer, gradient_checkpointing=True))


@pytest.mark.parametrize("lora", [False, True])
def test_a_sample_that_fits_only_when_recomputed_turns_it_on_for_the_run_alone(tmp_path, monkeypatch, caplog, lora):
    def model():
        base = tiny_model(num_hidden_layers=6)
        return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "up_proj"])) if lora else base

    args = arguments(tmp_path, max_steps=2, optim="sgd")
    expected = trained(stock_trainer(args, model=model()))
    trainer = packed_trainer(args, model=model())
    weights = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    monkeypatch.setattr(budget, "free_bytes", lambda device: weights + 130_000)
    before, calls = [set(vars(module)) for module in trainer.model.modules()], watched(trainer.model)
    assert_same_history(trained(trainer), expected)
    assert any(calls) and "with gradient checkpointing, since row" in caplog.text
    added = {
        name
        for module, names in zip(trainer.model.modules(), before, strict=True)
        for name in vars(module).keys() - names
    }
    assert not is_checkpointing(trainer.model) and not any("checkpointing" in name for name in added)


@pytest.mark.parametrize("shared", [False, True])
def test_smaller_passes_win_unless_they_split_a_shared_prompt(tmp_path, monkeypatch, shared):
    """This model has the rows layout, which repeats a prompt in each pass."""
    fitting(monkeypatch, 300, 2048)
    rows = [{"input_ids": [3 if shared else 3 + n] + [5] * 200 + [3 + n] * 4} for n in range(9)]
    trainer = packed_trainer(arguments(tmp_path, max_steps=1), model=tiny_model("bloom"), train_dataset=rows)
    assert (recomputes(trainer), trainer.budget) == ((True, 2048) if shared else (False, 300))


def test_a_resumed_run_keeps_the_choice_and_an_older_note_the_flag(tmp_path, monkeypatch):
    def resumed(flag, **options):
        trainer = packed_trainer(arguments(tmp_path, max_steps=2, gradient_checkpointing=flag), **options)
        return recomputes(trainer, resume_from_checkpoint=True)

    with monkeypatch.context() as patch:
        fitting(patch, 0, 64)
        packed_trainer(arguments(tmp_path, max_steps=1, **SAVING)).train()
    assert resumed(False) and not resumed(False, packing=Packing(budget=64))
    note = tmp_path / "checkpoint-1" / "snugpack.json"
    note.write_text(json.dumps({"format": 1, "budget": 64}))
    assert resumed(True) and not resumed(False)


def test_a_sample_that_runs_out_of_memory_later_turns_it_on(tmp_path, monkeypatch):
    def fail(layer, args):
        if layer.training and not layer.gradient_checkpointing and args[0].shape[1] > 20:
            raise torch.OutOfMemoryError("injected")

    fitting(monkeypatch, 100, 100)
    trainer = packed_trainer(arguments(tmp_path, max_steps=2))
    trainer.model.model.layers[0].register_forward_pre_hook(fail)
    assert_same_history(trained(trainer), trained(stock_trainer(trainer.args)))
    assert trainer.budget == 25


def test_a_streams_sample_over_the_budget_keeps_the_users_flag(tmp_path, monkeypatch):
    fitting(monkeypatch, 40, 40)
    for longest, expected in (30, False), (60, True):
        stream = datasets.Dataset.from_list([{"input_ids": [4] * longest, "labels": [4] * longest}, *random_rows(8)])
        args = arguments(tmp_path, max_steps=1, gradient_checkpointing=True)
        assert recomputes(packed_trainer(args, train_dataset=stream.to_iterable_dataset())) == expected


def test_a_containers_limit_counts_and_processes_share_it(tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory, "_CGROUP", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 5000\n")
    (tmp_path / "memory.max").write_text("10000\n")
    assert free_memory.available_bytes() == 3500
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory.available_bytes() > 1 << 20
