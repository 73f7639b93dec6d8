"""Attention on CUDA through PyTorch's built-in variable-length kernels."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.rule import Scoring
from snugpack.devices import to_device
from snugpack.plan.batches import Forest

_KEYS_PER_TOKEN = 4  # gathered keys in one call, for each token of the pass


@dataclass(frozen=True)
class VarlenBatch:
    """Consecutive runs, and the keys of each laid end to end."""

    queries: Tensor
    keys: Tensor
    query_offsets: Tensor  # int32 [runs + 1]
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    real: None = None  # no query is padding

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """Gathered ``[tokens, heads, dim]`` in, and out. Both kernels align the causal rule to the last key."""
        rule = scoring.rule
        sizes = (self.query_offsets, self.key_offsets, self.most_queries, self.most_keys)
        if has_flash(q):
            window = {}
            if rule.window is not None:
                reach = rule.window - 1
                window = {"window_size_left": reach, "window_size_right": 0 if rule.causal else reach}
            flash = torch.ops.aten._flash_attention_forward
            return flash(q, k, v, *sizes, scoring.dropout, rule.causal, False, scale=scoring.scale, **window)[0]
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        efficient = torch.ops.aten._efficient_attention_forward
        mask_type = 2 if rule.causal else 0
        return efficient(q[None], k[None], v[None], None, *sizes, 0.0, mask_type, True, scale=scoring.scale)[0][0]


def has_flash(q: Tensor) -> bool:
    return q.dtype != torch.float32 and q.shape[-1] <= 256 and _capability(q.device) >= (8, 0)


def can_use_varlen(q: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring, gaps: bool) -> bool:
    """``gaps``: some run does not see all earlier positions, so a window cannot be counted in keys."""
    rule = scoring.rule
    if sinks is not None or scoring.softcap is not None or rule.chunk is not None:
        return False
    if q.dtype == torch.float64 or q.shape[-1] % 8 or q.shape[-1] != v.shape[-1]:
        return False
    if has_flash(q):
        # Above 192 wide, flash has no backward with dropout on most cards.
        return not (gaps and rule.window is not None) and not (scoring.dropout and q.shape[-1] > 192)
    return (
        rule.window is None and not scoring.dropout and (q.dtype != torch.bfloat16 or _capability(q.device) >= (8, 0))
    )


def varlen_batches(forest: Forest, device: torch.device) -> list[VarlenBatch]:
    offsets = forest.offsets.tolist()
    keys = [np.concatenate([sees, np.arange(offsets[r], offsets[r + 1])]) for r, sees in enumerate(forest.sees)]
    firsts, held = [0], 0
    for run, own in enumerate(keys):
        held += len(own)
        if held > _KEYS_PER_TOKEN * len(forest.tokens):
            firsts.append(run)
            held = len(own)

    batches = []
    for first, last in zip(firsts, [*firsts[1:], len(keys)], strict=True):
        query_offsets = forest.offsets[first : last + 1] - offsets[first]
        key_offsets = np.cumsum([0, *map(len, keys[first:last])])
        batches.append(
            VarlenBatch(
                queries=torch.arange(offsets[first], offsets[last], device=device),
                keys=to_device(np.concatenate(keys[first:last]), device),
                query_offsets=to_device(query_offsets.astype(np.int32), device),
                key_offsets=to_device(key_offsets.astype(np.int32), device),
                most_queries=int(np.diff(query_offsets).max()),
                most_keys=int(np.diff(key_offsets).max()),
            )
        )
    return batches


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
