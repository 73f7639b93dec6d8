"""The processes that compute a pass together, and the tokens that each of them holds.

Tokens are dealt in turn, so every member gets its part of the answers, whose logits cost most. With two members::

    tokens     a b c d e
    member 0   a c e _
    member 1   b d _ _

All members hold equally many, and at least one of padding, so none is ever empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from snugpack.devices import to_device
from snugpack.errors import SnugpackError
from snugpack.plan.batches import Predictions
from snugpack.plan.sample import NOTHING, Ints

T = TypeVar("T")


def check_group_size(size: int, processes: int) -> None:
    if processes % size:
        raise SnugpackError(
            f"packing.sequence_parallel={size} does not divide the number of processes, which is {processes}. "
            f"Start a multiple of {size}, as with torchrun --nproc-per-node {size}."
        )


def sequence_group(size: int) -> "Group":
    """Return this process's group of ``size`` neighbours. All processes call this together the first time."""
    check_group_size(size, distributed.get_world_size() if distributed.is_initialized() else 1)
    return _group(size, distributed.group.WORLD)


@cache
def _group(size: int, world: object) -> "Group":
    return Group(size, distributed.get_rank() % size, distributed.new_subgroups(size)[0])


@dataclass(frozen=True)
class Group:
    """Every member calls each of these methods."""

    size: int
    member: int
    processes: Any  # PyTorch's group

    def exchanged(self, parts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """Send each member its flat part, and return theirs end to end. ``sizes`` are those of what arrives."""
        return _Exchange.apply(torch.cat([*parts]), [len(part) for part in parts], list(sizes), self.processes)

    def gathered(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self.processes)
        return values


@dataclass(frozen=True)
class Share:
    """One member's share of a pass of ``tokens``."""

    group: Group
    tokens: int

    @property
    def width(self) -> int:
        return -(-self.tokens // self.group.size) + 1

    def of(self, values: np.ndarray, padding: Any) -> np.ndarray:
        """Return this member's part of an array that has a value for each token."""
        own = values[self.group.member :: self.group.size]
        return np.pad(own, (0, self.width - len(own)), constant_values=padding)

    def chosen(self, predictions: Predictions) -> Ints:
        """Return the numbers of the predictions that this member's tokens make."""
        return np.flatnonzero(predictions.at % self.group.size == self.group.member)

    def predictions(self, predictions: Predictions) -> Predictions:
        chosen = self.chosen(predictions)
        return Predictions(predictions.at[chosen] // self.group.size, predictions.targets[chosen], NOTHING)

    def joined(self, values: Tensor, predictions: Predictions) -> Tensor:
        """From a row for each of this member's predictions, return a row for each of the pass's."""
        whole = values.new_zeros(len(predictions.at), *values.shape[1:])
        whole = whole.index_copy(0, to_device(self.chosen(predictions), values.device), values)
        return _Sum.apply(whole, self.group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, sent: list[int], arriving: list[int], processes: Any) -> Tensor:
        ctx.way_back = arriving, sent, processes
        result = values.new_empty(sum(arriving))
        distributed.all_to_all_single(result, values.contiguous(), arriving, sent, processes)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


class _Sum(torch.autograd.Function):
    """All members go on to compute the same from the sum, so each knows the others' gradient without asking."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group) -> Tensor:
        ctx.size, total = group.size, values.clone()
        distributed.all_reduce(total, group=group.processes)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.size, None
