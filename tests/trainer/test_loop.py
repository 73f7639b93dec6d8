import os
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
import transformers

from snugpack import Packing, SnugpackError
from snugpack.runner import TokenPlanner
from tests.oracle import random_rows, tiny_model
from tests.trainer.runs import (
    arguments,
    assert_same_history,
    history,
    packed_trainer,
    padding_collator,
    stock_trainer,
    trained,
)


@pytest.fixture
def steps(monkeypatch):
    """The token tuples of each step that is planned."""
    seen, plan = [], TokenPlanner.plan

    def spy(self, step):
        seen.append([tuple(sample.paths[0].tokens.tolist()) for sample in step.samples])
        return plan(self, step)

    monkeypatch.setattr(TokenPlanner, "plan", spy)
    return seen


@pytest.mark.parametrize("packing", [Packing(), Packing(mode="flat", budget=40), Packing(mode="off")])
def test_losses_norms_and_evaluation_equal_the_stock_trainers(tmp_path, packing):
    options = {"eval_dataset": random_rows(10, seed=1)}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    expected = trained(stock_trainer(arguments(tmp_path, **settings), **options))
    assert_same_history(trained(packed_trainer(arguments(tmp_path, **settings), packing=packing, **options)), expected)


def test_every_step_holds_the_stock_trainers_samples(tmp_path, steps):
    batches = []

    def recording(rows):
        batches.append([tuple(row["input_ids"]) for row in rows])
        return padding_collator(rows)

    stock_trainer(arguments(tmp_path), data_collator=recording).train()
    packed_trainer(arguments(tmp_path)).train()
    assert [len(step) for step in steps] == [9, 9, 4] * 2
    assert [row for step in steps for row in step] == [row for batch in batches for row in batch]


