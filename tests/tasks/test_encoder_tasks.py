import json
import pickle

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM as Masked
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import LlamaConfig, pipeline
from typer.testing import CliRunner

from snugpack import SnugpackError
from snugpack.cli import app
from snugpack.plan.planner import Step
from snugpack.recipe import read_recipe
from snugpack.tasks.base import find_task
from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.words import figures, write_rows

NAMES = {"good": "Liked", "bad": "disliked", "fine": "neutral"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(name, auto=Masked, **changes):
        folder = tmp_path_factory.mktemp(name)
        tiny_encoder(name, auto, spread=0.0, **changes).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return f"model.name={folder}"

    return save


@pytest.fixture(scope="module")
def bert(saved):
    return saved("bert")


@pytest.fixture(autouse=True)
def reviews(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), []
    for index in range(60):
        word = list(NAMES)[index % 3]
        filling = " ".join(f"w{n}" for n in rng.integers(0, 3, rng.integers(1, 9)))
        rows.append({"text": f"{word} {word} {filling}", "label": NAMES[word]})
    write("reviews.jsonl", rows)
    return rows


def write(name, rows):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def invoke(command, *words):
    return CliRunner().invoke(app, [command, "data.train=reviews.jsonl", *words, "--json"], catch_exceptions=False)


def figures_of(command, *words):
    result = invoke(command, *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def task_of(task, *words):
    recipe = read_recipe([f"task={task}", "data.train=reviews.jsonl", *words])
    return find_task(recipe)


@pytest.mark.parametrize(
    ("name", "lora"), [("bert", True), ("distilbert", True), ("roberta", False), ("modernbert", False)]
)
def test_a_classifier_learns_and_its_predictions_are_the_saved_models_in_file_order(saved, reviews, name, lora):
    words = ["task=classify", saved(name), "data.eval_share=0.3", "training.max_steps=30", "packing.budget=64"]
    words += ["training.learning_rate=1e-2", *["model.lora.rank=8", "model.lora.merge=true"] * lora]
    figures = figures_of("train", *words)
    assert figures["packed"]
    assert figures["classes"] == ["disliked", "Liked", "neutral"]
    assert figures["eval_loss"] < 0.8 * figures["eval_loss_before"]
    with open(figures["predictions"]) as file:
        entries = [json.loads(line) for line in file]
    assert len(entries) == 18
    assert [entry["row"] for entry in entries] == sorted(entry["row"] for entry in entries)
    stock = pipeline("text-classification", figures["merged" if lora else "output_dir"], device="cpu")
    for entry in entries:
        row = reviews[entry["row"] - 1]
        (answer,) = stock(row["text"])
        assert (entry["label"], entry["prediction"]) == (row["label"], answer["label"])
        assert entry["probability"] == pytest.approx(answer["score"], abs=1e-4)
    assert figures["eval_accuracy"] == np.mean([entry["label"] == entry["prediction"] for entry in entries])


def test_regression_reports_the_mean_squared_error_of_its_predictions(bert, reviews):
    write("reviews.jsonl", [{**row, "label": index % 3 / 2} for index, row in enumerate(reviews[:16])])
    words = ["task=classify", bert, "model.config.problem_type=regression", "data.eval=reviews.jsonl"]
    figures = figures_of("train", *words, "training.max_steps=2")
    with open(figures["predictions"]) as file:
        errors = [entry["label"] - entry["prediction"] for entry in map(json.loads, file)]
    assert figures["eval_loss"] == pytest.approx(np.mean(np.square(errors)), rel=1e-4)


def test_masked_lm_learns_and_gives_the_same_weights_packed_padded_and_resumed(bert):
    words = ["task=mlm", bert, "data.eval_share=0.2", "training.learning_rate=0.3", "training.optim=sgd"]
    words += ["training.num_train_epochs=2", "training.save_steps=8"]
    packed = figures_of("train", *words, "training.output_dir=packed", "packing.budget=40")
    assert packed["packed"]
    assert packed["eval_loss"] < 0.8 * packed["eval_loss_before"]
    expected = load_file("packed/model.safetensors")
    accumulated = ["training.per_device_train_batch_size=2", "training.gradient_accumulation_steps=4"]
    figures_of("train", *words, *accumulated, "training.output_dir=padded", "packing.mode=off")
    torch.testing.assert_close(load_file("padded/model.safetensors"), expected, atol=1e-5, rtol=1e-4)
    figures_of("train", *words, "training.resume_from_checkpoint=packed/checkpoint-8", "packing.budget=40")
    torch.testing.assert_close(load_file("packed/model.safetensors"), expected, atol=0, rtol=0)


def test_a_lora_on_random_weights_merges_into_a_stock_masked_lm(bert):
    words = ["model.init=random", "model.lora.rank=4", "model.lora.merge=true", "training.max_steps=2"]
    figures = figures_of("train", "task=mlm", bert, *words, "training.learning_rate=0.1")
    merged, base = (Masked.from_pretrained(f"{figures['output_dir']}/{name}").bert for name in ("merged", "base"))
    assert torch.equal(merged.embeddings.word_embeddings.weight, base.embeddings.word_embeddings.weight)
    assert not torch.equal(merged.encoder.layer[0].output.dense.weight, base.encoder.layer[0].output.dense.weight)


def test_plan_shows_a_masked_sample_with_its_spaces(bert, reviews):
    shown = CliRunner().invoke(app, ["plan", "task=mlm", bert, "data.train=reviews.jsonl"]).stdout.splitlines()[1]
    assert "⟦" in shown
    assert shown.replace("⟦", "").replace("⟧", "").strip() == f"[CLS] {reviews[0]['text']} [SEP]"


def test_a_rows_masks_change_with_the_epoch_but_not_with_its_step_or_in_evaluation(bert):
    made = task_of("mlm", bert, "mlm.probability=0.5")

    def masks(indices, **step):
        samples = made.planner.parse([made.data.train[index] for index in indices])
        (one,) = made.planner.plan(Step(samples=samples, budget=4096, **step)).passes
        return {sample.extras["number"]: sample.paths[0].tokens.tolist() for sample in one.samples}

    everything = masks(range(60))
    assert masks([41, 7]) == {row: everything[row] for row in (41, 7)}
    assert masks(range(60), epoch=1) != everything
    assert masks(range(60), epoch=1, training=False) == masks(range(60), epoch=2, training=False)


@pytest.mark.parametrize("task", ["mlm", "classify"])
def test_plan_counts_the_tokens_that_the_tokenizer_makes(bert, reviews, task, tmp_path):
    figures = figures_of("plan", f"task={task}", bert, "--report", "plan.html")
    tokens = sum(len(row["text"].split()) + 2 for row in reviews)
    assert (figures["samples"], figures["tokens"], figures["steps"]) == (60, tokens, 8)
    assert figures["computed_tokens"]["off"] > figures["computed_tokens"]["flat"] == tokens
    assert 60 <= figures["supervised_tokens"] < tokens / 4
    assert "good" in (tmp_path / "plan.html").read_text()


def test_pairs_tokens_and_spreadsheets_are_read_as_the_same_samples(bert, tmp_path):
    write("pairs.jsonl", [{"a": "good", "b": "film w1", "y": 10}, {"a": "bad", "b": "w2", "y": 9}])
    (tmp_path / "pairs.csv").write_text("\ufeffSentence1;Sentence2;Label\ngood;film w1;10.0\n\nbad;w2; 9\n")
    expected = [tiny_tokenizer()(*pair) for pair in [("good", "film w1"), ("bad", "w2")]]
    write("ids.jsonl", [{**row, "label": label} for row, label in zip(expected, ["10", "9"], strict=True)])
    named = ["data.train=pairs.jsonl", "data.columns.prompt=a", "data.columns.completion=b", "data.columns.label=y"]
    for words in named, ["data.train=pairs.csv"], ["data.train=ids.jsonl"]:
        made = task_of("classify", bert, *words)
        assert made.model.config.id2label == {0: "9", 1: "10"}
        rows = pickle.loads(pickle.dumps(made.data.train))  # as a loader's worker gets them
        for index, row in enumerate(expected):
            (path,) = rows.paths(index)
            assert path.tokens.tolist() == row["input_ids"]
            assert path.columns["token_type_ids"].tolist() == row["token_type_ids"]
            assert rows.extras["label"][index] == 1 - index


@pytest.mark.parametrize(
    ("action", "expected"),
    [("drop", []), ("truncate", ["w0 w1 w2"]), ("split", ["w0 w1 w2", "w3 w4 w5", "w6"])],
)
def test_a_long_text_keeps_its_special_tokens_however_it_is_cut(bert, action, expected, caplog):
    write("reviews.jsonl", [{"text": "good"}, {"text": "w0 w1 w2 w3 w4 w5 w6"}])
    made = task_of("mlm", bert, "data.max_length=5", f"data.too_long={action}")
    texts = [made.tokenizer.decode(made.data.train[index]["input_ids"]) for index in range(len(made.data.train))]
    assert texts == [f"[CLS] {text} [SEP]" for text in ["good", *expected]]
    assert "1 samples are over data.max_length=5" in caplog.text


def test_a_huge_text_is_counted_in_pieces_and_only_its_start_is_truncated(bert, caplog):
    write("reviews.jsonl", [{"text": "good"}, {"text": "w0 w1 w2 " * 30_000}])
    made = task_of("mlm", bert, "data.max_length=5", "data.too_long=truncate")
    assert made.tokenizer.decode(made.data.train[1]["input_ids"]) == "[CLS] w0 w1 w2 [SEP]"
    assert "removes 89,997 of 90,005 tokens" in caplog.text
    assert "row 2: more than" in invoke("plan", "task=mlm", bert).stderr


def test_the_longest_sample_that_roberta_takes_trains_and_a_longer_one_is_refused(saved):
    words = ["task=mlm", saved("roberta"), "training.max_steps=1"]
    write("reviews.jsonl", [{"text": "film " * 60}])
    assert figures_of("train", *words)["steps"] == 1
    write("reviews.jsonl", [{"text": "film " * 61}])
    assert "row 1: 63 tokens, over data.max_length=62" in invoke("train", *words).stderr


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ([0, -1, 1, 2], ["0", "1", "2"]),
        (["no", -1, "yes"], ["no", "yes"]),
        ([0, -1, 1, -1], ["0", "-1", "1", "-1"]),
        ([2, -1, -2], ["2", "-1", "-2"]),
    ],
)
def test_the_label_minus_one_is_a_class_only_on_a_scale(bert, caplog, labels, kept):
    write("reviews.jsonl", [{"text": "film", "label": label} for label in labels])
    made = task_of("classify", bert, "data.eval=reviews.jsonl")
    assert sorted(made.model.config.id2label.values()) == sorted(set(kept))
    for rows in made.data.train, made.data.held[""]:
        assert [made.model.config.id2label[label] for label in rows.extras["label"]] == kept
    assert ("skipped 1 rows with the label -1" in caplog.text) == ("-1" not in kept)


