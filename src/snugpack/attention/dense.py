"""Attention on runs of similar size, padded into small batches. It works on every device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugpack.attention.rule import Scoring
from snugpack.devices import to_device, without_cudnn_attention
from snugpack.plan.sample import Ints
from snugpack.private.torch import operator

_CELLS = 1 << 21  # query-key pairs in one batch; with _KEYS, this bounds the memory that attention borrows
_KEYS = 8192
_QUERIES = 192  # longer causal runs are cut into blocks, so that little of the masked triangle is computed

Run = tuple[int, int, Ints]
"""Where a run starts and ends, and the earlier keys that it sees."""


@dataclass(frozen=True)
class DenseBatch:
    """``rows`` blocks of queries and their keys, as flat indices into the pass. Padding repeats a row's last index."""

    queries: Tensor  # [rows * width]
    keys: Tensor  # [rows * depth]
    real: Tensor | None  # which of the queries are not padding; None if all
    query_positions: Tensor  # [rows, 1, width, 1]
    key_positions: Tensor  # [rows, 1, 1, depth]; -1 for padding
    plain: bool  # every row is a whole run that sees nothing earlier, so that is_causal can stand for the mask

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """Gathered ``[tokens, heads, dim]`` in, and out."""
        q, k, v = self.shaped(q, k, v)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        if scoring.softcap is None and sinks is None:
            mask, causal = self.mask(scoring, q.dtype)
            with without_cudnn_attention():  # backward may call this outside the pass
                out = functional.scaled_dot_product_attention(
                    q, k, v, mask, scoring.dropout, causal, scale=scoring.scale
                )
            return flattened(out)
        scores = (q @ k.mT).float() * scoring.scale
        if scoring.softcap is not None:
            scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
        scores = scores.masked_fill(~self._seen(scoring), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
        weights = functional.dropout(scores.softmax(-1)[..., : k.shape[2]], scoring.dropout)
        return flattened(weights.to(v.dtype) @ v)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
        """``attend`` through the kernel behind SDPA on a CPU, which also returns the log-sum-exp."""
        mask, causal = self.mask(scoring, q.dtype)
        out, log_sum = operator("cpu flash")(*self.shaped(q, k, v), 0.0, causal, attn_mask=mask, scale=scoring.scale)
        return flattened(out), log_sum

    def backward(self, grad: Tensor, *tensors: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
        """``tensors`` are forward's inputs and results."""
        mask, causal = self.mask(scoring, grad.dtype)
        grads = operator("cpu flash backward")(
            *self.shaped(grad, *tensors[:-1]), tensors[-1], 0.0, causal, attn_mask=mask, scale=scoring.scale
        )
        return tuple(map(flattened, grads))

    def shaped(self, *tensors: Tensor) -> list[Tensor]:
        """``[rows * n, heads, dim]`` as ``[rows, heads, n, dim]``."""
        return [x.unflatten(0, (len(self.query_positions), -1)).transpose(1, 2) for x in tensors]

    def mask(self, scoring: Scoring, dtype: torch.dtype) -> tuple[Tensor | None, bool]:
        """SDPA's ``attn_mask`` and ``is_causal``. Masks are built at each use, since all together are quadratic."""
        rule = scoring.rule
        if self.plain and rule.window is None and rule.chunk is None and (rule.causal or self.real is None):
            return None, rule.causal
        return torch.where(self._seen(scoring), 0.0, -torch.inf).to(dtype), False

    def _seen(self, scoring: Scoring) -> Tensor:
        return scoring.rule.sees(self.query_positions, self.key_positions) & (self.key_positions >= 0)


def flattened(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def dense_batches(runs: Sequence[Run], positions: Ints, causal: bool, device: torch.device) -> list[DenseBatch]:
    """``positions`` are those of all keys."""
    blocks = sorted(_blocks(runs, causal), key=lambda block: (len(block[0]) == len(block[1]), *map(len, block)))
    # What one more kernel call costs, in query-key pairs.
    call = 2048 if device.type == "cpu" else 1 << 17
    groups: list[list[tuple[Ints, Ints]]] = []
    width = depth = 0
    for block in blocks:
        queries, keys = map(len, block)
        rows = len(groups[-1]) if groups else 0
        grown = (rows + 1) * max(width, queries) * max(depth, keys)
        waste = grown - rows * width * depth - queries * keys
        if not groups or waste > call or grown > _CELLS or (rows + 1) * max(depth, keys) > _KEYS:
            groups.append([])
            width = depth = 0
        groups[-1].append(block)
        width, depth = max(width, queries), max(depth, keys)
    return [_batch(group, positions, device) for group in groups]


def _blocks(runs: Sequence[Run], causal: bool) -> list[tuple[Ints, Ints]]:
    blocks = []
    for start, end, sees in runs:
        keys = np.concatenate([sees, np.arange(start, end)])
        most = _QUERIES if causal else max(_QUERIES, _CELLS // len(keys))
        for queries in np.array_split(keys[len(sees) :], -(-(end - start) // most)):
            blocks.append((queries, keys[: len(keys) - (end - 1 - queries[-1])] if causal else keys))
    return blocks


def _batch(group: Sequence[tuple[Ints, Ints]], positions: Ints, device: torch.device) -> DenseBatch:
    queries, real_queries = _stack([block[0] for block in group])
    keys, real_keys = _stack([block[1] for block in group])
    return DenseBatch(
        queries=to_device(queries.ravel(), device),
        keys=to_device(keys.ravel(), device),
        real=None if real_queries.all() else to_device(np.flatnonzero(real_queries), device),
        query_positions=to_device(positions[queries].astype(np.int32)[:, None, :, None], device),
        key_positions=to_device(np.where(real_keys, positions[keys], -1).astype(np.int32)[:, None, None, :], device),
        plain=all(len(block[0]) == len(block[1]) for block in group),
    )


def _stack(rows: Sequence[Ints]) -> tuple[Ints, np.ndarray]:
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max())
    starts = np.cumsum(lengths)[:, None] - lengths
    return np.concatenate(rows)[starts + np.minimum(columns, lengths - 1)], columns < lengths
