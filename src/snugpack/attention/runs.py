"""A forest's runs, on their way to every attention layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.dense import DenseBatch, Run, dense_batches
from snugpack.attention.gather import Method, gathered_attention
from snugpack.attention.kept import Kept, Seen
from snugpack.attention.kernels import Heads, Kernel, kernel_heads
from snugpack.attention.methods import KeptSums, Recomputed, Tiled, Widened
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.tiles import Tile, cut_tiles
from snugpack.attention.varlen import InPlace, VarlenBatch, varlen_batches
from snugpack.plan.batches import Forest
from snugpack.private.torch import cpu_has_amx


class Runs:
    """Chooses a kernel for each layer, and keeps the index tensors that layers have in common."""

    def __init__(
        self,
        forest: Forest,
        *,
        causal: bool,
        varlen: tuple[Kernel, ...] = (),
        earlier: Sequence[Seen] = (),
        keep: Kept | None = None,
    ) -> None:
        """``varlen`` are the kernels to prefer to dense batches, the best first.

        ``earlier`` has the keys and values of the kept prefixes that the forest sees, and ``keep`` is given its own.
        """
        self.forest, self.causal, self.varlen, self.earlier, self.keep = forest, causal, varlen, earlier, keep
        self.width = len(forest.tokens)  # of the row that the model is given
        self.layers: set[nn.Module] = set()  # those that have attended to these runs
        self.heads: set[Heads] = set()  # of those that a kernel could serve
        self.longest = int(forest.positions.max()) + 1
        seen = [len(sees) for sees in forest.sees]
        self._flat = not any(seen)
        sizes = np.diff(forest.offsets)
        counts = np.arange(len(forest.tokens)) + np.repeat(seen - forest.offsets[:-1], sizes)
        self._gaps = bool((counts != forest.positions).any())  # some token does not see every earlier position
        self._dense: dict[torch.device, list[DenseBatch]] = {}
        self._varlen: dict[tuple[Kernel, torch.device], list[VarlenBatch]] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring, layer: Any = None
    ) -> Tensor:
        """``[tokens, heads, dim]`` in, and out. Keys and values may have fewer heads, and are kept by ``layer``."""
        device, dtype = q.device, self.dtype_for(q)
        q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
        if self.keep is not None:
            self.keep.add(layer, k, v)
        pairs = [(k, v), *(seen.at(layer) for seen in self.earlier)]
        scoring = replace(scoring, rule=scoring.rule.within(self.longest))
        with torch.autocast(device.type, enabled=False):
            kernel = self._kernel(kernel_heads(q, k, v, sinks, scoring), scoring)
            if kernel:
                if (kernel, device) not in self._varlen:
                    self._varlen[kernel, device] = varlen_batches(self.forest, kernel, device)
                batches = self._varlen[kernel, device]
                if self._flat and len(batches) == 1 and sinks is None:
                    return InPlace.apply(q, k, v, batches[0], scoring)
                method: Method = KeptSums(batches, scoring)
            else:
                method = self._dense_method(q, v, sinks, scoring)
                if device.type == "cpu" and q.element_size() == 2 and not cpu_has_amx():
                    method = Widened(method)
            return gathered_attention(method, q, pairs, sinks)

    @staticmethod
    def dtype_for(q: Tensor) -> torch.dtype:
        kind = q.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else q.dtype

    def _dense_method(self, q: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Method:
        simple = sinks is None and scoring.softcap is None and not scoring.dropout and q.shape[-1] == v.shape[-1]
        flash = simple and q.device.type == "cpu"
        if flash and scoring.rule == Rule() and self._tiles[0]:
            return Tiled(*self._tiles, scoring)
        if q.device not in self._dense:
            self._dense[q.device] = dense_batches(self._runs, self.forest.key_positions, self.causal, q.device)
        return (KeptSums if flash else Recomputed)(self._dense[q.device], scoring)

    @cached_property
    def _runs(self) -> list[Run]:
        offsets = self.forest.offsets.tolist()
        return list(zip(offsets, offsets[1:], self.forest.sees, strict=False))

    @cached_property
    def _tiles(self) -> tuple[list[Tile], list[DenseBatch]]:
        tiles, rest = cut_tiles(self._runs)
        return tiles, dense_batches(rest, self.forest.key_positions, True, torch.device("cpu")) if tiles else []

    def _kernel(self, heads: Heads | None, scoring: Scoring) -> Kernel | None:
        if heads is None:
            return None
        self.heads.add(heads)
        return next((kernel for kernel in self.varlen if kernel.serves(heads, scoring, self._gaps)), None)
