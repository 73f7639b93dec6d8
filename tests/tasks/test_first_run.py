"""The defaults, and what ``plan`` and ``train`` show before and after a run."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from snugpack.recipe import read_recipe
from snugpack.report import before_after
from snugpack.report.curves import Curves
from snugpack.report.memory import measure
from snugpack.tasks.sft import fit_defaults
from snugpack.trainer.arguments import training_arguments
from snugpack.trainer.order import step_size
from tests.oracle import tiny_model
from tests.words import command, figures, logged, model_folder, questions, small_tokenizer, write_rows

LORA = "model.lora.rank=4"


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "base", attention_dropout=0.2)
    write_rows(tmp_path / "rows.jsonl", questions(4))
    return ["model.name=base", "data.train=rows.jsonl", "training.use_cpu=true"]


def test_defaults_follow_the_rows_and_the_width_and_leave_what_is_given(words):
    for rows, given, expected in [
        (60, [], (1.5e-4, 2, 3)),
        (100, [LORA], (1e-3, 4, 3)),
        (20, [LORA], (1e-3, 2, 6)),
        (1, [LORA], (1e-3, 2, 10)),
        (2000, [LORA], (5e-4, 8, 3)),
        (50_000, [], (5e-5, 8, 3)),
        (50_000, [LORA], (2e-4, 8, 3)),
        (60, ["model.lora.rank=32"], (5e-4, 2, 3)),
        (60, ["model.lora.rank=16", "model.lora.use_rslora=true"], (2.5e-4, 2, 3)),
        (60, [LORA, "model.config.hidden_size=4096"], (2e-4, 2, 3)),
        (60, [LORA, "training.learning_rate=1e-5"], (1e-5, 2, 3)),
        (60, [LORA, "training.per_device_train_batch_size=16"], (1e-3, 16, 3)),
        (60, [LORA, "training.gradient_accumulation_steps=2"], (1e-3, 16, 3)),
        (60, [LORA, "training.num_train_epochs=1"], (1e-3, 8, 1)),
        (60, [LORA, "training.max_steps=5"], (2e-4, 8, 3)),
    ]:
        recipe = read_recipe([*words, *given])
        fit_defaults(recipe, args := training_arguments(recipe, {}), rows)
        assert (args.learning_rate, step_size(args), args.num_train_epochs) == expected, (rows, given)


def test_train_does_what_plan_said_and_a_resumed_run_keeps_it(words):
    words += [LORA, "training.output_dir=out", "training.save_steps=17", "generate.before_and_after=0"]
    plan, said = figures("plan", *words), command("train", *words).stderr
    assert figures("plan", *words, "training.resume_from_checkpoint=true") == plan
    out = Path("out")
    losses, rates = logged(out), logged(out, "learning_rate")
    assert (plan["learning_rate"], plan["total_steps"]) == (rates[0], len(losses)) == (1e-3, 20)
    adapter = AutoModelForCausalLM.from_pretrained(out)
    trained = sum(weight.numel() for name, weight in adapter.named_parameters() if "lora_" in name)
    assert plan["trained_parameters"] == trained
    shown = said.partition("step 1/20")[0]
    assert f"Training a LoRA: {trained:,} parameters, in float32, on the CPU.\n" in shown
    assert "Plan: 20 steps of 2 samples (10 epochs), at a learning rate of 0.001.\n" in shown
    assert figures("plan", *words[1:3], "model.name=out")["learning_rate"] == 1e-3

    shutil.rmtree(out / "checkpoint-20")
    (out / "results.json").unlink()
    assert "learning rate of 0.001." in command("train", *words, "training.resume_from_checkpoint=true").stderr
    assert logged(out) == pytest.approx(losses, rel=1e-6)


def test_a_run_begun_with_other_defaults_resumes_with_those(words):
    words = ["train", *words, "training.output_dir=out", "training.save_steps=4", "generate.before_and_after=0"]
    write_rows(Path("rows.jsonl"), questions(10))
    figures(*words, "training.learning_rate=5e-5", "training.num_train_epochs=3")
    losses = logged(Path("out"))
    shutil.rmtree("out/checkpoint-6")
    os.remove("out/results.json")
    assert "learning rate of 5e-05." in command(*words, "training.resume_from_checkpoint=true").stderr
    assert logged(Path("out")) == pytest.approx(losses, rel=1e-6)


@pytest.mark.parametrize("held_out", [True, False])
def test_answers_are_the_stock_models_and_leave_the_run_alone(words, held_out):
    write_rows(Path("new.jsonl"), questions(14)[10:])
    words += [
        "data.chat=false",
        "training.max_steps=4",
        "training.learning_rate=0.05",
        *["data.eval=new.jsonl"] * held_out,
    ]
    plain = figures("train", *words, "training.output_dir=plain", "generate.before_and_after=0")
    result = figures("train", *words, "training.output_dir=out")
    assert logged(Path("out")) == logged(Path("plain")) and "answers" not in plain
    assert ("held-out" if held_out else "trained on") in result["answers_to"]
    stored = json.loads(Path("out/results.json").read_text())
    assert stored == {key: value for key, value in result.items() if key not in ("answers", "answers_to", "next")}
    assert imread(result["loss_curve"]).std() > 0 and "too short" in result["hint"]

    tokenizer = AutoTokenizer.from_pretrained("base")
    models = {when: AutoModelForCausalLM.from_pretrained(name) for when, name in (("before", "base"), ("after", "out"))}
    for shown, row in zip(result["answers"], questions(14)[10 * held_out :][:3], strict=True):
        assert (shown["prompt"], shown["expected"]) == ("<s>" + row["prompt"], row["completion"])
        assert shown["before"] != shown["after"]
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        most = len(tokenizer.tokenize(row["completion"])) + 9
        for when, model in models.items():
            stock = tokenizer.decode(model.generate(ids, max_new_tokens=most, use_cache=True)[0, ids.shape[1] :])
            assert shown[when] == (stock.removesuffix("</s>") if stock.endswith("</s>") else stock + "…")


def test_a_run_is_saved_though_nothing_can_be_shown_of_it(words, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(before_after.BeforeAndAfter, "compared", fail)
    monkeypatch.setattr(Curves, "draw", fail)
    result = command("train", *words, "training.max_steps=1", "training.output_dir=out")
    assert result.exit_code == 0 and result.stderr.count("cannot be shown: no room") == 2
    assert {"model.safetensors", "results.json"} <= set(os.listdir("out"))


def falling(steps, first, last, rate):
    return {step + 1: last + (first - last) * rate**step for step in range(steps)}


@pytest.mark.parametrize(
    ("training", "held_out", "epochs", "expected"),
    [
        (falling(2, 2, 0, 0.99), {}, 0.1, "too short"),
        (falling(24, 2, 0, 0.95), {0: 2, 24: 0.7}, 3, "too short"),
        (falling(24, 2, 0, 0.5), {}, 3, None),
        (falling(24, 2, 1, 0.5), {0: 2, 24: 1.1}, 3, None),
        (falling(64, 2, 0, 0.9), {0: 2, 64: 0.2}, 8, None),
        (falling(500, 2.5, 2.4, 0.99), {0: 2.5, 500: 2.45}, 1, None),
        (falling(64, 3, 0, 0.9), {0: 3, 64: 2.5}, 8, "overfitted.*in evaluation"),
        (falling(64, 1, 0.3, 0.9), {0: 1, 32: 0.5, 64: 0.7}, 8, "overfitted.*at step 32"),
    ],
)
def test_a_hint_is_given_only_where_the_losses_call_for_one(training, held_out, epochs, expected):
    hint = Curves(training=training, held_out=held_out, steps=len(training), epochs=epochs, kept_best=False).hint()
    assert re.search(expected, hint) if expected else hint is None


@pytest.mark.skipif(os.name == "nt" or torch.version.cuda is not None, reason="needs a shell and a CPU build")
def test_a_cpu_build_warns_of_an_idle_card(words, tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for status, given, warns in (0, words[:2], True), (0, words, False), (6, words[:2], False):
        tool.write_text(f"#!/bin/sh\nexit {status}\n")
        tool.chmod(0o755)
        assert ("is a CPU build" in command("plan", *given).stderr) == warns


def test_plan_says_what_fits_a_card_from_the_configuration_alone(words):
    LlamaConfig().save_pretrained("llama-7b")
    small_tokenizer().save_pretrained("llama-7b")
    plan = figures("plan", *words, "model.name=llama-7b")
    assert plan["trained_parameters"] == 6_738_415_616
    ways = {way["training"]: way for way in plan["memory"]["on_a_card"] if way["gradient_checkpointing"]}
    fitting = {name: [card for card, fits in way["fits"].items() if fits] for name, way in ways.items()}
    assert fitting == {"all weights": [], "LoRA": ["24"], "4-bit LoRA": ["8", "12", "24"]}


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe"])
def test_parameters_are_counted_without_weights(name, tmp_path):
    model = tiny_model(name)
    model.config.save_pretrained(tmp_path)
    assert measure(read_recipe([f"model.name={tmp_path}"])).parameters == model.num_parameters()
