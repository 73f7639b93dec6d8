"""A whole step under ``packed`` on a card, where backward runs in a thread of its own."""

import pytest
import torch

import snugpack
from tests.cuda.cards import on_cards
from tests.oracle import distance, take_gradient, tiny_model
from tests.packed.steps import cut, groups, loss_of, tree_size, with_lora

pytestmark = pytest.mark.cuda(brief=3)
ROWS = groups()
CASES = [("llama", None), ("llama", True), ("lfm2", False), ("mistral", False), ("gemma2", None)]


def step_gradient(model, batches, dtype):
    for batch in batches:
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = loss_of(model, batch)
        loss.backward()
    return take_gradient(model)


@pytest.mark.parametrize(("card", "case"), on_cards(CASES), indirect=["card"])
def test_a_step_has_the_stock_gradient_and_in_half_precision_the_stock_rounding(card, case):
    name, reentrant = case
    model = with_lora(tiny_model(name)).train().cuda()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [{key: values.cuda() for key, values in batch.items()} for batch in cut(ROWS, 3)]
    expected = step_gradient(model, batches, None)
    rounding = distance(step_gradient(model, batches, torch.float16), expected)
    for dtype, tolerance in (None, 1e-4), (torch.float16, 2 * rounding):
        with snugpack.packed(model, snugpack.Packing(mode="tree")) as savings, snugpack.step(batches):
            actual = step_gradient(model, batches, dtype)
        assert distance(actual, expected) < tolerance and savings.computed < 1.3 * tree_size(ROWS)
