"""The arms run in this process, through a pickle, since a new one takes seconds to load torch."""

import pickle

import pytest
import torch
import transformers

from snugpack.commands.bench import comparison, stock
from snugpack.commands.bench.process import Died
from tests.tasks import every_task
from tests.words import command, figures, logged, model_folder, refusal

PLAIN = [
    "model.name=plain",
    "data.train=rows.jsonl",
    "training.use_cpu=true",
    "training.learning_rate=0.01",
    "training.per_device_train_batch_size=3",
    "training.gradient_accumulation_steps=2",
]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = every_task.prepare(tmp_path_factory.mktemp("bench"))
    model_folder(folder / "plain", max_position_embeddings=2048)
    model_folder(folder / "gpt2", "gpt2")
    return folder


@pytest.fixture(autouse=True)
def here(prepared, monkeypatch):
    monkeypatch.chdir(prepared)
    monkeypatch.setattr(comparison, "isolated", lambda work: copied(copied(work)()))


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def stock_batches(monkeypatch):
    """The shapes that reach an unchanged ``transformers.Trainer``. It raises ``failure`` for over ``most`` rows."""
    step = transformers.Trainer.training_step

    class Seen(list):
        most, failure = 99, None

    def training_step(self, model, inputs, *args):
        if "shift_labels" in inputs:
            assert len(inputs["input_ids"]) == 1 and (inputs["shift_labels"] >= 0).all()
        elif type(self) is transformers.Trainer:
            if len(inputs["input_ids"]) > seen.most:
                raise seen.failure
            seen.append(tuple(inputs["input_ids"].shape))
        return step(self, model, inputs, *args)

    seen = Seen()
    monkeypatch.setattr(transformers.Trainer, "training_step", training_step)
    return seen


def test_both_arms_make_the_first_steps_of_train_and_write_nothing(prepared, stock_batches, tmp_path):
    words = [
        *PLAIN,
        "model.lora.rank=2",
        "training.num_train_epochs=50",
        "training.save_steps=1",
        "data.eval=rows.jsonl",
    ]
    before = set(prepared.rglob("*"))
    result = figures("bench", *words, "training.output_dir=out", "training.report_to=tensorboard")
    assert set(prepared.rglob("*")) == before
    assert [rows for rows, _ in stock_batches] == [3, 3, 3, 3, 3, 3]  # nine rows are a step of six and one of three
    figures("train", *words, "training.max_steps=4", f"training.output_dir={tmp_path}", "generate.before_and_after=0")
    for arm in result["stock"], result["unpadded"], result["packed"]:
        assert arm["losses"] == pytest.approx(logged(tmp_path), rel=1e-4)
        assert arm["hours"] == pytest.approx(arm["seconds_per_step"] * 100 / 3600)
    fastest = min(result[name]["hours"] for name in ("stock", "unpadded"))
    assert result["speedup"] == pytest.approx(fastest / result["packed"]["hours"])
    assert result["loss_difference"] < 1e-4 and result["token_ratio"] > 1.5 and result["notes"] == []


@pytest.mark.parametrize(
    ("words", "peer"),
    [
        ("model.name=gpt2 data.train=reviews.jsonl data.streaming=true training.max_steps=9", "transformers.Trainer"),
        ("task=classify model.name=bert data.train=reviews.jsonl", "transformers.Trainer"),
        ("task=mlm model.name=bert data.train=reviews.jsonl mlm.probability=0.5", "transformers.Trainer"),
        ("task=dpo data.train=pairs.jsonl", "trl.DPOTrainer"),
        ("task=dpo data.train=pairs.jsonl", "one sample a pass"),
        ("task=gist data.train=calls.json gist.reconstruct=0.5", "one sample a pass"),
        ("task=diffusion model.name=sd data.train=images model.lora.rank=2", "one sample a pass"),
    ],
)
def test_each_task_has_a_stock_arm_with_the_same_losses(words, peer, monkeypatch):
    if peer == "one sample a pass":
        monkeypatch.setattr(stock, "find_spec", lambda name: None)
    still = ["model.config.hidden_dropout_prob=0.0"] * ("bert" in words)
    result = figures("bench", *PLAIN[:-1], *words.split(), *still, "--steps", 1)
    assert result["stock"]["trainer"].startswith(peer)
    assert len(result["stock"]["losses"]) == 2 and result["loss_difference"] < 1e-4


def test_a_hybrid_gets_one_unpadded_row_at_a_time(tmp_path):
    model_folder(tmp_path, "lfm2")
    result = figures("bench", *PLAIN, f"model.name={tmp_path}", "model.lora.rank=2", "--steps", 1)
    assert result["unpadded"]["micro_batch"] == 1
    assert result["unpadded"]["losses"] == pytest.approx(result["packed"]["losses"], rel=1e-4)


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError(), MemoryError()], ids=repr)
def test_a_stock_arm_out_of_memory_halves_its_micro_batch_and_keeps_the_step(stock_batches, failure):
    stock_batches.most, stock_batches.failure = 2, failure
    result = figures("bench", *PLAIN, "--steps", 1)
    assert [rows for rows, _ in stock_batches] == [2, 2, 2, 2, 1]
    assert result["stock"]["micro_batch"] == 2 and result["loss_difference"] < 1e-4
    assert "halved from 3 to 2" in result["notes"][0]


def test_a_stock_arm_that_is_always_killed_leaves_the_packed_figures(monkeypatch):
    tried = []

    def killing_stock(work):
        if work.args[0] == "packed_arm":
            return work()
        tried.append(work.args[-1])
        raise Died(-9)

    monkeypatch.setattr(comparison, "isolated", killing_stock)
    shown = " ".join(command("bench", *PLAIN, "--steps=1").stdout.split())
    assert tried == [3, 2, 1]
    assert "even with one sample" in shown and "hours for all" in shown and "speedup" not in shown


def test_dropout_is_named_as_the_cause_of_another_loss():
    shown = " ".join(command("bench", *PLAIN, "model.name=llama", "--steps=1").stdout.split())
    assert "dropout draws differ" in shown and "speedup" in shown and "token ratio" in shown


@pytest.mark.parametrize("word", ["data.train=none.jsonl", "packing.budget=2", "training.eval_steps=1", "task=stf"])
def test_a_mistake_gets_the_message_of_train(word, tmp_path):
    assert refusal("bench", *PLAIN, word) == refusal("train", *PLAIN, word, f"training.output_dir={tmp_path}")


def test_what_cannot_be_timed_is_refused(monkeypatch):
    assert "1 or more" in refusal("bench", *PLAIN, "--steps=0")
    assert "training.deepspeed=null" in refusal("bench", *PLAIN, "training.deepspeed=zero.json")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without a launcher" in refusal("bench", *PLAIN)
