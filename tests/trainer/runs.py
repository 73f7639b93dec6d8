"""Short runs of the stock trainer and of ours."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import snugpack
from tests.oracle import random_rows, tiny_model


def padding_collator(rows):
    def column(name, fill):
        return pad_sequence([torch.as_tensor(row[name]) for row in rows], batch_first=True, padding_value=fill)

    tokens = column("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": column("labels", -100)}


def arguments(folder, **changes):
    settings = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(output_dir=str(folder), **{**settings, **changes})


def stock_trainer(args, **options):
    options = {"model": tiny_model(), "train_dataset": random_rows(22), "data_collator": padding_collator, **options}
    return transformers.Trainer(args=args, **options)


def packed_trainer(args, **options):
    return snugpack.Trainer(args=args, **{"model": tiny_model(), "train_dataset": random_rows(22), **options})


def history(trainer, names=("loss", "grad_norm", "eval_loss", "epoch", "learning_rate")):
    entries = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
    return [(entry["step"], name, entry[name]) for entry in entries for name in names if name in entry]


def trained(trainer, **options):
    trainer.train(**options)
    return history(trainer)


def assert_same_history(actual, expected, zero=1e-12):
    assert expected and [list(entry[:2]) for entry in actual] == [list(entry[:2]) for entry in expected]
    assert [entry[2] for entry in actual] == pytest.approx([entry[2] for entry in expected], rel=1e-4, abs=zero)
