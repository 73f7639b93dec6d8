"""Swapping the stock trainer for ours gives the same run, or a refusal that names the cause."""

import datasets
import pytest
import torch
import transformers
import trl
from torch.utils.data import DataLoader

import snugpack
from snugpack import Packing, SnugpackError
from tests.encoders import sentence_pairs, tiny_encoder, tiny_tokenizer
from tests.oracle import distance, random_rows, stock_step, take_gradient, tiny_model
from tests.packed.trl_runs import config
from tests.trainer.runs import (
    arguments,
    assert_same_history,
    history,
    packed_trainer,
    padding_collator,
    stock_trainer,
    trained,
)
from tests.words import figures, logged, write_rows

ROUTED = "goes through snugpack.packed"
EVALUATING = {"eval_strategy": "epoch", "num_train_epochs": 1}


def assert_same_run(tmp_path, model=tiny_model, settings=None, ours=None, **options):
    options["eval_dataset"] = random_rows(6, 1)
    args = {**EVALUATING, **(settings or {})}
    expected = trained(stock_trainer(arguments(tmp_path, **args), model=model(), **options))
    trainer = packed_trainer(arguments(tmp_path, **args), model=model(), **{**options, **(ours or {})})
    assert_same_history(trained(trainer), expected)
    return trainer


def squared(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"label_smoothing_factor": 0.1}, {}), ({"neftune_noise_alpha": 5}, {}), ({}, {"compute_loss_func": squared})],
    ids=["label smoothing", "NEFTune", "compute_loss_func"],
)
def test_a_loss_on_padded_batches_goes_through_packed_and_says_so(tmp_path, settings, options, caplog):
    trainer = assert_same_run(tmp_path, settings=settings, **options)
    assert [next(iter(settings | options)) in message for message in caplog.messages if ROUTED in message] == [True]
    assert all(0 < saved < 1 for _, _, saved in history(trainer, ["work_saved"]))
    assert "forward" not in vars(trainer.model.model)


def test_the_command_smooths_labels_too(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    expected = trained(stock_trainer(arguments(tmp_path, label_smoothing_factor=0.1, gradient_accumulation_steps=1)))
    settings = (
        "per_device_train_batch_size=3 num_train_epochs=2 learning_rate=1e-3 use_cpu=1 label_smoothing_factor=0.1"
    )
    data = f"data.train={write_rows(tmp_path / 'a.jsonl', random_rows(22))}"
    words = [f"training.{word}" for word in (*settings.split(), f"output_dir={tmp_path / 'out'}")]
    assert figures("train", f"model.name={tmp_path / 'base'}", data, *words)["work_saved"] > 0
    assert logged(tmp_path / "out") == pytest.approx([x for _, name, x in expected if name == "loss"], rel=1e-4)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights = inputs.pop("weight")
        return super().compute_loss(model, inputs, False, num_items_in_batch) * weights.mean()


class OwnInputs:
    def _prepare_inputs(self, inputs):
        inputs["labels"][:, ::2] = -100
        return super()._prepare_inputs(inputs)


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, {**inputs, "labels": inputs["labels"].clamp(max=50)}, num_items_in_batch)


class OwnLoader:
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset[::-1], batch_size=2, collate_fn=self.data_collator)


@pytest.mark.parametrize("own", [OwnLoss, OwnInputs, OwnStep, OwnLoader])
def test_an_overridden_method_is_honoured(tmp_path, own, caplog):
    def weighing(rows):
        weights = {"weight": torch.tensor([row["weight"] for row in rows])} if own is OwnLoss else {}
        return padding_collator(rows) | weights

    rows = [row | ({"weight": n / 10} if own is OwnLoss else {}) for n, row in enumerate(random_rows(22))]
    stock, ours = (
        type("Own", (own, kind), {})(tiny_model(), arguments(tmp_path, remove_unused_columns=False), collator, rows)
        for kind, collator in [(transformers.Trainer, weighing), (snugpack.Trainer, None)]
    )
    expected = trained(stock)
    assert_same_history(trained(ours), expected)
    assert (ROUTED in caplog.text) == (own is not OwnLoader)


def test_in_whole_steps_prepared_inputs_are_honoured_unless_they_change_the_count_of_labels(tmp_path, caplog):
    class OtherTokens:
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs({**inputs, "input_ids": inputs["input_ids"].clamp(max=50)})

    def run(own, kind, **options):
        kind = type("Own", (own, kind), {})
        return trained(kind(tiny_model(), arguments(tmp_path), padding_collator, random_rows(22), **options))

    expected = run(OtherTokens, transformers.Trainer)
    assert_same_history(run(OtherTokens, snugpack.Trainer, packing=Packing(budget=50)), expected)
    assert ROUTED not in caplog.text
    with pytest.raises(SnugpackError, match="_prepare_inputs changes which tokens"):
        run(OwnInputs, snugpack.Trainer, packing=Packing(budget=50))


