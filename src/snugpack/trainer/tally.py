"""Figures that add up between two log entries."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor

from snugpack.calls import Savings
from snugpack.runner import StepResult


class Tally:
    def __init__(self) -> None:
        self._sums: defaultdict[str, Any] = defaultdict(float)

    def add(self, **metrics: Any) -> None:
        """Tensors stay on their device until ``take``."""
        for name, value in metrics.items():
            self._sums[name] = self._sums[name] + value

    def take(self) -> dict[str, float]:
        """Return the sums over all processes, which call this together. The tally starts again."""
        totals: defaultdict[str, float] = defaultdict(float)
        for sums in gather_object([{name: float(value) for name, value in self._sums.items()}]):
            for name, value in sums.items():
                totals[name] += value
        self._sums.clear()
        return dict(totals)

    def take_means(self) -> dict[str, float]:
        """Return what ``take`` does, divided by the figure ``steps``."""
        sums = self.take()
        count = sums.pop("steps", 0)
        return {name: value / count for name, value in sums.items()}


class StepLog:
    """What training steps add to the stock trainer's log entries. ``unit`` is what the budget counts."""

    def __init__(self, unit: str) -> None:
        self.last_loss: Tensor | float = 0.0  # this process's share
        self._unit, self._metrics, self._work = unit, Tally(), Tally()
        self._began: float | None = None  # when the work in the tally began

    def start_clock(self, *, again: bool = False) -> None:
        if again or self._began is None:
            self._began = time.perf_counter()

    def add_step(self, samples: Sequence[Any], result: StepResult, process: int, processes: int) -> None:
        plan, self.last_loss = result.plan, result.outcome.loss
        self._work.add(real=plan.real, computed=plan.computed, padded=plan.padded or 0)
        self._metrics.add(steps=1 / processes, **result.outcome.metrics, **_source_counts(samples[process::processes]))

    def add_micro_batch(self, loss: Tensor, before: Savings, after: Savings) -> None:
        self.last_loss = self.last_loss + loss
        self._work.add(
            real=after.real - before.real,
            computed=after.computed - before.computed,
            padded=after.padded - before.padded,
        )

    def take(self) -> dict[str, float]:
        """Return the figures since the last entry. All processes call this together."""
        work = self._work.take()
        if not work or self._began is None:
            return {}
        figures = self._metrics.take_means()
        figures[f"real_{self._unit}_per_second"] = work["real"] / (time.perf_counter() - self._began)
        if work["padded"]:
            figures["work_saved"] = 1 - work["computed"] / work["padded"]
        self.start_clock(again=True)
        return figures


def _source_counts(samples: Sequence[Any]) -> Counter[str]:
    """Count the samples and the tokens from each named source."""
    counts: Counter[str] = Counter()
    for sample in samples:
        name = getattr(sample, "extras", {}).get("source")
        if name:
            counts.update({f"{name}_samples": 1, f"{name}_tokens": sum(map(len, sample.paths))})
    return counts
