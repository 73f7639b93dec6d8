"""A forest's runs, on their way to every attention layer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.dense import dense_batches
from snugpack.attention.gather import KernelBatch, gathered_attention
from snugpack.attention.kernels import Heads, Kernel, kernel_heads
from snugpack.attention.rule import Scoring
from snugpack.attention.varlen import InPlace, varlen_batches
from snugpack.plan.batches import Forest


class Runs:
    """Chooses a kernel for each layer, and keeps the index tensors that layers have in common."""

    def __init__(self, forest: Forest, *, causal: bool, varlen: tuple[Kernel, ...] = ()) -> None:
        """``varlen`` are the kernels to prefer to dense batches, the best first."""
        self.forest, self.causal, self.varlen = forest, causal, varlen
        self.layers: set[nn.Module] = set()  # those that have attended to these runs
        self.heads: set[Heads] = set()  # of those that a kernel could serve
        self.longest = int(forest.positions.max()) + 1
        earlier = [len(sees) for sees in forest.sees]
        self._flat = not any(earlier)
        sizes = np.diff(forest.offsets)
        counts = np.arange(len(forest.tokens)) + np.repeat(earlier - forest.offsets[:-1], sizes)
        self._gaps = bool((counts != forest.positions).any())  # some token does not see every earlier position
        self._batches: dict[tuple[Kernel | None, torch.device], list[KernelBatch]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """``[tokens, heads, dim]`` in, and out. Keys and values may have fewer heads."""
        kind = q.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else q.dtype
        q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
        scoring = replace(scoring, rule=scoring.rule.within(self.longest))
        kernel = self._kernel(kernel_heads(q, k, v, sinks, scoring), scoring)
        if (key := (kernel, q.device)) not in self._batches:
            forest, device = self.forest, q.device
            self._batches[key] = [
                *(varlen_batches(forest, kernel, device) if kernel else dense_batches(forest, self.causal, device))
            ]
        batches = self._batches[key]
        with torch.autocast(kind, enabled=False):
            if kernel and self._flat and len(batches) == 1:
                return InPlace.apply(q, k, v, batches[0], scoring)
            return gathered_attention(q, k, v, sinks, batches, scoring)

    def _kernel(self, heads: Heads | None, scoring: Scoring) -> Kernel | None:
        if heads is None:
            return None
        self.heads.add(heads)
        return next((kernel for kernel in self.varlen if kernel.serves(heads, scoring, self._gaps)), None)
