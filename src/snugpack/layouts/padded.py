"""The layouts that leave the stock model as it is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from snugpack.layouts.base import Layout
from snugpack.plan.batches import Padded, build_padded
from snugpack.plan.cuts import Cut, cut_padded
from snugpack.plan.sample import PADDING, TokenPath


@dataclass(frozen=True, kw_only=True)
class PaddedLayout(Layout):
    """The stock model on padded rows: sorted by length, or under ``mode=off`` in the stock trainer's micro-batches."""

    name: ClassVar[str] = "padded"
    packs: ClassVar[bool] = False

    pad_id: int = 0

    @property
    def shares(self) -> bool:
        return False

    def cost(self, paths: Sequence[TokenPath]) -> int:
        return len(paths) * max(map(len, paths))

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        return cut_padded(paths, budget, rows=(micro_batch or len(paths)) if self.mode == "off" else None)

    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        longest, rows = [max(paths, key=len) for paths in samples], max(map(len, samples), default=1)
        return [cut.members for cut in PaddedLayout.cut(self, longest, budget // rows, micro_batch)]

    def build(self, paths: Sequence[TokenPath], share: bool) -> Padded:
        return build_padded(paths, self.pad_id)

    def _arrays(self, batch: Padded) -> dict[str, np.ndarray]:
        mask = np.arange(batch.tokens.shape[1]) < batch.lengths[:, None]
        return {"input_ids": batch.tokens, "attention_mask": mask.astype(np.int64), **batch.columns}


@dataclass(frozen=True, kw_only=True)
class SingleLayout(PaddedLayout):
    """Each path in a pass of its own, for a model whose tokens depend on what follows them, padding included."""

    name: ClassVar[str] = "single"

    def cost(self, paths: Sequence[TokenPath]) -> int:
        tokens = sum(map(len, paths))
        return tokens + (1 << 40) if len(paths) > 1 else tokens  # no budget holds two

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        return [Cut([index], len(path)) for index, path in enumerate(paths)]

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        return [longest]


@dataclass(frozen=True, kw_only=True)
class AsGivenLayout(PaddedLayout):
    """Rows keep the padding that they came with, and get no more: the output at padding can depend on a row's width."""

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        alike: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            alike[len(path), "position_ids" in path.columns].append(index)
        cuts = []
        for members in alike.values():
            # Each row gets its own pictures' pixels, in the stock model's way.
            limit = 1 if any(paths[index].pictures for index in members) else budget
            for cut in cut_padded([paths[index] for index in members], limit):
                cuts.append(replace(cut, members=[members[place] for place in cut.members]))
        return cuts

    def _arrays(self, batch: Padded) -> dict[str, np.ndarray]:
        return super()._arrays(batch) | {"attention_mask": 1 - batch.columns.get(PADDING, np.zeros_like(batch.tokens))}
