import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from torch.utils._pytree import tree_leaves

import snugpack
from snugpack import Packing
from snugpack.trainer import predictions
from snugpack.trainer.preprocessing import smallest_part
from tests.encoders import tiny_encoder
from tests.oracle import VOCABULARY, random_rows, tiny_model
from tests.packed.trl_runs import ROWS, trl_trainer
from tests.trainer.runs import arguments, packed_trainer, padding_collator, stock_trainer


def after_first_end(logits, labels):
    guess = logits.argmax(-1)
    return guess.masked_fill((guess == 5).cumsum(1) > 0, -100)


FUNCTIONS = {
    "argmax": ("tokens", lambda logits, labels: logits.argmax(dim=-1)),
    "top": ("tokens", lambda logits, labels: tuple(logits.log_softmax(-1).topk(2))),
    "shifted": ("rows", lambda logits, labels: logits[:, :-1].argmax(-1) == labels[:, 1:]),
    "first 20": ("rows", lambda logits, labels: logits[:, :20].argmax(-1)),
    "until the end": ("rows", after_first_end),
    "supervised": ("rows", lambda logits, labels: logits[labels != -100].argmax(-1)),
    "centred": ("batch", lambda logits, labels: (logits - logits.mean(0)).amax(-1)),
    "trimmed": ("batch", lambda logits, labels: logits[:, : int((labels != -100).sum(1).max())].amax(-1)),
    "none": ("batch", None),
}
EVALUATED = [*random_rows(7, seed=1), {"input_ids": [5, 6], "labels": [-100, -100]}]


def assert_same_predictions(ours, stock, rows):
    actual, expected = ours.predict(rows), stock.predict(rows)
    for one, other in zip(*(tree_leaves(own[:2]) for own in (actual, expected)), strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, atol=1e-5)
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(predictions, "chunk_rows", lambda *_: 8)


@pytest.mark.parametrize(
    ("name", "architecture"), [*((name, "llama") for name in FUNCTIONS), ("top", "gemma2"), ("argmax", "gpt2")]
)
def test_predictions_are_the_stock_ones_from_as_few_logits_as_the_function_allows(tmp_path, name, architecture):
    part, function = FUNCTIONS[name]
    assert function is None or smallest_part(function, torch.zeros(VOCABULARY), labelled=True) == part
    options = {"preprocess_logits_for_metrics": function, "data_collator": padding_collator}
    stock = stock_trainer(arguments(tmp_path), model=tiny_model(architecture), **options)
    ours = packed_trainer(arguments(tmp_path), model=tiny_model(architecture), packing=Packing(budget=70), **options)
    shapes, read = [], predictions.TokenPredictions._read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictions.TokenPredictions, "_read", lambda *all: shapes.append(all[1].shape) or read(*all))
        assert_same_predictions(ours, stock, EVALUATED)
    rows, tokens = max(shape[0] for shape in shapes), max(shape[0] * shape[1] for shape in shapes)
    assert {"tokens": tokens <= 8, "rows": rows == 1, "batch": rows == 4}[part]
    assert ours.preprocess_logits_for_metrics is function


def test_a_model_that_returns_more_than_logits_gives_the_function_all_of_it(tmp_path):
    options = {"preprocess_logits_for_metrics": lambda outputs, labels: (outputs[0].argmax(-1), outputs[1][-1])}
    ours, stock = (
        make(arguments(tmp_path), model=tiny_model(output_hidden_states=True), **options)
        for make in (packed_trainer, stock_trainer)
    )
    assert_same_predictions(ours, stock, random_rows(4))


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
def test_an_encoders_predictions_are_the_stock_ones(tmp_path, head):
    rows = [{"input_ids": list(range(5, 10 + n)), "labels": [-100, 6, *[-100] * (3 + n)]} for n in range(6)]

    def collate(rows):
        batch = padding_collator(rows)
        return batch if head == "MaskedLM" else batch | {"labels": batch["attention_mask"].sum(1) % 2}

    auto = getattr(transformers, f"AutoModelFor{head}")
    options = {"data_collator": collate, "preprocess_logits_for_metrics": lambda logits, labels: logits.amax(-1)}
    ours = packed_trainer(arguments(tmp_path), model=tiny_encoder("bert", auto), packing=Packing(budget=20), **options)
    assert_same_predictions(ours, stock_trainer(arguments(tmp_path), model=tiny_encoder("bert", auto), **options), rows)


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_trls_metrics_stay_beside_your_own(tmp_path):
    options = {
        "eval_dataset": datasets.Dataset.from_list(ROWS[:7]),
        "preprocess_logits_for_metrics": FUNCTIONS["argmax"][1],
        "compute_metrics": lambda seen: {"sum": seen.predictions.sum()},
    }
    ours, stock = (
        trl_trainer("sft", tmp_path, sft=kind, options=options, per_device_eval_batch_size=4)
        for kind in (snugpack.trl.SFTTrainer, trl.SFTTrainer)
    )
    actual, expected = (own.evaluate() and own.state.log_history[-1] for own in (ours, stock))
    for name in "loss", "sum", "entropy", "mean_token_accuracy":
        assert actual[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"], rel=1e-5), name
