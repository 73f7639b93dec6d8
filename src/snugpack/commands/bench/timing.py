"""Time any trainer's steps, and give it the same steps as another."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from snugpack.attach.cpu.products import usual_products
from snugpack.attach.hub_kernels import try_hub_kernels
from snugpack.commands.bench.resident import peak_resident, resident
from snugpack.devices import without_cudnn_attention
from snugpack.models.liger import fitted_liger
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath
from snugpack.private.trainer import scoring_labelled_cells


@dataclass(frozen=True)
class Result:
    seconds: float  # of all steps but the first, which warms up
    losses: list[float]
    peak: int  # bytes
    norms: list[float] = field(default_factory=list)  # of each step's gradient


def timed(
    make: Callable[[], transformers.Trainer], under: Callable[[Any], Any] = nullcontext, *, onednn: bool = False
) -> Result:
    """Time a trainer ``as_on_a_card``, unless ``onednn`` lets snugpack choose its matrix library as it otherwise does.

    Peak memory is the GPU's, or else how far the process grew, model and optimiser included.
    """
    before = resident()
    trainer, clock = make(), _Clock()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)
    device = trainer.args.device
    if device.type not in ("cpu", "mps"):
        torch.get_device_module(device).reset_peak_memory_stats()
    try_hub_kernels(trainer.model, device)
    with nullcontext() if onednn else as_on_a_card(), fitted_liger(trainer.model, trainer.args), under(trainer):
        trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    return Result(
        seconds=clock.times[-1] - clock.times[0],
        losses=[entry["loss"] for entry in logged],
        peak=peak_resident() - before if device.type == "cpu" else clock.peak,
        norms=[entry["grad_norm"] for entry in logged if "grad_norm" in entry],
    )


@contextmanager
def as_on_a_card() -> Iterator[None]:
    """Take away what would flatter snugpack and says nothing about a card.

    On a CPU that is its faster matrix library, and TRL's head on cells without a label. On a card it is cuDNN's
    attention, which would plan anew for each shape of a stock trainer's batches.
    """
    with usual_products(), scoring_labelled_cells(), without_cudnn_attention():
        yield


def give_steps(trainer: transformers.Trainer, sizes: Sequence[int]) -> None:
    """Have the trainer take its rows in order, as steps of these sizes, in its own micro-batches.

    Each step is an epoch to the stock loop, since only an epoch's last step may be short.
    """
    args = trainer.args
    batches = _MicroBatches(sizes, args.per_device_train_batch_size)
    args.max_steps, args.gradient_accumulation_steps = len(sizes), len(batches)
    loader = DataLoader(trainer.train_dataset, batch_sampler=batches, collate_fn=trainer.data_collator)
    trainer.get_train_dataloader = lambda: loader


def token_ratio(steps: Sequence[Sequence[TokenPath]]) -> float:
    """Return the real tokens for each token of the steps' prefix trees: the most that sharing can gain."""
    trees = [find_prefixes(step) for step in steps]
    return float(sum(tree.lengths.sum() for tree in trees) / sum(tree.cost() for tree in trees))


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.peak = 0  # of an accelerator's memory

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        kind = args.device.type
        if kind != "cpu":
            module = torch.get_device_module(kind)
            module.synchronize()
            held = module.driver_allocated_memory() if kind == "mps" else module.max_memory_allocated()
            self.peak = max(self.peak, held)
        self.times.append(time.perf_counter())


class _MicroBatches:
    """Each pass over this gives the next step."""

    def __init__(self, sizes: Sequence[int], micro_batch: int) -> None:
        self._sizes, self._micro_batch, self._taken = sizes, micro_batch, 0

    def __len__(self) -> int:
        return -(-max(self._sizes) // self._micro_batch)

    def __iter__(self) -> Iterator[list[int]]:
        first = sum(self._sizes[: self._taken])
        rows = list(range(first, first + self._sizes[self._taken]))
        self._taken += 1
        for start in range(0, len(rows), self._micro_batch):
            yield rows[start : start + self._micro_batch]
