"""Answers that are written together are those of the stock ``generate`` on one prompt at a time."""

import numpy as np
import pytest
import torch

from snugpack.models import writing
from snugpack.models.writing import Limits, write_answers
from tests.oracle import random_tree, tiny_model


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "llama4_text", "lfm2", "bloom"])
def test_greedy_answers_are_the_stock_ones(name, monkeypatch):
    monkeypatch.setattr(writing, "_ROWS", 5)
    model, ends = tiny_model(name).eval(), list(range(3, 12))
    prompts = [row["input_ids"] for row in random_tree(np.random.default_rng(0), 8)]
    limits = Limits(ends=ends, most=10, is_enough=lambda answer: answer[-1] > 92)
    for prompt, answer in zip(prompts, write_answers(model, prompts, limits), strict=True):
        ids = torch.tensor([prompt])
        stock = model.generate(
            ids, max_new_tokens=10, do_sample=False, eos_token_id=[*ends, *range(93, 97)], pad_token_id=0
        )
        assert answer == stock[0, len(prompt) :].tolist()


def test_a_shared_prefix_goes_through_the_model_once():
    model, sizes = tiny_model().eval(), []
    prompts = [[*range(3, 53), last] for last in range(60, 70)]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    answers = write_answers(model, prompts, Limits(ends=(), most=3, temperature=2.0))
    assert sizes[-3:] == [60, 10, 10] and len({tuple(answer) for answer in answers}) > 1
