import pytest
import torch

from snugpack import Packing
from tests.oracle import random_rows, tiny_model
from tests.trainer.runs import arguments, packed_trainer


@pytest.mark.parametrize("head", ["plain", "wrapped"])
def test_token_accuracy_is_the_stock_models(tmp_path, monkeypatch, head):
    monkeypatch.setattr("snugpack.attach.logits.chunk_rows", lambda *_: 7)
    monkeypatch.setattr("snugpack.attach.head.chunk_rows", lambda *_: 7)
    model, rows, right = tiny_model(), [], []
    for number, row in enumerate(random_rows(9)):
        tokens = torch.as_tensor(row["input_ids"])
        guesses = model(tokens[None]).logits[0, :-1].argmax(-1)
        labels = torch.cat([tokens[:1], guesses if number % 3 else tokens[1:]])
        rows.append({"input_ids": tokens.tolist(), "labels": labels.tolist()})
        right += (guesses == labels[1:]).tolist()
    if head == "wrapped":  # backward then computes the logits again, which must not count
        model.lm_head.forward = model.lm_head.forward
    trainer = packed_trainer(
        arguments(tmp_path, max_steps=1), model=model, train_dataset=rows, packing=Packing(budget=64)
    )
    trainer.train()
    assert 0 < sum(right) < len(right)
    assert trainer.state.log_history[0]["mean_token_accuracy"] == pytest.approx(sum(right) / len(right))
