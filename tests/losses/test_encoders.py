import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForMaskedLM as Masked
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

import snugpack
from snugpack import Packing, SnugpackError
from snugpack.losses.choose import choose_loss
from snugpack.plan.planner import Step
from snugpack.runner import Runner, TokenPlanner
from tests.encoders import ENCODERS, UNPACKABLE, alone, sentence_pairs, tiny_encoder, tiny_tokenizer
from tests.oracle import distance, take_gradient


def masked_rows(count=12):
    rng, rows = np.random.default_rng(1), sentence_pairs(count)
    for row in rows:
        size = len(row["input_ids"])
        row["labels"] = np.where(rng.random(size) < 0.3, rng.integers(5, 40, size), -100).tolist()
    rows[1]["labels"] = [-100] * len(rows[1]["input_ids"])
    return rows


def classed_rows(count=12):
    return [{**row, "label": index % 3} for index, row in enumerate(sentence_pairs(count))]


def planner_of(model, **packing):
    planner = TokenPlanner(choose_loss(model), Packing(**packing))
    planner.read_inputs_of(model)
    planner.fit(model)
    return planner


def packed_step(model, rows, budget=70, processes=1, **packing):
    planner = planner_of(model, **packing)
    total, samples = 0, planner.parse(rows)
    for process in range(processes):
        work = planner.plan(Step(samples=samples, budget=budget, process=process, processes=processes))
        passes = [*work.passes, planner.filler(20, 9)]
        total += Runner(model, planner).run(passes, "step").loss.item()
    return total, take_gradient(model), planner.layout.name == "padded"


def assert_same_step(model, rows, loss, *, padded=False, **options):
    loss.backward()
    expected = take_gradient(model)
    actual_loss, gradient, was_padded = packed_step(model, rows, **options)
    assert was_padded == padded
    assert actual_loss == pytest.approx(loss.item(), rel=1e-5)
    assert distance(gradient, expected) < 2e-5


def masked_losses(model, rows):
    losses = []
    for row in rows:
        labels = torch.tensor(row["labels"])
        each = torch.nn.functional.cross_entropy(alone(model, row).logits[0], labels, reduction="none")
        losses.append(each[labels != -100])
    return losses


def mean_loss(model, rows):
    return torch.stack([alone(model, row, labels=torch.tensor([row["label"]])).loss for row in rows]).mean()


@pytest.mark.parametrize("name", [*ENCODERS, "mpnet"])
def test_masked_lm_step_equals_the_stock_model_on_each_sample(name):
    model, rows = tiny_encoder(name, Masked), masked_rows()
    assert_same_step(model, rows, torch.cat(masked_losses(model, rows)).mean(), padded=name == "mpnet")


@pytest.mark.parametrize("name", [*ENCODERS, *UNPACKABLE])
def test_classification_step_equals_the_stock_model_on_each_sample(name):
    model, rows = tiny_encoder(name, Classifier, num_labels=3), classed_rows()
    assert_same_step(model, rows, mean_loss(model, rows), padded=name in UNPACKABLE)


@pytest.mark.parametrize("options", [{"mode": "off"}, {"mode": "tree"}, {"processes": 3}, {"budget": 1000}])
def test_the_step_is_the_same_however_it_is_cut(options):
    padded = options.get("mode") == "off"
    model, rows = tiny_encoder("roberta", Masked), masked_rows()
    assert_same_step(model, rows, torch.cat(masked_losses(model, rows)).mean(), padded=padded, **options)
    model, rows = tiny_encoder("bert", Classifier, num_labels=3), classed_rows()
    assert_same_step(model, rows, mean_loss(model, rows), padded=padded, **options)


def test_masked_samples_can_weigh_the_same():
    model, rows = tiny_encoder("bert", Masked), masked_rows()
    loss = torch.stack([losses.mean() for losses in masked_losses(model, rows) if len(losses)]).mean()
    assert_same_step(model, rows, loss, weighting="sample")


@pytest.mark.parametrize("classes", [1, 3])
def test_regression_and_multi_label_losses_are_the_models_own(classes):
    model, rng = tiny_encoder("distilbert", Classifier, num_labels=classes), np.random.default_rng(0)
    rows = [{**row, "label": rng.random(classes).squeeze().tolist()} for row in sentence_pairs(12)]
    assert_same_step(model, rows, mean_loss(model, rows))


def test_a_label_of_minus_100_is_left_out_of_the_mean():
    model, rows = tiny_encoder("bert", Classifier, num_labels=3), classed_rows()
    for row in rows[:7]:
        row["label"] = -100
    assert_same_step(model, rows, mean_loss(model, rows[7:]), budget=30)


