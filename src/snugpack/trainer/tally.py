"""Figures that add up between two log entries."""

from collections import defaultdict
from typing import Any

from accelerate.utils import gather_object


class Tally:
    def __init__(self) -> None:
        self._sums: defaultdict[str, Any] = defaultdict(float)

    def add(self, **metrics: Any) -> None:
        """Tensors stay on their device until ``take``."""
        for name, value in metrics.items():
            self._sums[name] = self._sums[name] + value

    def take(self) -> dict[str, float]:
        """The sums over all processes, which call this together. The tally starts again."""
        totals: defaultdict[str, float] = defaultdict(float)
        for sums in gather_object([{name: float(value) for name, value in self._sums.items()}]):
            for name, value in sums.items():
                totals[name] += value
        self._sums.clear()
        return dict(totals)

    def take_means(self) -> dict[str, float]:
        """As ``take``, divided by the figure ``steps``."""
        sums = self.take()
        count = sums.pop("steps", 0)
        return {name: value / count for name, value in sums.items()}
