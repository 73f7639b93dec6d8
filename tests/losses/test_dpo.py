import math

import datasets
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from snugpack.losses.dpo import Dpo, answer_score
from snugpack.tasks import dpo
from snugpack.trainer import Trainer
from tests.oracle import distance
from tests.words import command, figures, logged, model_folder, refusal, small_tokenizer, write_rows

PAIRS = [
    {"prompt": f"what is question {n}" + " hello" * (n % 3), "chosen": " yes" + " the" * n, "rejected": " no" * (9 - n)}
    for n in range(8)
]


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "base", attention_dropout=0.3)
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    settings = "learning_rate=1e-3 per_device_train_batch_size=2 gradient_accumulation_steps=2 max_steps=3 use_cpu=true"
    return [
        "train",
        "task=dpo",
        "model.name=base",
        "data.train=pairs.jsonl",
        "data.chat=false",  # as TRL reads plain strings
        *(f"training.{s}" for s in settings.split()),
    ]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))


@pytest.mark.parametrize(
    "extra", ["packing.mode=auto", "packing.mode=off", "packing.budget=17", "training.gradient_checkpointing=1"]
)
def test_losses_and_gradients_equal_trls(words, tmp_path, monkeypatch, extra):
    trl = pytest.importorskip("trl")
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 1e-3,
    }
    args = trl.DPOConfig(
        "trl", use_cpu=True, bf16=False, logging_steps=1, report_to="none", save_strategy="no", **settings
    )
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained("base", attention_dropout=0.0) for _ in "ab")
    theirs, ours = Gradients(), Gradients()
    rows = datasets.Dataset.from_list(PAIRS)
    peer = trl.DPOTrainer(
        policy, reference, args=args, train_dataset=rows, processing_class=small_tokenizer(), callbacks=[theirs]
    )
    peer.train()
    train, roles, run = Trainer.train, set(), Dpo.compute
    monkeypatch.setattr(Trainer, "train", lambda self, *args: self.add_callback(ours) or train(self, *args))
    monkeypatch.setattr(Dpo, "compute", lambda *args: roles.update((args[-1].note or ())[:1]) or run(*args))
    figures(*words, extra, "training.output_dir=out")
    assert ("rejected" in roles) == ("budget" in extra)
    for side in "chosen", "rejected":
        expected = [entry[f"logps/{side}"] for entry in peer.state.log_history[:3]]
        assert logged(tmp_path / "out", f"logps_{side}") == pytest.approx(expected, rel=1e-5)
    for mine, name in ("loss", "loss"), ("reward_margin", "rewards/margins"):
        expected = [entry[name] for entry in peer.state.log_history if name in entry]
        assert logged(tmp_path / "out", mine) == pytest.approx(expected, abs=1e-4)
    assert logged(tmp_path / "out")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(tmp_path / "out", "reward_accuracy")[1:] == [
        e["rewards/accuracies"] for e in peer.state.log_history[1:3]
    ]
    assert max(distance(a, b) for a, b in zip(ours.steps, theirs.steps, strict=True)) < 1e-4


def test_lora_starts_at_ln_2_and_evaluation_reports_rewards(words):
    result = figures(*words, "model.lora.rank=2", "data.eval=pairs.jsonl", "training.learning_rate=1e-2")
    assert result["eval_loss_before"] == pytest.approx(math.log(2), abs=1e-5)
    assert result["eval_loss"] < 0.6 and result["eval_reward_margin"] > 0 and result["eval_reward_accuracy"] > 0.5


def test_the_reference_is_scored_once_from_the_original_weights_however_the_run_is_resumed(
    words, tmp_path, monkeypatch
):
    words = [*words, "training.lr_scheduler_type=constant"]
    figures(*words, "training.output_dir=whole")
    scored, score = [], dpo.score_rows
    monkeypatch.setattr(dpo, "score_rows", lambda *args: scored.append(len(args[2])) or score(*args))
    for steps in 1, 2, 3:
        figures(
            *words, "training.output_dir=parts", f"training.max_steps={steps}", "training.resume_from_checkpoint=true"
        )
    assert scored == [4, 4]
    assert logged(tmp_path / "parts") == pytest.approx(logged(tmp_path / "whole"), abs=1e-5)
    assert load_file("parts/reference.safetensors")["train"] == pytest.approx(
        load_file("whole/reference.safetensors")["train"], abs=1e-4
    )
    write_rows(tmp_path / "pairs.jsonl", PAIRS[::-1])
    assert "other data" in refusal(*words, "training.output_dir=parts", "training.resume_from_checkpoint=true")


def test_identical_answers_are_skipped_and_an_empty_one_is_a_bad_row(words, tmp_path):
    bad = [{"prompt": "a", "chosen": "b", "rejected": "b"}, {"prompt": "a", "chosen": " ", "rejected": "b"}]
    write_rows(tmp_path / "pairs.jsonl", [*PAIRS[:2], *bad])
    assert "row 4: an answer is empty" in command("plan", *words[1:]).stderr
    result = command("plan", *words[1:], "data.bad_rows=skip", "--json")
    assert '"samples": 2' in result.stdout
    assert "identical, or cut off by data.max_length (1): row 3." in result.stderr
    assert "row 4" in result.stderr


def test_the_gap_between_long_answers_is_not_rounded_away():
    chosen = torch.full((5000,), -9.0)
    rejected = chosen.index_fill(0, torch.tensor(0), -9.001)
    assert float(answer_score(chosen) - answer_score(rejected)) == pytest.approx(0.001, rel=1e-3)