def test_lora_and_gradient_checkpointing_keep_the_step():
    model = tiny_encoder("bert", Classifier, num_labels=3)
    model.gradient_checkpointing_enable()
    config = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
    model, rows = get_peft_model(model, config).train(), classed_rows()
    assert_same_step(model, rows, mean_loss(model, rows))


def arguments(folder, **changes):
    fields = {"per_device_train_batch_size": 8, "max_steps": 5, "learning_rate": 1e-2, "logging_steps": 1}
    fields |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True, "optim": "sgd"}
    return transformers.TrainingArguments(folder, **{**fields, **changes})


def history(trainer):
    trainer.train()
    return [entry[name] for entry in trainer.state.log_history[:-1] for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("seed", [None, 3])
def test_trainer_repeats_the_stock_run_with_its_masking_collator(tmp_path, seed):
    rows = Dataset.from_list([{**row, "text": "left over"} for row in sentence_pairs(20)])
    stock, ours = (
        history(
            kind(
                tiny_encoder("bert", Masked),
                arguments(tmp_path),
                DataCollatorForLanguageModeling(tiny_tokenizer(), mlm_probability=0.3, seed=seed),
                rows,
            )
        )
        for kind in (transformers.Trainer, snugpack.Trainer)
    )
    assert ours == pytest.approx(stock, rel=1e-4)


@pytest.mark.parametrize("collated", [False, True])
def test_trainer_repeats_the_stock_classification_run_and_predicts_in_input_order(tmp_path, collated):
    rows, tokenizer = Dataset.from_list([{**row, "text": "left over"} for row in classed_rows(24)]), tiny_tokenizer()
    common = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer}
    stock = transformers.Trainer(tiny_encoder("bert", Classifier, num_labels=3), arguments(tmp_path), **common)
    ours = snugpack.Trainer(
        tiny_encoder("bert", Classifier, num_labels=3),
        arguments(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2),
        data_collator=DataCollatorWithPadding(tokenizer) if collated else None,
        packing=Packing(budget=60),
        **common,
    )
    assert history(ours) == pytest.approx(history(stock), rel=1e-4)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    unlabelled = rows.remove_columns("label")
    np.testing.assert_allclose(ours.predict(unlabelled).predictions, stock.predict(unlabelled).predictions, atol=1e-4)


def test_trainer_takes_a_plain_list_whose_labels_are_classes(tmp_path):
    model, rows = tiny_encoder("distilbert", Classifier, num_labels=3), classed_rows(8)
    expected = mean_loss(model, rows).item()
    listed = [{"input_ids": row["input_ids"], "labels": row["label"]} for row in rows]
    trainer = snugpack.Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=listed)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ENCODERS)
def test_packed_logits_come_in_input_order_and_leave_the_model_as_stock(name):
    model, rows = tiny_encoder(name, Classifier, num_labels=3), classed_rows(15)
    planner = planner_of(model)
    outputs = Runner(model, planner).run(planner.plan(Step(samples=planner.parse(rows), budget=50)).passes).outputs
    logits = torch.stack([outputs[number] for number in range(len(rows))])
    torch.testing.assert_close(logits, torch.cat([alone(model, row).logits for row in rows]), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("auto", "row", "message"),
    [
        (Masked, {"input_ids": [0, 5]}, "DataCollatorForLanguageModeling"),
        (Masked, {"input_ids": [0, 5], "labels": [5]}, "one for each token"),
        (Classifier, {"input_ids": [0, 5]}, "no label"),
        (Classifier, {"input_ids": [0, 5], "label": 2}, "label 2, but the model's classes are 0 to 1"),
        (Classifier, {"input_ids": [0, 5], "label": "good"}, "must be numbers"),
        (Classifier, {"input_ids": [0, 500], "label": 0}, "outside the model's vocabulary"),
        (Classifier, {"input_ids": [], "label": 0}, "no tokens"),
        (Classifier, {"input_ids": [0, 5], "position_ids": [3, 4], "label": 0}, "position_ids"),
    ],
)
def test_a_row_that_cannot_be_trained_is_refused(auto, row, message):
    with pytest.raises(SnugpackError, match=message):
        packed_step(tiny_encoder("bert", auto), [row])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ENCODERS)
def test_the_step_on_a_gpu_equals_that_on_the_cpu(name):
    for auto, rows in (Masked, masked_rows()), (Classifier, classed_rows()):
        model = tiny_encoder(name, auto, num_labels=3)
        loss, gradient, _ = packed_step(model, rows)
        gpu_loss, gpu_gradient, padded = packed_step(model.cuda(), rows)
        assert not padded
        assert gpu_loss == pytest.approx(loss, rel=1e-4)
        assert distance(gpu_gradient.cpu(), gradient) < 1e-3