def test_a_wrapper_of_your_own_and_rows_that_only_the_collator_can_read(tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model()

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": self.inner(input_ids, attention_mask, labels=labels, use_cache=False).loss}

    assert_same_run(tmp_path, Wrapper)
    rows = [(row["input_ids"], row["labels"]) for row in random_rows(22)]
    trainer = packed_trainer(
        arguments(tmp_path),
        train_dataset=rows,
        data_collator=lambda rows: padding_collator([{"input_ids": a, "labels": b} for a, b in rows]),
    )
    assert_same_history(trained(trainer), trained(stock_trainer(arguments(tmp_path))))


def test_a_stock_loss_that_depends_on_accumulation_is_said(tmp_path, caplog):
    for accepts in True, False:
        model = tiny_model()
        model.accepts_loss_kwargs = accepts
        packed_trainer(arguments(tmp_path, max_steps=1), model=model).train()
        assert ("depends on gradient_accumulation_steps" in caplog.text) != accepts


def test_training_step_takes_a_padded_batch_of_your_own(tmp_path):
    trainer, batch = packed_trainer(arguments(tmp_path)), padding_collator(random_rows(3))
    trainer.current_gradient_accumulation_steps = 1
    assert trainer.training_step(trainer.model, batch) == trainer.model(**batch).loss


def test_columns_that_cannot_be_stacked_need_no_collator(tmp_path):
    rows = [
        row | {"messages": [{"role": "user"}] * n} | ({"odd": 1} if n % 2 else {})
        for n, row in enumerate(random_rows(22))
    ]
    expected = trained(stock_trainer(arguments(tmp_path)))
    assert_same_history(
        trained(packed_trainer(arguments(tmp_path, remove_unused_columns=False), train_dataset=rows)), expected
    )


def test_a_collator_set_after_construction_is_used(tmp_path):
    def labelling(rows):
        return padding_collator([{**row, "labels": row["input_ids"]} for row in rows])

    expected, trainer = (
        trained(stock_trainer(arguments(tmp_path), data_collator=labelling)),
        packed_trainer(arguments(tmp_path)),
    )
    trainer.data_collator = labelling
    assert_same_history(trained(trainer), expected)


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks", "label_ids"])
def test_a_column_gives_the_same_labels_from_python_and_from_a_file(tmp_path, column):
    rows = [
        {"input_ids": row["input_ids"], column: [x if column == "label_ids" else int(x >= 0) for x in row["labels"]]}
        for row in random_rows(22)
    ]
    assert_same_run(tmp_path, ours={"train_dataset": datasets.Dataset.from_list(rows)})
    model = tiny_model()
    assert snugpack.backward(model, rows).item() == pytest.approx(stock_step(model, random_rows(22))[0], rel=1e-5)
    model.save_pretrained(tmp_path / "base")
    plan = figures("plan", f"model.name={tmp_path / 'base'}", f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}")
    assert plan["supervised_tokens"] == sum(label >= 0 for row in random_rows(22) for label in row["labels"])


@pytest.mark.parametrize("setting", [{"max_length": 20}, {"loss_type": "dft"}, {"packing": True}], ids=str)
def test_what_only_trl_reads_is_refused_by_name(tmp_path, setting):
    with pytest.raises(SnugpackError, match=f"SFTConfig's {next(iter(setting))}=.*snugpack.trl.SFTTrainer"):
        packed_trainer(config(trl.SFTConfig, tmp_path, **setting)).train()


def test_a_trl_config_that_changes_nothing_is_taken(tmp_path):
    expected = trained(stock_trainer(config(trl.SFTConfig, tmp_path)))
    assert_same_history(trained(packed_trainer(config(trl.SFTConfig, tmp_path))), expected)


def hooked(kind):
    model = tiny_model()
    if kind == "forward":
        model.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    else:
        model.lm_head.register_full_backward_pre_hook(lambda module, grads: (grads[0].clamp(-1e-3, 1e-3),))
    return model


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_hooks_on_the_head_see_what_they_always_saw(tmp_path, kind):
    assert_same_run(tmp_path, lambda: hooked(kind))


def test_a_hook_added_between_two_steps_of_your_own_loop_is_honoured():
    model, rows = tiny_model(), random_rows(6)
    snugpack.backward(model, rows)
    model.zero_grad()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    loss, gradient = stock_step(model, rows)
    assert snugpack.backward(model, rows).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4


OWN_TERMS = {
    "jetmoe": {"output_router_logits": True, "aux_loss_coef": 0.3, "kv_channels": 8, "num_local_experts": 4},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.3},
    "bamba": {"z_loss_coefficient": 1e-4, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
}


@pytest.mark.parametrize("name", OWN_TERMS)
def test_a_models_own_loss_terms_are_honoured(tmp_path, name, caplog):
    assert_same_run(tmp_path, lambda: tiny_model(name, **OWN_TERMS[name]))
    assert ROUTED in caplog.text


def test_with_a_budget_steps_stay_whole_and_the_difference_is_said(tmp_path, caplog):
    model = tiny_model("jetmoe", **OWN_TERMS["jetmoe"])
    expected = model(**padding_collator(random_rows(3))).loss.item()
    options = {"model": model, "train_dataset": random_rows(3), "packing": Packing(budget=99)}
    assert packed_trainer(arguments(tmp_path, max_steps=1), **options).train().training_loss == pytest.approx(expected)
    assert "balancing loss" in caplog.text and ROUTED not in caplog.text


def test_gpt2_counts_first_labels_as_the_stock_trainer_does(tmp_path):
    rows = [{**row, "labels": row["input_ids"]} for row in random_rows(22)]
    assert_same_run(tmp_path, lambda: tiny_model("gpt2"), train_dataset=rows)


def test_a_model_with_another_head_goes_through_packed(tmp_path):
    rows = [{**row, "labels": [token % 2 for token in row["input_ids"]]} for row in sentence_pairs(22)]
    collator = transformers.DataCollatorForTokenClassification(tiny_tokenizer())
    expected, actual = (
        trained(
            kind(tiny_encoder("bert", transformers.AutoModelForTokenClassification), arguments(tmp_path), own, rows)
        )
        for kind, own in [(transformers.Trainer, collator), (snugpack.Trainer, None)]
    )
    assert_same_history(actual, expected)


def test_each_run_has_its_own_notices(tmp_path, caplog):
    for _ in range(2):
        packed_trainer(arguments(tmp_path, max_steps=2), model=tiny_model("bart")).train()
    assert caplog.text.count("keeps the stock loop") == 2