def test_minus_one_in_a_class_label_column_is_never_a_class(bert):
    kinds = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    datasets.Dataset.from_dict({"text": ["film"] * 3, "label": [0, -1, 1]}, kinds).to_parquet("rows.parquet")
    assert task_of("classify", bert, "data.train=rows.parquet").model.config.id2label == {0: "0", 1: "1"}


@pytest.mark.parametrize(("task", "unused"), [("classify", "shop"), ("mlm", "label, shop")])
def test_unused_columns_are_reported_and_all_bad_rows_are_listed(bert, caplog, task, unused):
    rows = [
        {"id": n, "text": text, "label": n % 2, "shop": "a"} for n, text in enumerate(["film", "", "good", "bad", " "])
    ]
    write("reviews.jsonl", rows)
    made = task_of(task, bert, "data.bad_rows=skip")
    assert made.data.train.sources[:, 1].tolist() == [1, 3, 4]
    assert task == "mlm" or made.data.train.extras["label"].tolist() == [0, 0, 1]
    assert f"not used: {unused} (first in row 1)." in caplog.text and "Likewise row 5" in caplog.text


def test_a_model_with_a_head_keeps_its_classes(saved, reviews):
    model = saved("bert", Classifier, id2label={0: "z", 1: "y", 2: "x"})
    for labels in ["x", "z"], [2, 0]:
        write("reviews.jsonl", [{"text": "film", "label": label} for label in labels])
        made = task_of("classify", model)
        assert (made.data.train.extras["label"].tolist(), made.model.config.id2label[2]) == ([2, 0], "x")
    write("reviews.jsonl", [{"text": "film", "label": label} for label in "ab"])
    assert "has 2 classes, but the head" in invoke("train", "task=classify", model).stderr


