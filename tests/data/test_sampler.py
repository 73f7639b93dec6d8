import pytest
import torch
from torch.utils.data import DataLoader

from snugpack import SuperbatchSampler, superbatches

SIZES = [(2, 2)] * 3 + [(2, 3)] * 4 + [(3, 2)] * 7


@pytest.mark.parametrize("budget", [None, 12])
def test_a_loop_over_the_loader_weighs_every_image_the_same(budget):
    images = [torch.full(size, float(index)) for index, size in enumerate(SIZES)]
    sampler = SuperbatchSampler(SIZES, 4, seed=5, budget=budget)
    loader = DataLoader(images, batch_sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        totals, total = [], 0.0
        for batch, (weight, ends_step) in zip(loader, sampler.shares(), strict=True):
            total += weight * batch.mean().item()
            if ends_step:
                totals.append(total)
                total = 0.0
        steps = superbatches(SIZES, 4, seed=5, epoch=epoch)
        assert totals == pytest.approx([sum(map(sum, step)) / 4 for step in steps])
        assert len(loader) == len(list(loader))
