"""No run is lost, and none only looks finished. ``benchmarks/kills.py`` does the same with real kills."""

import errno
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugpack.cli.streams import outliving_readers
from snugpack.recipe import read_recipe
from snugpack.run.finding import trained_weights
from snugpack.run.folder import LOCK, holding
from snugpack.runner import Runner
from tests.tasks.every_task import RUNS, prepare, words
from tests.words import command, figures, logged, questions, refusal, write_rows

RESUME = "training.resume_from_checkpoint=true"
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("runs"))


@pytest.fixture(autouse=True)
def own_folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    monkeypatch.setattr("snugpack.report.review.Curves.draw", lambda self, path: path.touch())  # the slowest part


@pytest.fixture(autouse=True)
def heard_signals():
    """Under nohup or in the background, the tests inherit ignored signals, which a run rightly leaves ignored."""
    usual = {number: signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL for number in SIGNALS}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    return tmp_path_factory.mktemp("finished") / "out"


@pytest.fixture
def run(_finished):
    """The words of a run that has finished in ``out``, with checkpoints after steps 2 and 4."""
    run = [*words("stream", "out"), "data.streaming=false", "training.max_steps=4", "training.save_steps=2"]
    if _finished.exists():
        shutil.copytree(_finished, "out")
    else:
        figures(*run)
        shutil.copytree("out", _finished)
    return run


def before_step(monkeypatch, number, act):
    backward, steps = Runner.backward, iter(range(1, 100))

    def watched(runner, samples, **options):
        if next(steps) == number:
            act(runner)
        return backward(runner, samples, **options)

    monkeypatch.setattr(Runner, "backward", watched)


def fill_disk(monkeypatch, step):
    save = transformers.Trainer._save_rng_state

    def failing(trainer, folder):
        if trainer.state.global_step >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(trainer, folder)

    monkeypatch.setattr(transformers.Trainer, "_save_rng_state", failing)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_meets_a_signal_and_then_a_full_disk_ends_as_the_unbroken_one(name, monkeypatch):
    rng = random.Random(name)
    number, step = rng.choice(SIGNALS), {"sft": 4, "stream": 4, "classify": 3}.get(name) or rng.randint(1, 5)
    whole = figures(*words(name, "whole"))
    with monkeypatch.context() as patch:
        before_step(patch, step, lambda runner: signal.raise_signal(number))
        assert command(*words(name, "out")).exit_code == 128 + number
    assert Path(f"out/checkpoint-{step}").is_dir() and not Path("out/results.json").exists()
    with monkeypatch.context() as patch:
        fill_disk(patch, 8)
        assert f"{Path('out/checkpoint-8')} cannot be written: No space" in refusal(*words(name, "out"), RESUME)
    assert figures(*words(name, "out"), RESUME)["train_loss"] == pytest.approx(whole["train_loss"], rel=1e-6)
    for figure in "loss", "eval_loss":
        assert logged(Path("out"), figure) == logged(Path("whole"), figure)


def test_resuming_a_finished_run_changes_nothing_and_more_steps_go_on(run):
    before = contents("out")
    for resume in RESUME, "training.resume_from_checkpoint=out/checkpoint-4":
        assert figures(*run, resume) == json.loads(Path("out/results.json").read_text()) | {"next": ANY}
    assert contents("out") == before
    assert figures(*run, RESUME, "training.max_steps=5")["steps"] == len(logged(Path("out"))) == 5
    rates = logged(Path("out"), "learning_rate")
    assert rates[4] == pytest.approx(rates[0] / 5)


def test_a_run_killed_after_its_last_checkpoint_only_saves(run):
    weights = load_file("out/model.safetensors")
    for name in "results.json", "model.safetensors":
        Path("out", name).unlink()
    assert figures(*run, RESUME)["steps"] == 4
    torch.testing.assert_close(load_file("out/model.safetensors"), weights, atol=0, rtol=0)


def test_a_checkpoint_that_does_not_describe_its_run_resumes_with_one_notice(run):
    Path("out/checkpoint-4/snugpack.json").write_text('{"format": 1, "budget": 2048}')
    result = command(*run, RESUME, "training.max_steps=5")
    assert result.stderr.count("checkpoint-4") == result.stderr.count("those are not checked") == 1
    assert len(logged(Path("out"))) == 5


