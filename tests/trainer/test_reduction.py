"""The sum of gradients that runs beside the last backward, against the sum of each process's own."""

from contextlib import suppress

import torch
from torch import distributed, multiprocessing, nn
from torch.utils.checkpoint import checkpoint

from snugpack.runner import reduction


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unused, self.rare, self.first, self.shared, self.last = (nn.Linear(4, 4) for _ in range(5))

    def forward(self, x, rare, fails=False):
        x = self.first(self.rare(x) if rare else x)
        if fails:
            x.register_hook(_fail)
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True)
        return self.last(x).square().sum()


def _fail(_):
    raise torch.OutOfMemoryError


def work(rank, file):
    distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    reduction.BUCKET = 20
    inputs, expected = torch.arange(16.0).view(2, 2, 4) / 10, Layers()
    for process in 0, 1:
        for x in inputs[process]:
            expected(x, rare=process).backward()
    for fails in True, False:  # a failure on one process leaves the other neither waiting nor out of step
        model = Layers()
        model(inputs[rank, 0], rare=rank).backward()
        summing = reduction.Reduction(model)
        with suppress(torch.OutOfMemoryError), summing.alongside():
            model(inputs[rank, 1], rare=rank, fails=fails and rank == 0).backward()
        assert model.last.weight.grad is None  # it has been sent already
        summing.finish()
    for own, other in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad)
    distributed.destroy_process_group()


def test_two_processes_sum_early_late_rare_and_missing_gradients(tmp_path):
    multiprocessing.spawn(work, (tmp_path / "meeting",), nprocs=2)
