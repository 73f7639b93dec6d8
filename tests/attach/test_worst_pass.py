"""No pass within a budget keeps more for backward than the one that the budget is tried with."""

import numpy as np
import pytest
import torch

from snugpack import Packing
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.plan.planner import Step
from snugpack.runner import Runner, TokenPlanner
from tests.cuda.cards import CARDS
from tests.oracle import tiny_model

BUDGET = 120


def kept_bytes(planner, model, one_pass):
    """Of the tensors saved for backward, and of the hidden states that the head is handed for its predictions."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Runner(model, planner).run([one_pass])
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    head = len(one_pass.batch.predictions.at) * model.config.hidden_size * model.dtype.itemsize
    return head + sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def check(model, longest):
    planner, rng = TokenPlanner(CrossEntropy(), Packing()), np.random.default_rng(0)
    planner.fit(model)
    worst = kept_bytes(planner, model, planner.filler(BUDGET, longest))
    assert planner.filler(BUDGET, longest).batch.tokens.size <= BUDGET

    def rows(length):
        return [[3 + row, *rng.integers(3, 97, length).tolist()] for row in range(BUDGET // length)]

    branching = [[*row[:-1], last] for row in rows(longest) for last in range(3, 3 + longest // 2)]
    for step in rows(longest), rows(min(longest, 60)), branching:
        samples = planner.parse([{"input_ids": row} for row in step])
        largest = max(planner.plan(Step(samples=samples, budget=BUDGET)).passes, key=lambda one: one.batch.tokens.size)
        assert kept_bytes(planner, model, largest) <= worst


@pytest.mark.parametrize(("name", "longest"), [("llama", 4), ("llama", 70), ("mamba", 70)])
def test_flat_and_branching_passes_keep_no_more(name, longest):
    check(tiny_model(name), longest)


@pytest.mark.cuda
@pytest.mark.parametrize("card", CARDS[::-1], indirect=True)
def test_nor_do_they_on_a_card(card):
    check(tiny_model(attention="sdpa").half().cuda(), 40)