def test_anything_but_the_same_run_is_refused_by_name_wherever_its_files_lie(run):
    write_rows(Path("other.jsonl"), questions(9)[::-1])
    weights = load_file(shutil.copytree("llama", "other") + "/model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1}, "other/model.safetensors")
    before = contents("out")
    for change, message in {
        "data.train=other.jsonl": "other data: data.train was rows.jsonl",
        "data.chat=true": "other data: data.chat was not set, and is true",
        "model.name=other": "another model: model.name was llama",
        "model.lora.rank=2": "other weights: model.lora.rank was 0, and is 2",
        "training.gradient_accumulation_steps=1": "another step size: 4 samples, and 2 here",
        "training.seed=1": "training.seed was 42, and is 1",
        "task=dpo": "another task",
    }.items():
        assert message in refusal(*run, RESUME, "training.max_steps=5", change)
    assert contents("out") == before
    moved = [f"data.train={shutil.move('rows.jsonl', 'a.jsonl')}", f"model.name={shutil.copytree('llama', 'b')}"]
    regrouped = ["training.per_device_train_batch_size=4", "training.gradient_accumulation_steps=1"]
    assert figures(*run, RESUME, "training.max_steps=5", *moved, *regrouped)["steps"] == 5
    write_rows(Path("a.jsonl"), questions(8))
    assert "data.train=a.jsonl has changed" in refusal(*run, RESUME, *moved)


@pytest.mark.parametrize(
    ("name", "cut"),
    [("model.safetensors", True), ("optimizer.pt", True), ("trainer_state.json", True), ("optimizer.pt", False)],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(run, name, cut):
    expected, file = logged(Path("out")), Path("out/checkpoint-4", name)
    Path("out/results.json").unlink()
    os.truncate(file, file.stat().st_size // 2) if cut else file.unlink()
    result = command(*run, RESUME)
    assert (f"{name} is cut short" if cut else "has no optimiser state") in result.stderr
    assert "checkpoint-2, the last one that is whole" in result.stderr
    assert result.exit_code == 0 and logged(Path("out")) == expected


def test_a_new_checkpoint_outlives_later_damaged_ones(run, monkeypatch):
    Path("out/results.json").unlink()
    with open("out/checkpoint-4/optimizer.pt", "r+b") as stream:  # its size and its end stay
        stream.write(bytes(512))
    before_step(monkeypatch, 1, lambda runner: signal.raise_signal(signal.SIGINT))
    assert "optimizer.pt is cut short or damaged" in command(*run, RESUME, "training.save_total_limit=1").stderr
    assert [one.name for one in sorted(Path("out").glob("checkpoint-*"))] == ["checkpoint-3"]
    assert Path("out/set-aside/checkpoint-4").is_dir()


def test_a_damaged_result_is_made_again_from_the_last_checkpoint(run):
    weights = load_file(shutil.copy("out/model.safetensors", "kept.safetensors"))
    os.truncate("out/model.safetensors", 9)
    assert "model.safetensors is missing or damaged" in command(*run, RESUME).stderr
    torch.testing.assert_close(load_file("out/model.safetensors"), weights, atol=0, rtol=0)


def test_a_finished_run_without_checkpoints_keeps_its_base_untouched():
    lora = [*words("lora", "out"), "training.max_steps=1", "training.save_strategy=no", "model.lora.merge=false"]
    summary, before = figures(*lora), contents("out")
    assert figures(*lora, RESUME) == summary and contents("out") == before


def test_a_runs_folder_is_not_mistaken_for_a_checkpoint_or_before_its_end_for_a_model(run):
    assert "Set training.output_dir=out" in refusal(*run, "training.resume_from_checkpoint=out")
    shutil.copytree("out/checkpoint-2", "begun/checkpoint-2")
    for name in "generate", "merge":
        assert "The run in begun has not finished" in refusal(name, "model.name=begun", "prompt=hello")


def test_a_runs_own_recipe_follows_its_folder(run):
    shutil.copy("out/recipe.yaml", "recipe.yaml")
    shutil.move("out", "moved")
    assert figures("eval", "moved/recipe.yaml")["model"] == "moved"
    refused = command("eval", "recipe.yaml")
    assert refused.exit_code == 1 and "No run has trained in out. Train it, or add model.name=llama" in refused.stderr


def test_going_back_leaves_nothing_out_of_date(run):
    Path("out/merged").mkdir()
    back = *run, "training.resume_from_checkpoint=out/checkpoint-2"
    assert "merged would keep the earlier weights" in command(*back).stderr
    Path("out/merged").rmdir()
    before = contents("out/checkpoint-4")
    assert f"are now in {Path('out/set-aside')}" in command(*back).stderr
    assert sorted(contents("out/set-aside/checkpoint-4").values()) == sorted(before.values())


def test_a_rate_that_is_given_on_resuming_applies_and_one_that_is_not_is_kept(run):
    again = [word for word in run if "learning_rate" not in word] + ["training.resume_from_checkpoint=out/checkpoint-2"]
    rates = logged(Path("out"), "learning_rate")
    figures(*again)
    assert logged(Path("out"), "learning_rate") == rates
    figures(*again, "training.learning_rate=0.001")
    assert logged(Path("out"), "learning_rate") == pytest.approx(rates[:2] + [rate / 10 for rate in rates[2:]])


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint(monkeypatch, spoilt):
    def spoil(runner):
        weight = runner.model.model.norm.weight
        weight.data.fill_(torch.nan) if spoilt == "loss" else weight.register_hook(lambda grad: grad * torch.nan)

    before_step(monkeypatch, 5 if spoilt == "loss" else 6, spoil)
    message = refusal(*words("stream", "out"), "training.logging_steps=100", "training.save_total_limit=1")
    assert ("loss became NaN at step 5" if spoilt == "loss" else "infinite by step 6") in message
    assert "training.learning_rate=0.01" in message and f"resume_from_checkpoint={Path('out/checkpoint-3')}" in message
    assert sorted(os.listdir("out")) == ["checkpoint-3", "recipe.yaml"]


def test_the_checkpoint_whose_weights_gave_nan_is_not_the_one_to_go_on_from(monkeypatch):
    before_step(monkeypatch, 3, lambda runner: runner.model.model.norm.weight.data.fill_(torch.nan))
    message = refusal(*words("stream", "out"), "training.save_steps=1")
    assert "checkpoint-2 holds the weights that gave this loss" in message and message.endswith("checkpoint-1.\n")


def test_a_live_run_keeps_its_folder_and_the_next_default_one_is_taken(run):
    with holding(Path("out")):
        assert "Another run is writing out" in refusal(*run, RESUME)
    unnamed = [word for word in run if "output_dir" not in word] + ["training.max_steps=1"]
    with holding(Path("runs/rows-sft")):
        assert "Another run" in refusal(*unnamed, "training.output_dir=runs/rows-sft")
        assert Path(figures(*unnamed)["output_dir"]) == Path("runs/rows-sft-2")


def test_a_run_that_never_began_leaves_its_folder_free_and_a_users_folder_is_not_taken():
    lora = [*words("lora", "out"), "training.max_steps=1"]
    assert "data.eval" in refusal(*lora, "training.eval_strategy=epoch")
    assert not Path("out").exists()
    shutil.copytree("llama", "out/base")
    assert "not empty" in refusal(*lora) and "not empty" in refusal(*lora, RESUME)
    Path("out", LOCK).touch()  # as a run leaves it that is killed while it loads
    assert figures(*lora)["steps"] == 1


def test_a_recipes_weights_are_its_result_or_else_its_last_whole_checkpoint(run):
    recipe = read_recipe(["out/recipe.yaml"])
    assert trained_weights(recipe) == Path("out")
    Path("out/results.json").unlink()
    os.truncate("out/checkpoint-4/model.safetensors", 9)
    assert trained_weights(recipe) == Path("out/checkpoint-2")
    shutil.rmtree("out/checkpoint-2")
    assert "has not finished" in refusal("generate", "out/recipe.yaml", "prompt=hello")


def test_early_stopping_keeps_the_best_weights_and_stops_a_resumed_run_at_the_same_step():
    write_rows(Path("held.jsonl"), [{"prompt": "what is", "completion": " no hello no"}])
    run = [*words("stream", "out"), "data.eval=held.jsonl", "training.eval_steps=1", "training.max_steps=30"]
    run += ["training.save_steps=1", "early_stopping.patience=2"]
    summary, losses = figures(*run), logged(Path("out"), "eval_loss")[1:-1]
    assert summary["steps"] == losses.index(min(losses)) + 3 < 30 and summary["eval_loss"] == min(losses)
    Path("out/results.json").unlink()
    resumed = figures(*run, RESUME)
    assert (resumed["steps"], resumed["eval_loss"]) == (summary["steps"], summary["eval_loss"])


def test_tensorboard_gets_the_whole_recipe_but_no_secret():
    pytest.importorskip("tensorboard")
    secret = "training.hub_token=not-to-be-shown"
    figures(*words("lora", "out"), "training.max_steps=1", "training.report_to=tensorboard", secret)
    events = next(Path("out/runs").rglob("events*")).read_bytes()
    assert b"rank: 2" in events and b"train: rows.jsonl" in events and b"train/mean_token_accuracy" in events
    assert b"not-to-be-shown" not in events + Path("out/recipe.yaml").read_bytes()


def test_printing_to_a_closed_pipe_raises_nothing(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(sys, "stdout", None)  # as Python leaves it after >&-
        with outliving_readers():
            print("lost", file=sys.stderr, flush=True)
            assert not sys.stdout.isatty()
        assert os.path.samestat(os.fstat(writing), os.stat(os.devnull))


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(monkeypatch):
    run = [
        "train",
        "model.name=llama",
        "data.train=rows.jsonl",
        "training.output_dir=out",
        "generate.before_and_after=0",
    ]
    states = []
    for resume in "false", "true", "true":
        with monkeypatch.context() as patch:
            before_step(patch, 1, lambda runner: signal.raise_signal(signal.SIGINT))
            assert command(*run, f"training.resume_from_checkpoint={resume}").exit_code == 130
        state = json.loads(Path(f"out/checkpoint-{len(states) + 1}/trainer_state.json").read_text())
        states.append((state["max_steps"], state["train_batch_size"]))
    assert len(set(states)) == 1
