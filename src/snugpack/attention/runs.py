"""A forest's runs, on their way to every attention layer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.dense import dense_batches
from snugpack.attention.gather import KernelBatch, gathered_attention
from snugpack.attention.rule import Scoring
from snugpack.attention.varlen import can_use_varlen, varlen_batches
from snugpack.plan.batches import Forest


class Runs:
    """Chooses a kernel for each layer, and keeps the index tensors that layers have in common."""

    def __init__(self, forest: Forest, *, causal: bool, varlen: bool) -> None:
        self.forest, self.causal, self.varlen = forest, causal, varlen
        self.layers: set[nn.Module] = set()  # those that have attended to these runs
        self.longest = int(forest.positions.max()) + 1
        earlier = [len(sees) for sees in forest.sees]
        self._flat = not any(earlier)
        sizes = np.diff(forest.offsets)
        counts = np.arange(len(forest.tokens)) + np.repeat(earlier - forest.offsets[:-1], sizes)
        self._gaps = bool((counts != forest.positions).any())  # some token does not see every earlier position
        self._batches: dict[tuple[bool, torch.device], list[KernelBatch]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """``[tokens, heads, dim]`` in, and out. Keys and values may have fewer heads."""
        kind = q.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else q.dtype
        q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
        scoring = replace(scoring, rule=scoring.rule.within(self.longest))
        varlen = self.varlen and can_use_varlen(q, v, sinks, scoring, self._gaps)
        if (key := (varlen, q.device)) not in self._batches:
            forest = self.forest
            self._batches[key] = [
                *(varlen_batches(forest, q.device) if varlen else dense_batches(forest, self.causal, q.device))
            ]
        batches = self._batches[key]
        with torch.autocast(kind, enabled=False):
            if varlen and self._flat:  # each run's keys are already in place
                return batches[0].attend(q, k, v, sinks, scoring)
            return gathered_attention(q, k, v, sinks, batches, scoring)
