"""Long runs and long shared prefixes on a CPU, in rectangles that need neither a mask nor padding.

All the queries under a prefix meet its keys in one call. Each query's results over its several sets of keys are
merged by their log-sum-exp, and given the merged one, the kernel's backward is right for each set alone.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugpack.attention.dense import Run
from snugpack.plan.prefixes import common_length
from snugpack.plan.sample import Ints
from snugpack.private.torch import operator

_LONG_RUN = 512  # tokens; shorter ones waste less of the masked triangle in small blocks
_LEAST_KEYS, _LEAST_CELLS = 64, 1 << 14  # of a rectangle that is worth a call
_MOST_QUERIES = 1024  # in one rectangle, which bounds the memory that it borrows


@dataclass(frozen=True)
class Tile:
    """Consecutive queries that see all of ``keys``; or if ``causal``, a run and its own keys."""

    queries: slice
    keys: slice | Tensor
    causal: bool = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """From the pass's ``[tokens, heads, dim]``, the output and the log-sum-exp at these queries."""
        q, shape = q[self.queries], _Shape(self, q, k)
        out, log_sum = operator("cpu flash")(
            shape.fold(q), shape.repeat(k[self.keys]), shape.repeat(v[self.keys]), 0.0, self.causal, scale=scale
        )
        return shape.unfold(out), shape.unfold(log_sum[..., None])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients at these queries and keys."""
        shape = _Shape(self, q, k)
        grad, q, out, log_sum = (shape.fold(x[self.queries]) for x in (grad, q, out, log_sum))
        grad_q, *others = operator("cpu flash backward")(
            *(grad, q, shape.repeat(k[self.keys]), shape.repeat(v[self.keys]), out, log_sum[..., 0].contiguous()),
            *(0.0, self.causal),
            scale=scale,
        )
        grad_k, grad_v = (x.transpose(1, 2).sum(0, dtype=log_sum.dtype) for x in others)
        return shape.unfold(grad_q), grad_k, grad_v


class _Shape:
    """``[parts, key heads, rows, dim]``, in which the queries of one key head are rows.

    The kernel is fastest on many rows, and its backward gives each thread whole heads of whole parts.
    """

    def __init__(self, tile: Tile, q: Tensor, k: Tensor) -> None:
        self.tokens, self.heads = tile.queries.stop - tile.queries.start, k.shape[1]
        self.group, threads = q.shape[1] // self.heads, torch.get_num_threads()
        self.parts = self.group if tile.causal else min(4, threads // math.gcd(threads, self.heads))
        self.padding = -self.tokens * self.group % self.parts

    def fold(self, x: Tensor) -> Tensor:
        rows = x.unflatten(1, (self.heads, self.group)).permute(1, 2, 0, 3).flatten(1, 2)
        rows = functional.pad(rows, (0, 0, 0, self.padding)) if self.padding else rows
        return rows.unflatten(1, (self.parts, -1)).transpose(0, 1)

    def unfold(self, x: Tensor) -> Tensor:
        rows = x.transpose(0, 1).flatten(1, 2)[:, : self.tokens * self.group]
        return rows.unflatten(1, (self.group, self.tokens)).flatten(0, 1).transpose(0, 1)

    def repeat(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).expand(self.parts, -1, -1, -1)


def cut_tiles(runs: list[Run]) -> tuple[list[Tile], list[Run]]:
    """The tiles, with the causal ones first; and the runs that have none of those, with the keys that are left."""
    if all(end - start < _LONG_RUN and len(sees) < _LEAST_KEYS for start, end, sees in runs):
        return [], runs
    alike = np.array([0, *(common_length(before[2], after[2]) for before, after in pairwise(runs))])
    tiles, short, pending = list[Tile](), [], [(0, len(runs), 0)]
    while pending:
        first, last, done = pending.pop()
        (start, _, sees), end, alone = runs[first], runs[last - 1][1], last - first == 1
        common = len(sees) if alone else int(alike[first + 1 : last].min())
        long, keys = alone and end - start >= _LONG_RUN, sees[done:common]
        if len(keys) and (long or (len(keys) >= _LEAST_KEYS and len(keys) * (end - start) >= _LEAST_CELLS)):
            edges = np.linspace(start, end, 1 - (start - end) // _MOST_QUERIES, dtype=np.int64).tolist()
            tiles += [Tile(slice(*span), _index(keys)) for span in pairwise(edges)]
            done = common
        if long:
            tiles.append(Tile(slice(start, end), slice(start, end), causal=True))
        elif alone:
            short.append((start, end, sees[done:]))
        else:
            edges = [first, *(np.flatnonzero(alike[first + 1 : last] == common) + first + 1).tolist(), last]
            pending += [(low, high, done) for low, high in pairwise(edges)]
    return sorted(tiles, key=lambda tile: not tile.causal), short


def _index(keys: Ints) -> slice | Tensor:
    return slice(int(keys[0]), int(keys[-1]) + 1) if (np.diff(keys) == 1).all() else torch.from_numpy(keys)
