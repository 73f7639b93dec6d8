"""What a prefix leaves for the passes that hang from it: keys and values, and a hybrid's inputs and states."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.plan.sample import Ints


@dataclass(frozen=True)
class Entry:
    """Tensors with a row for each token of the prefix, or for each of ``tokens``, which are in increasing order."""

    tensors: tuple[Tensor, ...]
    tokens: Ints | None = None


Entries = dict[Hashable, Entry]
"""By the place in the model that they come from, such as an attention layer."""


class Kept:
    """Later passes get detached copies, which collect their gradient. The prefix's own backward then adds that in.

    So the prefix goes backward from its loss like any pass, under either kind of checkpointing, and a loss scale is
    applied once. With ``linked``, later passes get the tensors with their graph, for one backward through all.
    """

    def __init__(self, *, linked: bool = False) -> None:
        self.entries: Entries = {}
        self.calls = 0
        self._linked, self._training, self._open = linked, torch.is_grad_enabled(), True

    def add(self, place: Hashable, *tensors: Tensor, tokens: Ints | None = None) -> None:
        """A checkpointed layer comes twice. If it is reentrant, only the second call has a graph."""
        if not self._open:
            return
        if self._linked and self._training and not torch.is_grad_enabled():
            raise Unpackable("a layer runs without a graph, so a kept prefix would get no gradient")
        self.calls += 1
        if place not in self.entries:
            self.entries[place] = Entry(tensors if self._linked else tuple(map(self._leaf, tensors)), tokens)
        for tensor, leaf in zip(tensors, self.entries[place].tensors, strict=True):
            if tensor.requires_grad and not self._linked:
                tensor.register_hook(partial(_add_collected, leaf))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for entry in self.entries.values() for tensor in entry.tensors]

    def close(self) -> None:
        """A checkpointed layer's graph refers to this object, which must not refer back to the graph."""
        self.entries, self._open = {}, False

    def _leaf(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad or (self._training and not torch.is_grad_enabled()))
        leaf.grad_dtype = torch.promote_types(leaf.dtype, torch.float32)  # it is a sum over many passes
        return leaf


def _add_collected(leaf: Tensor, grad: Tensor) -> Tensor:
    collected, leaf.grad = leaf.grad, None
    return grad if collected is None else collected.add_(grad).to(grad.dtype)


class Seen:
    """The ``tokens`` of one kept prefix that a later pass sees. ``None`` stands for all of them."""

    def __init__(self, kept: Kept, tokens: Ints | None = None) -> None:
        self._entries, self._tokens = kept.entries, tokens
        self._indices: dict[tuple[bytes, torch.device], Tensor] = {}  # which layers have in common

    def __len__(self) -> int:
        return len(next(iter(self._entries.values())).tensors[0] if self._tokens is None else self._tokens)

    def at(self, place: Hashable, wanted: Ints | None = None) -> tuple[Tensor, ...]:
        """Return what was kept at a place in the model, for the seen tokens or for the ``wanted`` ones among them."""
        if place not in self._entries:
            raise Unpackable("a layer mixes tokens that did not in the kept prefix")
        entry, rows = self._entries[place], self._tokens
        if wanted is not None:
            rows = wanted if rows is None else rows[wanted]
        if rows is None:
            return entry.tensors
        if entry.tokens is not None:
            rows = np.searchsorted(entry.tokens, rows)
        return tuple(self._select(tensor, rows) for tensor in entry.tensors)

    def _select(self, tensor: Tensor, rows: Ints) -> Tensor:
        key = rows.tobytes(), tensor.device
        if key not in self._indices:
            self._indices[key] = to_device(rows, tensor.device)
        select = _Select.apply if tensor.is_leaf and tensor.requires_grad else _select_rows
        return select(tensor, self._indices[key])


def kept_rows(earlier: Sequence[Seen], place: Hashable, wanted: Ints) -> list[Tensor]:
    """Return what was kept of some of the tokens that a pass sees. ``wanted`` counts on from prefix to prefix."""
    parts, first = [], 0
    for seen in earlier:
        own = wanted[(wanted >= first) & (wanted < first + len(seen))]
        if len(own):
            parts.append(seen.at(place, own - first))
        first += len(seen)
    return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


def _select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows)


class _Select(torch.autograd.Function):
    """Autograd would make a gradient of the whole prefix's size for each pass. This adds the rows' where they are."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, rows: Tensor) -> Tensor:
        ctx.leaf, ctx.rows = leaf, rows
        return _select_rows(leaf, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        leaf = ctx.leaf
        if leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf, dtype=leaf.grad_dtype)
        leaf.grad.index_add_(0, ctx.rows, grad.to(leaf.grad_dtype))
        return None, None
