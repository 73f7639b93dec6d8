"""Which rows make up each step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from snugpack.runner import Planner, Schedule
from snugpack.trainer.feed import Collator, carry_rows


@dataclass(frozen=True)
class _MicroBatches:
    """This process's rows of each scheduled step, as the number of micro-batches that the stock loop expects."""

    schedule: Schedule
    epoch: Callable[[], int]
    args: TrainingArguments
    steps: int

    def __len__(self) -> int:
        return self.steps * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[int]]:
        args = self.args
        for step in _kept(self.schedule, self.epoch(), args):
            own = np.array_split(np.asarray(step, dtype=np.int64), args.world_size)[args.process_index]
            yield from (part.tolist() for part in np.array_split(own, args.gradient_accumulation_steps))


def step_size(args: TrainingArguments) -> int:
    """Return the rows of one full step, over all accumulation and all processes."""
    processes = 1 if args.accelerator_config.split_batches else args.world_size
    return args.train_batch_size * args.gradient_accumulation_steps * processes


def order_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def first_epoch(dataset: Any, planner: Planner, args: TrainingArguments) -> list[Sequence[int]]:
    """Return the row numbers of each step, foreseen without a trainer. Sampling by length is shown as random."""
    size = step_size(args)
    schedule = planner.schedule(dataset, size, order_seed(args))
    if schedule is not None:
        return _kept(schedule, 0, args)
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(order_seed(args))).tolist()
    if args.train_sampling_strategy == "sequential":
        order.sort()
    if args.dataloader_drop_last:
        del order[len(order) - len(order) % (size // args.gradient_accumulation_steps) :]
    return [order[start : start + size] for start in range(0, len(order), size)]


def advice_on(dataset: Any, planner: Planner, args: TrainingArguments) -> list[str]:
    sequential = args.train_sampling_strategy == "sequential"
    return planner.advice(dataset, size=step_size(args), processes=args.world_size, sequential=sequential)


def scheduled_loader(
    dataset: Any, schedule: Schedule, epoch: Callable[[], int], collator: Collator, args: TrainingArguments
) -> DataLoader:
    """Accelerate does not prepare this loader, because it would repeat rows to even the last step."""
    batches = _MicroBatches(schedule, epoch, args, len(_kept(schedule, 0, args)))
    collate = partial(_unless_empty, collator)
    return DataLoader(dataset, batch_sampler=batches, collate_fn=collate, num_workers=args.dataloader_num_workers)


def _unless_empty(collator: Collator, rows: list[Any]) -> Any:
    return collator(rows) if rows else carry_rows(rows)


def _kept(schedule: Schedule, epoch: int, args: TrainingArguments) -> list[Any]:
    return [step for step in schedule(epoch) if not args.dataloader_drop_last or len(step) == step_size(args)]