def test_num_labels_makes_room_for_classes_that_the_file_lacks(bert):
    write("reviews.jsonl", [{"text": "film", "label": label} for label in (3, 0)])
    made = task_of("classify", bert, "model.config.num_labels=5")
    assert (made.data.train.extras["label"].tolist(), made.model.classifier.out_features) == ([3, 0], 5)


@pytest.mark.parametrize(
    ("row", "words", "message"),
    [
        ({"text": "film"}, [], "reviews.jsonl, row 61: there is no column label"),
        ({"text": "film", "label": None}, [], "row 61: label is null"),
        ({"text": "film", "label": " "}, [], "row 61: label must have 1 to"),
        ({"text": "film", "label": "liked"}, [], "row 61: the label liked is spelt Liked in reviews.jsonl, row 1"),
        ({"text": "film", "label": ["a", "b"]}, [], "row 61: label must be one class"),
        ({"text": " ", "label": "Liked"}, [], "row 61: text is empty"),
        ({"text": "film " * 20, "label": "Liked"}, ["data.max_length=16"], "row 61: 22 tokens, over data.max_length"),
        ({"text": "film " * 20, "label": "Liked"}, ["packing.budget=16"], "row 61: 22 tokens, over packing.budget"),
        ({}, ["data.eval=other.jsonl"], "other.jsonl, row 1: neutrl is not one of the classes"),
        ({}, ["data.train=other.jsonl"], "nothing to learn"),
        ({}, ["data.train=other.jsonl", "data.columns.label=stars"], "row 1: the label 2.5 is a fraction"),
        ({}, ["model.config.problem_type=regression"], "row 1: regression needs a number"),
        ({}, ["data.columns.text=txet"], "no column txet"),
        ({}, ["data.too_long=split"], "cannot split"),
        ({}, ["data.streaming=true"], "does not stream"),
        ({}, ["packing.order=grouped"], "cannot share prefixes"),
        ({}, ["model.name=llama"], "llama is not one"),
        ({}, ["task=mlm", "mlm.probability=15"], "at most 1"),
    ],
)
def test_a_mistake_is_refused_with_its_place_before_anything_is_written(bert, reviews, tmp_path, row, words, message):
    write("reviews.jsonl", [*reviews, row])
    write("other.jsonl", [{"text": "film", "label": "neutrl", "stars": 2.5}])
    LlamaConfig().save_pretrained("llama")
    result = invoke("train", "task=classify", bert, *words)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(tmp_path.glob("runs/*/*"))


