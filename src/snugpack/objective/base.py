"""All that the trainer knows of a task."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from snugpack.errors import SnugpackError
from snugpack.losses.base import Outcome
from snugpack.plan.planner import Step, StepPlan

Schedule = Callable[[int], Sequence[Sequence[int]]]
"""For an epoch, the row numbers of each step. Every epoch has equally many steps."""


@dataclass(frozen=True, kw_only=True)
class BudgetBounds:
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


class Objective(Protocol):
    unit: str  # "tokens" or "pixels"

    def collate(self, rows: list[Any]) -> list[Any]:
        """Turn a micro-batch of rows into samples. They are pickled between processes, so keep them light."""

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        """Choose steps of ``size`` samples over all processes, or return ``None`` to keep the stock sampler."""

    def prepare(self, model: nn.Module) -> None:
        """Look at the wrapped model on its device, before any pass. All processes call this together."""

    def bounds(self, dataset: Any, device: str) -> BudgetBounds:
        """Measure the data, and refuse a sample that cannot be trained."""

    def plan(self, step: Step) -> StepPlan:
        """Cut this process's part of the step into passes. A sample over the budget gets a pass to itself."""

    def filler(self, size: int, largest: int) -> Any:
        """A pass of zero weight and about ``size``: the worst that samples of up to ``largest`` can make.

        The trainer tries budgets with it, and calls ``filler(1, 1)`` for a process with nothing to do.
        """

    def kept_bytes(self, largest: int) -> int:
        """The most memory that a step takes beside its worst pass, for what it keeps from pass to pass."""

    def attached(self, model: nn.Module, one_pass: Any) -> AbstractContextManager[object]:
        """Whatever must hold from a pass's forward to the end of its backward. Kept prefixes nest these."""

    def run(self, model: nn.Module, one_pass: Any) -> Outcome:
        """The forward half of a pass: exactly one call of the wrapped ``model``."""


def default_budget(device: str, longest: int) -> int:
    """The tokens in a pass beyond which this kind of device gets no faster, with room to share the longest sample."""
    return max(2048 if device == "cpu" else 16384, longest + longest // 4)
