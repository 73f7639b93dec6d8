"""Kept prefixes in whole runs, and what a run says of settings that cost most of the gain."""

import datasets
import pytest
import torch
import trl

import snugpack.trl
from snugpack import Packing
from snugpack.attention.kept import Kept
from snugpack.runner.processes import Accelerated
from tests.oracle import episodes, random_rows, tiny_model
from tests.test_keeping import TIGHT, counted, tree_size
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, stock_trainer, trained
from tests.words import command, figures, logged, model_folder, small_tokenizer, write_rows

ROWS = episodes(9)


@pytest.fixture
def kept(monkeypatch):
    """Each prefix that has been kept, as whether it had a graph."""
    seen, close = [], Kept.close
    monkeypatch.setattr(Kept, "close", lambda self: seen.append(torch.is_grad_enabled()) or close(self))
    return seen


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_and_evaluation_compute_the_prompt_once_and_make_the_stock_run(tmp_path, checkpointing):
    args = arguments(
        tmp_path, eval_strategy="epoch", per_device_eval_batch_size=9, gradient_checkpointing=checkpointing
    )
    sets = {"train_dataset": ROWS, "eval_dataset": ROWS}
    trainer = packed_trainer(args, packing=TIGHT, **sets)
    assert_same_history(trained(trainer), trained(stock_trainer(args, **sets)))
    for work in trainer.train, trainer.evaluate:
        args.num_train_epochs, args.eval_strategy = 1, "no"
        with counted(trainer.model) as sizes:
            work()
        assert tree_size(ROWS) <= sum(size for size in sizes if size > 6) <= 1.1 * tree_size(ROWS)


def test_trls_trainer_keeps_a_prefix(tmp_path, kept):
    def run(kind, **options):
        settings = {"per_device_train_batch_size": 9, "logging_steps": 1, "use_cpu": True, "bf16": False}
        settings |= {"report_to": "none", "save_strategy": "no", "dataset_kwargs": {"skip_prepare_dataset": True}}
        rows, args = datasets.Dataset.from_list(ROWS), trl.SFTConfig(str(tmp_path), learning_rate=1e-3, **settings)
        return trained(kind(tiny_model(), args, train_dataset=rows, processing_class=small_tokenizer(), **options))

    assert_same_history(run(snugpack.trl.SFTTrainer, packing=TIGHT), run(trl.SFTTrainer))
    assert kept.count(True) == 3


@pytest.mark.parametrize("budget", [66, 90], ids=["pairs apart", "pairs together"])
def test_dpo_behind_a_long_prompt_makes_the_run_of_one_large_pass(tmp_path, monkeypatch, kept, budget):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "base")
    prompts = [f"{'hello the ' * 24}question {n}" for n in range(6)]
    pairs = [{"prompt": one, "chosen": " yes" * 9, "rejected": " no" * (6 + n)} for n, one in enumerate(prompts)]
    write_rows(tmp_path / "pairs.jsonl", pairs)
    words = "train task=dpo model.name=base data.train=pairs.jsonl training.max_steps=3 training.learning_rate=1e-3"
    words += " data.chat=false"
    figures(*words.split(), "packing.mode=off", "training.output_dir=stock")
    assert not kept
    figures(*words.split(), f"packing.budget={budget}", "training.output_dir=kept")
    assert kept.count(True) >= 3
    for name in "loss", "grad_norm":
        assert logged(tmp_path / "kept", name) == pytest.approx(logged(tmp_path / "stock", name), rel=1e-4)


def test_a_step_that_does_not_fit_beside_a_kept_prefix_is_done_without(tmp_path, monkeypatch, caplog):
    def add(kept, *args):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        stock(kept, *args)

    stock, args = Kept.add, arguments(tmp_path)
    monkeypatch.setattr(Kept, "add", add)
    actual = trained(packed_trainer(args, train_dataset=ROWS, packing=TIGHT))
    assert_same_history(actual, trained(stock_trainer(args, train_dataset=ROWS)))
    assert caplog.text.count("without keeping a prefix") == 1


def test_a_sharding_engine_keeps_prefixes_too(tmp_path, monkeypatch, caplog, kept):
    monkeypatch.setattr(Accelerated, "sharded", True)
    packed_trainer(arguments(tmp_path), train_dataset=ROWS, packing=TIGHT).train()
    assert True in kept and "No prefix is kept" not in caplog.text


def test_ordinary_rows_get_no_advice(tmp_path, caplog):
    packed_trainer(arguments(tmp_path, max_steps=1), train_dataset=random_rows(64)).train()
    assert not caplog.text


def test_the_trainer_names_a_mode_that_shares_nothing(tmp_path, caplog):
    packed_trainer(arguments(tmp_path), train_dataset=ROWS, packing=Packing(mode="flat")).train()
    assert caplog.text.count("Set packing.mode=auto") == 1


@pytest.mark.parametrize(
    ("prompts", "size", "remedy"), [(32, 4, "packing.order=grouped"), (1, 1, "training.gradient_accumulation_steps")]
)
def test_plan_and_the_run_name_the_setting_that_costs_most(tmp_path, monkeypatch, prompts, size, remedy):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "base")
    write_rows(tmp_path / "rows.jsonl", [row for seed in range(prompts) for row in episodes(16, seed=seed)])
    words = ["model.name=base", "data.train=rows.jsonl", f"training.per_device_train_batch_size={size}"]
    assert remedy in figures("plan", *words)["advice"]
    assert command("train", *words, "training.max_steps=1").stderr.count(remedy) == 1
    assert "advice" not in figures("plan", *words, "training.per_device_train_batch_size=16", "packing.order=grouped")
