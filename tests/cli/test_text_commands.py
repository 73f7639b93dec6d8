import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugpack.attach.head import Head
from snugpack.runner import TokenPlanner
from tests.oracle import distance, random_rows, tiny_model
from tests.trainer.runs import arguments, stock_trainer, trained
from tests.words import command, figures, logged, model_folder, questions, refusal, write_rows


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "base")
    write_rows(tmp_path / "rows.jsonl", questions(20))
    return ["model.name=base", "data.train=rows.jsonl", "training.learning_rate=0.01", "training.use_cpu=true"]


def test_help_loads_nothing_heavy():
    code = "import sys, snugpack.cli; print({'torch', 'transformers', 'numpy', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert "verify" in command("--help").stdout


def test_train_makes_the_stock_trainers_run_and_saves_a_stock_folder(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    stock = stock_trainer(arguments(tmp_path / "stock"))
    expected = [value for _, name, value in trained(stock) if name == "loss"]
    settings = (
        "per_device_train_batch_size=3 gradient_accumulation_steps=3 num_train_epochs=2 learning_rate=1e-3 use_cpu=1"
    )
    words = [f"model.name={tmp_path / 'base'}", f"data.train={write_rows(tmp_path / 'a.jsonl', random_rows(22))}"]
    result = figures(
        "train", *words, *(f"training.{s}" for s in settings.split()), f"training.output_dir={tmp_path / 'out'}"
    )
    assert result["packed"] and result["steps"] == 6
    assert logged(tmp_path / "out") == pytest.approx(expected, rel=1e-4)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert distance(saved.lm_head.weight, stock.model.lm_head.weight) < 1e-4


@pytest.mark.parametrize("chat", ["true", "false"])
def test_a_trained_model_answers_as_it_was_taught(words, tmp_path, chat):
    write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "hello", "completion": " yes"}, {"prompt": "what", "completion": " no"}]
    )
    result = command("train", *words, f"data.chat={chat}", "training.max_steps=40", "training.output_dir=out")
    assert " tokens/s" in result.stderr and "of work saved" in result.stderr
    assert figures("generate", "model.name=out", "prompt=what")["completion"] == " no"
    assert [row["completion"] for row in figures("generate", "out/recipe.yaml")["rows"]] == [" yes", " no"]


@pytest.mark.parametrize("extra", [[], ["model.quantize=4bit"], ["training.bf16=true"]], ids=str)
def test_lora_learns_under_checkpointing_and_merges(words, tmp_path, extra):
    model_folder(tmp_path / "base", hidden_size=64, intermediate_size=64)
    lora = ["model.lora.rank=4", "model.lora.merge=true", "training.gradient_checkpointing=true", "data.eval_share=0.2"]
    result = figures("train", *words, *lora, *extra, "training.max_steps=4", "packing.budget=2048")
    assert result["packed"] and result["eval_loss"] < result["eval_loss_before"] - 0.2
    adapter, merged = (AutoModelForCausalLM.from_pretrained(result[name]) for name in ("output_dir", "merged"))
    ids = AutoTokenizer.from_pretrained(result["merged"])("what is", return_tensors="pt").input_ids
    torch.testing.assert_close(merged(ids).logits, adapter(ids).logits, atol=1e-4, rtol=1e-4)
    if "training.bf16=true" not in extra:
        assert figures("verify", *words, f"model.name={result['output_dir']}", *extra)["exact"]


def test_an_output_folder_is_never_overwritten(words, tmp_path):
    words = ["train", *words, "training.max_steps=1"]
    assert [figures(*words)["output_dir"] for _ in range(2)] == ["runs/rows-sft", "runs/rows-sft-2"]
    assert "already exists" in refusal(*words, "training.output_dir=base")
    assert "has no checkpoint" in refusal(*words, "training.output_dir=base", "training.resume_from_checkpoint=true")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("packing.budget=14", "rows.jsonl, row 12: 25 tokens, over packing.budget=14"),
        ("data.max_length=11", "rows.jsonl, row 1: 21 tokens, over data.max_length=11"),
        ("data.columns.prompt=promt", "row 1: there is no column promt"),
        ("model.quantize=4bit", "model.lora.rank"),
        ("model.config.layers=2", "model.config.layers is not a field"),
        ("model.name=./absent", "Cannot load model.name=./absent"),
        ("training.eval_strategy=epoch", "data.eval"),
        ("training.report_to=nowhere", "nowhere"),
        ("training.auto_find_batch_size=true", "auto_find_batch_size"),
        ("training.per_device_train_batch_size=0", "must be 1 or more"),
        ("data.streaming=true", "training.max_steps"),
    ],
)
def test_a_mistake_ends_with_one_message_and_leaves_no_output(words, tmp_path, extra, message):
    assert message in refusal("train", *words, extra)
    assert not [path for path in tmp_path.glob("runs/**/*") if path.is_file()]