@pytest.mark.parametrize("name", ["distilbert", "modernbert"])
@pytest.mark.parametrize("task", ["mlm", "classify"])
def test_pairs_train_on_a_model_that_has_no_segments(saved, tmp_path, name, task):
    rows = [{"prompt": "good film", "completion": "w1 " * (1 + n), "label": n % 2} for n in range(4)]
    words = ["train", f"task={task}", saved(name), f"data.train={write_rows(tmp_path / 'pairs.jsonl', rows)}"]
    packed, padded = (figures(*words, "training.max_steps=2", f"packing.mode={mode}") for mode in ("auto", "off"))
    assert packed["train_loss"] == pytest.approx(padded["train_loss"], rel=1e-5)


def test_a_lone_minus_one_beside_two_classes_has_to_be_settled(bert):
    write("reviews.jsonl", [{"text": f"film w{n}", "label": label} for n, label in enumerate([0, 1] * 6 + [-1])])
    with pytest.raises(SnugpackError, match=r"row 13: the label -1 may be a class.*num_labels=3 to train it, or 2"):
        _ = task_of("classify", bert).data
    for count, rows in (3, 13), (2, 12):
        made = task_of("classify", bert, f"model.config.num_labels={count}")
        assert (len(made.data.train), len(made.classes)) == (rows, count)
