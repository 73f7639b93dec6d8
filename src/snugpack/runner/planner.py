"""What differs between tokens and images: how data is measured and ordered, and how a step is cut into passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from snugpack.data.parser import Parser
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.settings.packing import Packing

Schedule = Callable[[int], Sequence[Sequence[int]]]
"""For an epoch, the row numbers of each step. Every epoch has equally many steps."""


@dataclass(frozen=True, kw_only=True)
class BudgetBounds:
    """What a data set asks of the budget."""

    largest: int  # the least budget that holds any one sample
    longest: int = 0  # that sample's tokens, if it has any. They are more, where processes share it
    where: str  # names that sample, as in "train.jsonl, row 812"
    ceiling: int  # a larger budget would gain nothing on this device


class Planner(ABC):
    """Plans the passes of one loss. It needs no weights, so ``snugpack plan`` uses it as a run does."""

    unit: ClassVar[str]  # what the budget counts

    def __init__(self, loss: Loss, packing: Packing) -> None:
        if packing.sequence_parallel > 1 and not loss.can_split:
            raise SnugpackError("packing.sequence_parallel serves SFT and DPO of language models. Remove it.")
        self.loss, self.packing = loss, packing
        self.parser = Parser(causal=loss.causal, token_labels=loss.token_labels)

    def parse(self, rows: Sequence[Any]) -> list[Any]:
        """Turn a data set's rows into samples. They are pickled between processes, so keep them light."""
        return [sample for row in rows for sample in self.loss.parse(row, self.parser)]

    def bounds(self, dataset: Any, device: str) -> BudgetBounds:
        """Measure the data, and refuse a sample that is over the user's budget."""
        bounds, budget = self._measure(dataset, device), self.packing.budget
        if budget is not None and bounds.largest > budget:
            raise SnugpackError(
                f"{bounds.where}: {self.spelt_size(bounds)}, over packing.budget={budget}. "
                f"Raise it, or leave it out to have it chosen from free memory.{self.to_fit(bounds.longest, budget)}"
            )
        return bounds

    def spelt_size(self, bounds: BudgetBounds) -> str:
        if bounds.longest > bounds.largest:
            return f"{bounds.longest:,} {self.unit}, which is {bounds.largest:,} for each process"
        return f"{bounds.largest:,} {self.unit}"

    def to_fit(self, longest: int, budget: int) -> str:
        """Return a sentence that says how many processes would hold a sample, if several can."""
        if not self.loss.can_split:
            return ""
        return f" With packing.sequence_parallel={-(-longest // budget)} or more, so many processes share the sample."

    def advice(self, dataset: Any, *, size: int, processes: int, sequential: bool) -> list[str]:
        """Name the settings that cost most of the gain on this data, in steps of ``size``."""
        return []

    def kept_bytes(self, largest: int) -> int:
        """Return the most memory that a step takes beside its worst pass, for what it keeps from pass to pass."""
        return 0

    @abstractmethod
    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        """Choose steps of ``size`` samples over all processes, or return ``None`` to keep the stock sampler."""

    @abstractmethod
    def fit(self, model: nn.Module) -> None:
        """Look at the wrapped model as it is now, before a step. Sharded processes call this together."""

    @abstractmethod
    def largest(self, samples: Sequence[Any]) -> int:
        """Return the least budget that holds any one of these samples."""

    @abstractmethod
    def plan(self, step: Step) -> StepPlan:
        """Cut this process's part of the step into passes. A sample over the budget gets a pass to itself."""

    @abstractmethod
    def filler(self, size: int = 1, largest: int = 1) -> Pass:
        """Return a pass of zero weight and about ``size``: the worst that samples of up to ``largest`` can make.

        Budgets are tried with it. The smallest one is for a process that has nothing to do.
        """

    @abstractmethod
    def _measure(self, dataset: Any, device: str) -> BudgetBounds: ...