def test_tensorboard_and_offline_wandb_get_the_losses(words, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = [*words, "training.max_steps=2", "training.report_to=[tensorboard,wandb]", "training.output_dir=out"]
    environment = {**os.environ, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    subprocess.run(
        [sys.executable, "-m", "snugpack", "train", *words, "wandb.project=flats"], env=environment, check=True
    )
    events = EventAccumulator(str(next(tmp_path.glob("out/**/events.*")))).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(logged(tmp_path / "out"))
    record = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"flats" in record and b"train/work_saved" in record


@pytest.mark.parametrize("order", ["trainer", "grouped"])
def test_plan_foresees_the_run_without_weights(words, tmp_path, monkeypatch, order):
    words = [*words, f"packing.order={order}", "packing.budget=30", "packing.mode=tree", "training.num_train_epochs=1"]
    works, plan = [], TokenPlanner.plan
    with monkeypatch.context() as patch:
        patch.setattr(TokenPlanner, "plan", lambda self, step: works.append(plan(self, step)) or works[-1])
        figures("train", *words)
    (tmp_path / "base" / "model.safetensors").unlink()
    result = figures("plan", *words)
    assert (result["samples"], result["steps"], result["budget"], result["supervised_tokens"]) == (20, 3, 30, 70)
    assert result["passes"] == sum(len(work.passes) for work in works)
    totals = [sum(getattr(work, name) for work in works) for name in ("padded", "real", "computed")]
    assert list(result["computed_tokens"].values()) == totals and result["tokens"] == totals[1]
    assert figures("plan", *words, "data.streaming=true")["tokens"] == totals[1]


def test_sample_text_stays_text_in_the_terminal_and_the_report(words, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "[red]\x1b[2J{{ 7*7 }}", "completion": "</pre><script>x</script>"}])
    screen = command("plan", *words, "data.chat=false", "--report", "plan.html").stdout
    assert "[red]\\x1b[2J{{ 7*7 }}⟦</pre><script>x</script></s>⟧" in screen
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page := (tmp_path / "plan.html").read_text(encoding="utf-8"))
    assert "script" not in tags and tags.count("svg") == 3 and "{{ 7*7 }}" in page


def test_verify_passes_each_layout_and_fails_a_wrong_gradient(words, tmp_path, monkeypatch):
    model_folder(tmp_path / "bloom", "bloom")
    assert [figures("verify", *words, f"model.name={name}")["layout"] for name in ("base", "bloom")] == [
        "forest",
        "rows",
    ]
    assert figures("plan", *words, "model.name=bloom")["layout"] == "rows"
    loss = Head.loss
    monkeypatch.setattr(Head, "loss", lambda *a, **k: (value := loss(*a, **k)) + 0.01 * (value - value.detach()))
    result = command("verify", *words, "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["gradient_difference"] == pytest.approx(0.01, rel=1e-2)


def test_the_demo_draws_two_equal_curves(tmp_path):
    result = figures("demo", "--steps", 3, "--out", tmp_path / "demo")
    assert result["largest_loss_difference"] < 1e-4
    assert (tmp_path / "demo" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "already exists" in refusal("demo", "--out", tmp_path / "demo")


@pytest.mark.parametrize("stream", [[], ["data.streaming=true", "training.max_steps=1"]], ids=["file", "stream"])
def test_verify_checks_the_very_step_that_train_takes_first(stream, tmp_path):
    """On a small file, the defaults make steps smaller than the stock trainer's."""
    words = [
        f"model.name={model_folder(tmp_path / 'm')}",
        f"data.train={write_rows(tmp_path / 'a.jsonl', questions(11))}",
    ]
    words += [*stream, "generate.before_and_after=0", f"training.output_dir={tmp_path / 'out'}"]
    checked = figures("verify", *words)
    figures("train", *words)
    assert checked["exact"] and checked["samples"] == (8 if stream else 2)
    assert checked["stock_loss"] == pytest.approx(logged(tmp_path / "out")[0], rel=1e-5)
