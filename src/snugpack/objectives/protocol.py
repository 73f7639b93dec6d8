"""All that the trainer knows of a task."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from snugpack.errors import SnugpackError

Schedule = Callable[[int], Sequence[Sequence[int]]]
"""For an epoch, the row numbers of each step. Every epoch has equally many steps."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimiser update, or one evaluation batch. Every process holds the same samples, in the same order."""

    samples: Sequence[Any]
    budget: int
    epoch: int = 0
    process: int = 0
    processes: int = 1
    training: bool = True
    micro_batch: int | None = None  # the samples that the stock trainer would pad together


@dataclass(frozen=True, kw_only=True)
class Work:
    """One process's part of a step. Counts are in the budget's unit."""

    passes: Sequence[Any]
    real: int  # what this process's samples hold
    computed: int  # what its passes hold
    padded: float | None = None  # what the stock trainer would compute instead, if that is more than `real`
    supervised: int | None = None  # the step's supervised tokens, if the loss is a mean over those


@dataclass(frozen=True, kw_only=True)
class Extent:
    """What a data set asks of the budget."""

    largest: int  # the least budget that holds any one sample
    where: str  # names that sample, as in "train.jsonl, row 812"
    ceiling: int  # a larger budget would gain nothing on this device

    def check(self, budget: int | None, unit: str) -> None:
        if budget is not None and self.largest > budget:
            raise SnugpackError(
                f"{self.where}: {self.largest:,} {unit}, over packing.budget={budget}. "
                "Raise it, or leave it out to have it chosen from free memory."
            )


@dataclass(frozen=True)
class Outcome:
    """A pass's share of the step's loss, and of any other figures to log. Shares add up over passes and processes."""

    loss: Tensor
    figures: dict[str, Tensor] = field(default_factory=dict)


class Objective(Protocol):
    unit: str  # "tokens" or "pixels"
    remedies: str  # what would help when one sample does not fit in memory, as a sentence

    def collate(self, rows: list[Any]) -> list[Any]:
        """Turn a micro-batch of rows into samples. They are pickled between processes, so keep them light."""

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        """Choose steps of ``size`` samples over all processes, or return ``None`` to keep the stock sampler."""

    def prepare(self, model: nn.Module) -> None:
        """Look at the wrapped model on its device, before any pass. All processes call this together."""

    def extent(self, dataset: Any, device: str) -> Extent:
        """Measure the data, and refuse a sample that cannot be trained."""

    def plan(self, step: Step) -> Work:
        """Cut this process's part of the step into passes. A sample over the budget gets a pass to itself."""

    def filler(self, size: int, largest: int) -> Any:
        """A pass of zero weight and about ``size``: the worst that samples of up to ``largest`` can make.

        The trainer tries budgets with it, and calls ``filler(1, 1)`` for a process with nothing to do.
        """

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        """Whatever must hold from a pass's forward to the end of its backward."""

    def run(self, model: nn.Module, one_pass: Any) -> Outcome:
        """The forward half of a pass: exactly one call of the wrapped ``model``."""
