from collections import Counter

import pytest
import torch
import transformers

import snugpack
from snugpack.runner import Runner
from tests.encoders import sentence_pairs, tiny_encoder, tiny_tokenizer
from tests.oracle import random_rows, tiny_model
from tests.packed.trl_runs import trl_trainer
from tests.trainer.runs import arguments, assert_same_history, padding_collator, stock_trainer, trained


def assert_same_run(make, **comparison):
    expected, trainer = trained(make()), make()
    before = set(vars(trainer))
    with snugpack.packed(trainer) as savings:
        assert_same_history(trained(trainer), expected, **comparison)
    assert "compute_loss" not in set(vars(trainer)) - before
    return savings


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA with checkpointing"])
@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "grpo", "reward", "distillation"])
def test_an_unmodified_trl_trainer_makes_its_own_run(name, lora, tmp_path, caplog, monkeypatch):
    backbones, run = Counter(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, passes: backbones.update([self.model]) or run(self, passes))
    zero = {"zero": 1e-6} if name == "grpo" else {}  # its advantages add up to 0, so its loss is only rounding
    savings = assert_same_run(lambda: trl_trainer(name, tmp_path, lora, gradient_checkpointing=lora), **zero)
    assert savings.computed < 0.8 * savings.padded and "stock path" not in caplog.text
    assert len(backbones) == 1 + (name in ("grpo", "distillation") or (name in ("dpo", "kto") and not lora))


class Focal(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        losses = torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="none")
        return (losses * (1 - (-losses).exp()) ** 2).sum() / num_items_in_batch


def test_a_subclass_with_its_own_loss(tmp_path):
    savings = assert_same_run(lambda: Focal(tiny_model(), arguments(tmp_path), padding_collator, random_rows(22)))
    assert savings.packed_calls


def test_labels_that_a_trainer_keeps_from_the_model_are_seen_to_read_left_padding(tmp_path, caplog):
    def left(rows):
        batch = padding_collator(
            [{"input_ids": row["input_ids"][::-1], "labels": row["input_ids"][::-1]} for row in rows]
        )
        return {name: values.flip(1) for name, values in batch.items()}

    assert_same_run(lambda: Focal(tiny_model(), arguments(tmp_path), left, random_rows(22)))
    assert caplog.text.count("predicted from padding") == 1


def test_a_token_classifier(tmp_path):
    rows = [{**row, "labels": [token % 2 for token in row["input_ids"]]} for row in sentence_pairs(22)]
    collator = transformers.DataCollatorForTokenClassification(tiny_tokenizer())

    def make():
        model = tiny_encoder("bert", transformers.AutoModelForTokenClassification)
        return transformers.Trainer(model, arguments(tmp_path), collator, rows)

    assert assert_same_run(make).packed_calls


def test_a_model_that_the_trainer_makes_for_itself(tmp_path):
    savings = assert_same_run(lambda: stock_trainer(arguments(tmp_path), model=None, model_init=lambda: tiny_model()))
    assert savings.packed_calls
