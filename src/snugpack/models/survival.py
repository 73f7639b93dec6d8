"""How much of an update is left once the new weights have been rounded."""

import math
from statistics import fmean

import torch
from torch import Tensor

ENOUGH = 0.9
_CHUNK = 1 << 18  # values


class Survival:
    """The share that survives is 1 less the size of the rounding error over the size of the update."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._squares: list[tuple[float, float]] = []  # for each tensor, of the error and of the update

    def add(self, before: Tensor, after: Tensor) -> None:
        error = update = 0.0
        for old, new in zip(before.reshape(-1).split(_CHUNK), after.reshape(-1).split(_CHUNK), strict=True):
            difference = new - old
            update += difference.square().sum().item()
            error += (new.to(self._dtype) - new).masked_fill_(difference == 0, 0).square().sum().item()
        if update:
            self._squares.append((error, update))

    def share(self) -> float:
        """Return the lower of the whole update's and the mean tensor's, so that one large change hides nothing."""
        if not self._squares:
            return 1.0
        errors, updates = zip(*self._squares, strict=True)
        each = fmean(_share(error, update) for error, update in self._squares)
        return min(each, _share(sum(errors), sum(updates)))


def _share(error: float, update: float) -> float:
    return max(0.0, 1 - math.sqrt(error / update))
