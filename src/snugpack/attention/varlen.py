"""A pass's runs in calls of a variable-length kernel, each of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.kernels import Grads, Kernel, Sizes
from snugpack.attention.rule import Scoring
from snugpack.devices import to_device
from snugpack.plan.batches import Forest

# Backward's workspace has rows for each run: one tile of them under flash, and else the tiles of the longest run.
TILE = 128
ROWS_PER_TOKEN = 4  # gathered keys in one call, and such rows, for each token of the pass
_LEAST_ROWS = 2048


@dataclass(frozen=True)
class VarlenBatch:
    """Runs, with the queries and the keys of each laid end to end."""

    kernel: Kernel
    queries: Tensor
    keys: Tensor
    sizes: Sizes
    real: None = None  # no query is padding

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
        """Gathered ``[tokens, heads, dim]`` in, and out, followed by what backward needs."""
        return self.kernel.forward(q, k, v, self.sizes, scoring)

    def backward(self, grad: Tensor, *tensors: Tensor, scoring: Scoring) -> Grads:
        """``tensors`` are forward's inputs and results."""
        return self.kernel.backward(grad, *tensors, sizes=self.sizes, scoring=scoring)


class InPlace(torch.autograd.Function):
    """One batch that holds a whole flat pass, whose keys need no gathering."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: VarlenBatch, scoring: Scoring) -> Tensor:
        out, *kept = batch.forward(q, k, v, scoring)
        ctx.save_for_backward(q, k, v, out, *kept)
        ctx.batch, ctx.scoring = batch, scoring
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            return *ctx.batch.backward(grad.contiguous(), *ctx.saved_tensors, scoring=ctx.scoring), None, None


def varlen_batches(forest: Forest, kernel: Kernel, device: torch.device) -> list[VarlenBatch]:
    """A lone batch has the runs in the pass's order."""
    offsets = forest.offsets.tolist()
    queries = list(map(np.arange, offsets, offsets[1:]))
    keys = [np.concatenate(parts) for parts in zip(forest.sees, queries, strict=True)]
    tiles = -(-np.diff(offsets) // TILE) if kernel.pads_to_longest else np.ones(len(keys), dtype=np.int64)
    limit = max(_LEAST_ROWS, ROWS_PER_TOKEN * len(forest.tokens) + len(forest.earlier))
    return [
        _batch(kernel, [queries[run] for run in group], [keys[run] for run in group], device)
        for group in _groups((tiles * TILE).tolist(), list(map(len, keys)), limit)
    ]


def _groups(rows: list[int], keys: list[int], limit: int) -> list[list[int]]:
    """Runs of similar length go together, so that all groups' padding is less than their runs."""
    if len(rows) * max(rows) <= limit and sum(keys) <= limit:
        return [list(range(len(rows)))]
    groups: list[list[int]] = []
    longest = held = 0
    for run in sorted(range(len(rows)), key=lambda run: -rows[run]):
        held += keys[run]
        if not groups or held > limit or (len(groups[-1]) + 1) * longest > limit or 2 * rows[run] < longest:
            groups.append([])
            longest, held = rows[run], keys[run]
        groups[-1].append(run)
    return [sorted(group) for group in groups]


def _batch(
    kernel: Kernel, queries: Sequence[np.ndarray], keys: Sequence[np.ndarray], device: torch.device
) -> VarlenBatch:
    query_counts, key_counts = ([len(run) for run in side] for side in (queries, keys))
    query_offsets, key_offsets = (
        to_device(np.cumsum([0, *counts], dtype=np.int32), device) for counts in (query_counts, key_counts)
    )
    return VarlenBatch(
        kernel=kernel,
        queries=to_device(np.concatenate(queries), device),
        keys=to_device(np.concatenate(keys), device),
        sizes=Sizes(query_offsets, key_offsets, max(query_counts), max(key_counts)),
    )