def test_callbacks_and_token_counts_are_the_stock_ones(tmp_path):
    class Events(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []
            for name in "on_step_begin", "on_substep_end", "on_step_end", "on_epoch_end":
                setattr(self, name, lambda args, state, control, name=name, **_: self.seen.append((name, state.epoch)))

    results = []
    for make in stock_trainer, packed_trainer:
        events = Events()
        trainer = make(arguments(tmp_path, include_num_input_tokens_seen="non_padding"), callbacks=[events])
        trainer.train()
        results.append((events.seen, trainer.state.num_input_tokens_seen))
    assert results[0] == results[1]


def test_a_users_collator_makes_the_labels_and_its_padding_comes_off(tmp_path):
    def labelling(rows):
        return padding_collator([{**row, "labels": [-100, -100, *row["input_ids"][2:]]} for row in rows])

    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"], "note": "text"} for row in random_rows(22)])
    options = {"train_dataset": rows, "data_collator": labelling}
    expected = trained(stock_trainer(arguments(tmp_path), **options))
    assert_same_history(trained(packed_trainer(arguments(tmp_path), **options)), expected)


@pytest.mark.parametrize("form", ["padded rows", "flattening collator", "workers", "checkpointing", "compiled"])
def test_other_ways_to_set_up_a_run_change_nothing(tmp_path, form):
    expected = trained(stock_trainer(arguments(tmp_path)))
    batch = padding_collator(random_rows(22))
    settings, options = {
        "padded rows": ({}, {"train_dataset": [{name: batch[name][i] for name in batch} for i in range(22)]}),
        "flattening collator": ({}, {"data_collator": transformers.DataCollatorWithFlattening()}),
        "workers": ({"dataloader_num_workers": 1}, {}),
        "checkpointing": ({"gradient_checkpointing": True}, {"packing": Packing(budget=99)}),
        "compiled": ({"torch_compile": True, "torch_compile_backend": "aot_eager"}, {}),
    }[form]
    torch._dynamo.utils.counters.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", dict(os.environ))  # torch_compile leaves variables behind
        assert_same_history(trained(packed_trainer(arguments(tmp_path, **settings), **options)), expected)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert 0 < graphs < 20 if form == "compiled" else graphs == 0


@pytest.mark.parametrize("order", ["trainer", "grouped"])
def test_a_users_collator_never_sees_unused_columns(tmp_path, order):
    seen = set()
    rows = datasets.Dataset.from_list([{**row, "text": "left over"} for row in random_rows(5)])
    options = {"train_dataset": rows, "data_collator": lambda rows: seen.update(*rows) or padding_collator(rows)}
    packed_trainer(arguments(tmp_path), packing=Packing(order=order), **options).train()
    assert seen == {"input_ids", "labels"}


def test_a_stream_gives_the_stock_run(tmp_path):
    stream = datasets.Dataset.from_list(random_rows(22)).to_iterable_dataset()
    expected = trained(stock_trainer(arguments(tmp_path, max_steps=5), train_dataset=stream))
    assert_same_history(trained(packed_trainer(arguments(tmp_path, max_steps=5), train_dataset=stream)), expected)


def test_packs_are_split_although_unused_columns_are_removed(tmp_path, steps):
    packs = datasets.Dataset.from_list([{"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [2, 3]}])
    trainer = packed_trainer(arguments(tmp_path, num_train_epochs=1), train_dataset=packs)
    trainer.train()
    assert steps == [[(5, 6), (7, 8, 9)]]
    assert next(iter(trainer.get_test_dataloader(packs)))["input_ids"].tolist() == [[5, 6, 0], [7, 8, 9]]


def test_grouped_steps_hold_each_sample_once_an_epoch_and_differ_between_epochs(tmp_path, steps):
    trainer = packed_trainer(arguments(tmp_path), packing=Packing(order="grouped"))
    trainer.train()
    rows = Counter(tuple(row["input_ids"]) for row in random_rows(22))
    assert [len(step) for step in steps] == [9, 9, 4] * 2
    assert all(Counter(row for step in epoch for row in step) == rows for epoch in (steps[:3], steps[3:]))
    assert steps[:3] != steps[3:]
    assert trainer.state.epoch == 2


def test_metrics_and_predictions_get_the_stock_logits(tmp_path):
    options = {"eval_dataset": random_rows(6, seed=1), "compute_metrics": lambda p: {"width": p.predictions.shape[1]}}
    stock, ours = stock_trainer(arguments(tmp_path), **options), packed_trainer(arguments(tmp_path), **options)
    expected, actual = stock.evaluate(), ours.evaluate()
    assert (actual["eval_width"], actual["eval_loss"]) == pytest.approx((expected["eval_width"], expected["eval_loss"]))
    np.testing.assert_allclose(*(t.predict(random_rows(5)).predictions for t in (ours, stock)), atol=1e-5)


def test_an_evaluation_batch_without_supervised_tokens_does_not_count_as_zero(tmp_path):
    rows = [*random_rows(4), {"input_ids": [5, 6], "labels": [-100, -100]}]
    expected = stock_trainer(arguments(tmp_path)).evaluate(rows)["eval_loss"]
    assert packed_trainer(arguments(tmp_path)).evaluate(rows)["eval_loss"] == pytest.approx(expected, nan_ok=True)


def test_the_trained_model_saves_and_generates_as_stock(tmp_path):
    trainer = packed_trainer(arguments(tmp_path), model=tiny_model(attention="sdpa"))
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    prompt = torch.tensor([[5, 6, 7]])
    assert trainer.model.config._attn_implementation == "sdpa"
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6) for model in (trainer.model, loaded)))
    assert all(0 < value < 1 for _, _, value in history(trainer, ["work_saved"]))


def test_several_gpus_without_a_launcher_use_one_and_keep_the_step(tmp_path, steps, caplog):
    args = arguments(tmp_path, num_train_epochs=1)
    args._n_gpu = 2
    packed_trainer(args).train()
    assert [len(step) for step in steps] == [18, 4]
    assert "one of 2 GPUs" in caplog.text


@pytest.mark.parametrize(
    ("settings", "options", "name"),
    [
        ({"label_smoothing_factor": 0.1}, {"packing": Packing(weighting="sample")}, "packing.weighting=sample"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"optim": "lomo"}, {}, "optim=lomo"),
        ({}, {"compute_loss_func": print, "packing": Packing(order="grouped")}, "compute_loss_func.*order=grouped"),
    ],
)
def test_options_that_passes_cannot_reproduce_are_refused_by_name(tmp_path, settings, options, name):
    with pytest.raises(SnugpackError, match=name):
        packed_trainer(arguments(tmp_path, **settings), **options)


def test_a_sample_over_the_budget_stops_the_run_before_its_first_step(tmp_path, steps):
    rows = [*random_rows(30), {"input_ids": [5] * 60}]
    with pytest.raises(SnugpackError, match=r"row 30 of the data set: 60 tokens, over packing\.budget=50"):
        packed_trainer(arguments(tmp_path), train_dataset=rows, packing=Packing(budget=50)).train()
    assert not steps
