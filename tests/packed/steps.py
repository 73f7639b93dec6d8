"""Steps of micro-batches for a loop of one's own, and their gradient with and without ``packed``."""

from contextlib import contextmanager

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

import snugpack
from tests.oracle import VOCABULARY, distance, take_gradient, tiny_model


def padded(rows, left=False, weights=None):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row if left else row + [0] * (width - len(row)) for row in rows])
    weights = torch.ones(len(rows)) if weights is None else torch.tensor(weights, dtype=torch.float32)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "weights": weights}


def groups(prompts=3, answers=4, length=70, seed=0):
    """Shuffled rows: a few answers to each of some prompts, which all start alike."""
    rng = np.random.default_rng(seed)

    def draw(size):
        return rng.integers(3, VOCABULARY, size).tolist()

    opening = draw(10)
    stems = [opening + draw(length - 10 + number) for number in range(prompts)]
    rows = [stem + draw(rng.integers(3, 9)) for stem in stems for _ in range(answers)]
    return [rows[number] for number in rng.permutation(len(rows))]


def cut(rows, size, **options):
    return [padded(rows[start : start + size], **options) for start in range(0, len(rows), size)]


def tree_size(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def loss_of(model, batch, **options):
    """It reads the prompts' outputs too, and is not linear in a row's log-probabilities."""
    ids, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False, **options).logits[:, :-1].float()
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] * mask[:, 1:] * mask[:, :-1]
    return (batch["weights"] * (logprobs.sum(-1) / 100).square()).sum()


def plain_loop(model, batches):
    for batch in batches:
        loss_of(model, batch).backward()


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def assert_same_step(batches, loop=plain_loop, *, model=None, announced=None, packing=None):
    """``loop`` may return tensors of its own to compare. Return the savings."""
    model = tiny_model().train() if model is None else model
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    expected = [*(loop(model, batches) or ()), take_gradient(model)]
    model.load_state_dict(weights)
    with snugpack.packed(model, packing) as savings:
        with snugpack.step(batches if announced is None else announced):
            actual = loop(model, batches) or ()
        assert "grad" not in vars(torch.nn.Parameter)
        actual = [*actual, take_gradient(model)]
    for ours, stock in zip(actual, expected, strict=True):
        assert distance(ours, stock) < 1e-4 if stock.any() else not ours.any()
    return savings


@contextmanager
def tokens_through(layer):
    """Yield a list of the tokens that go forward through a layer with a graph, and one of those that go backward."""
    forward, backward = [], []

    def note(module, args, output):
        if output.requires_grad:
            forward.append(output.shape[:-1].numel())
            output.register_hook(lambda grad: backward.append(grad.shape[:-1].numel()))

    with layer.register_forward_hook(note):
        yield forward, backward
