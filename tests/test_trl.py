import datasets
import pytest
import trl

import snugpack
from snugpack import Packing
from tests.packed.trl_runs import ROWS, trl_trainer
from tests.trainer.runs import assert_same_history, history

CHATS = [
    {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]}
    for row in ROWS
]


def both(tmp_path, names=("loss", "grad_norm", "epoch"), options=None, **settings):
    """The histories of our trainer and of TRL's."""
    arms = (snugpack.trl.SFTTrainer, {"packing": Packing(budget=50)}), (trl.SFTTrainer, {})
    for kind, own in arms:
        trainer = trl_trainer("sft", tmp_path, sft=kind, options={**(options or {}), **own}, **settings)
        trainer.train()
        yield history(trainer, names)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True, "gradient_checkpointing": True},
        {"rows": CHATS, "max_length": 30},
        {"completion_only_loss": False, "pad_to_multiple_of": 8},
        {"packing": True, "max_length": 40},
        {"padding_free": True, "max_length": None},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_whole_steps_make_trls_run(tmp_path, settings, caplog):
    assert_same_history(*both(tmp_path, **settings))
    assert "snugpack.packed" not in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_trls_metrics_and_evaluation_are_logged(tmp_path, architecture):
    options = {"eval_dataset": datasets.Dataset.from_list(ROWS[:8])}
    settings = {"gradient_accumulation_steps": 1, "eval_strategy": "steps", "max_steps": 6, "learning_rate": 2e-2}
    settings |= {"architecture": architecture, "completion_only_loss": False}
    names = ["loss", "entropy", "mean_token_accuracy", "num_tokens"]
    assert_same_history(
        *both(tmp_path, [*names, *(f"eval_{name}" for name in names)], options, optim="sgd", **settings)
    )


@pytest.mark.parametrize("settings", [{"loss_type": "dft"}, {"neftune_noise_alpha": 5}], ids=str)
def test_a_loss_that_needs_micro_batches_goes_through_packed(tmp_path, settings, caplog):
    assert_same_history(*both(tmp_path, **settings))
    assert caplog.text.count("goes through snugpack.packed") == 1 and next(iter(settings)) in caplog.text
