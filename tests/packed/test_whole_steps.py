"""Unmodified trainers under ``packed``, at a row or two a micro-batch, against the same trainers without it."""

from functools import partial

import datasets
import pytest
import torch
import transformers

import snugpack
from tests.oracle import distance, episodes
from tests.packed.trl_runs import PROMPTS, trl_trainer
from tests.trainer.runs import arguments, assert_same_history, history, stock_trainer

OPENING = "hello, what is one and two? " * 8
SMALL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "opening": OPENING}


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))


def gradients_of(trainer, **options):
    trainer.add_callback(gradients := Gradients())
    trainer.train(**options)
    return gradients.steps


def assert_same_run(make, caplog, most=0.4, **options):
    """Every step has the stock gradient, at ``most`` of the real tokens."""
    stock = make()
    expected, trainer = gradients_of(stock, **options), make()
    with snugpack.packed(trainer) as savings:
        actual = gradients_of(trainer, **options)
    assert expected and all(distance(*pair) < 1e-4 for pair in zip(actual, expected, strict=True) if pair[1].any())
    assert [one.any() for one in actual] == [one.any() for one in expected]
    assert_same_history(history(trainer), history(stock), zero=1e-6)
    assert savings.computed < most * savings.real
    assert most >= 1 or ("only within" not in caplog.text and "stock path" not in caplog.text)
    return savings


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["all weights", "LoRA, checkpoints", "LoRA, reentrant"])
@pytest.mark.parametrize("name", ["sft", "grpo", "rloo", "dpo", "kto", "reward", "distillation"])
def test_trls_trainers_share_a_steps_prompts_in_every_model(name, reentrant, tmp_path, caplog):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options = {} if reentrant is None else {**options, "lora": True}
    assert_same_run(partial(trl_trainer, name, tmp_path, **SMALL, **options), caplog)


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.04, "num_iterations": 2, "max_steps": 4, "lora": True},
        {"beta": 0.04, "steps_per_generation": 8, "per_device_train_batch_size": 1},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 8, "loss_type": "bnpo"},
        {"architecture": "lfm2"},
        {"architecture": "qwen3_next", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    ],
    ids=str,
)
def test_grpo_with_iterations_other_generation_batches_and_hybrids(options, tmp_path, caplog):
    assert_same_run(partial(trl_trainer, "grpo", tmp_path, **SMALL | options), caplog, most=0.5)


def test_grpo_goes_backward_only_through_groups_that_do_not_tie(tmp_path, caplog):
    def reward(prompts, completion_ids, **_):
        return [
            float(sum(ids) * ("hello hello" in prompt)) for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    options = {"options": {"reward_funcs": reward, "reward_processing_classes": None}, "max_steps": 6}
    savings = assert_same_run(partial(trl_trainer, "grpo", tmp_path, **SMALL, **options), caplog)
    assert savings.without_backward > 0.3 * savings.computed


def test_grpo_evaluates_in_mid_run(tmp_path, caplog):
    held_out = {
        "eval_dataset": datasets.Dataset.from_list([{"prompt": OPENING + row["prompt"]} for row in PROMPTS[:2]])
    }
    options = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4, "beta": 0.04}
    assert_same_run(partial(trl_trainer, "grpo", tmp_path, options=held_out, **SMALL, **options), caplog, most=0.5)


def plain(folder, kind=transformers.Trainer, **changes):
    """11 rows make steps of 8 and 3."""
    args = arguments(folder, **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4} | changes)
    stock = stock_trainer(args, train_dataset=episodes(11, prompt=90), eval_dataset=episodes(4, seed=1))
    return kind(stock.model, args, stock.data_collator, stock.train_dataset, stock.eval_dataset)


def test_a_last_short_step_evaluation_and_resuming(tmp_path, caplog):
    make = partial(plain, tmp_path, eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1)
    assert_same_run(make, caplog)
    assert_same_run(make, caplog, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))


class OwnStep(transformers.Trainer):
    """It goes backward by itself, and changes the gradient before the stock loop gets it."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss
        loss.backward()
        if self.accelerator.sync_gradients:
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        return loss.detach()


def test_a_subclass_that_clips_within_its_last_micro_batch(tmp_path, caplog):
    assert_same_run(partial(plain, tmp_path, OwnStep), caplog)


def test_a_callback_that_reads_the_gradient_between_micro_batches_sees_the_stock_one(tmp_path, caplog):
    class Between(Gradients):
        on_substep_end = Gradients.on_pre_optimizer_step

    seen = []

    def make():
        trainer = plain(tmp_path)
        seen.append(Between())
        trainer.add_callback(seen[-1])
        return trainer

    assert_same_run(make, caplog, most=1)
    assert max(distance(*pair) for pair in zip(seen[1].steps, seen[0].steps, strict=True)) < 1e-4
    assert caplog.text.count("reads the gradient") == 1


def test_a_run_that_fails_in_mid_step_trains_again_as_the_stock_one_does(tmp_path):
    class Failing(transformers.Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            loss, self.calls = super().compute_loss(*args, **kwargs), self.calls + 1
            if self.calls == 3:
                raise KeyboardInterrupt
            return loss

    def run(trainer):
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        assert "grad" not in vars(torch.nn.Parameter)
        return [trainer.model.model.embed_tokens.weight.grad.clone(), *gradients_of(trainer)]

    expected, trainer = run(plain(tmp_path, Failing)), plain(tmp_path, Failing)
    with snugpack.packed(trainer):
        assert max(distance(*pair) for pair in zip(run(trainer), expected, strict=True)) < 1e-4
