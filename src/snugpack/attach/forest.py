"""The forest layout: a pass is one row, and attention goes over its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from snugpack.attach.attention import RunsAttachment
from snugpack.attach.layout import Layout
from snugpack.attention.kept import Kept, KeptLayers
from snugpack.attention.kernels import Kernel
from snugpack.attention.runs import Runs
from snugpack.attention.varlen import ROWS_PER_TOKEN, TILE
from snugpack.plan.batches import Forest, build_forest
from snugpack.plan.bins import fewest_bins
from snugpack.plan.cuts import Cut, cut_flat, cut_tree
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath
from snugpack.plan.worst import branch, twin, unrelated_paths


@dataclass(frozen=True, kw_only=True)
class ForestLayout(Layout):
    """Under ``mode=off`` each path has a pass to itself, which is for losses that cannot do without masks."""

    name: ClassVar[str] = "forest"

    counts_after: int | None = None  # RoBERTa numbers positions from after its pad token, and skips that token
    varlen: tuple[Kernel, ...] = ()  # the card's kernels that have passed the probe
    # For one pass: the kept prefixes that it sees, and where its own keys and values go if it is one.
    earlier: tuple[KeptLayers, ...] = ()
    keep: Kept | None = None

    def cost(self, paths: Sequence[TokenPath]) -> int:
        return find_prefixes(paths).cost() if self.shares else sum(map(len, paths))

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        if self.mode == "off":
            return [Cut([index], len(path)) for index, path in enumerate(paths)]
        if not self.shares:
            return cut_flat(paths, budget)
        # On CUDA a flat pass needs no gather at all, which is worth about a tenth of the step.
        worth = 0.0 if self.mode == "tree" else 0.12 if self.device == "cuda" else 0.005
        return cut_tree(paths, budget, least_saving=worth)

    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        return fewest_bins([self.cost(paths) for paths in samples], budget)

    def build(self, paths: Sequence[TokenPath], share: bool) -> Forest:
        if self.counts_after is not None:
            paths = [
                replace(path, columns={"position_ids": count_after(path.tokens, self.counts_after), **path.columns})
                for path in paths
            ]
        return build_forest(paths, share=share)

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        return [longest] * max(1, size // longest) + [size % longest] * (size > longest and size % longest > 0)

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        """The longest paths, and enough short runs to fill an attention kernel's call with keys and with workspace.

        In a tree, each token of the long paths also has two predictions.
        """
        short = max(0, min(2 * ROWS_PER_TOKEN * size // TILE, size - longest))
        lengths = self.worst_lengths(size - short, longest)
        if not self.shares:
            return unrelated_paths(lengths + [1] * short, vocabulary, self.causal)
        paths = unrelated_paths(lengths, vocabulary, self.causal)
        branches = [branch(paths[0], min(TILE, longest) - 1, number) for number in range(short)]
        return [*paths, *map(twin, paths), *branches]

    def _arrays(self, batch: Forest) -> dict[str, np.ndarray]:
        # Runs keep samples apart. Given a mask, transformers does not try to, and shows each layer's bare rule.
        row = {"input_ids": batch.tokens, "attention_mask": np.ones_like(batch.tokens), "position_ids": batch.positions}
        return {name: values[None] for name, values in (row | batch.columns).items()}

    def attachment(self, batch: Forest) -> RunsAttachment:
        return RunsAttachment(Runs(batch, causal=self.causal, varlen=self.varlen, earlier=self.earlier, keep=self.keep))


def count_after(tokens: np.ndarray, pad_id: int) -> np.ndarray:
    counted = tokens != pad_id
    return pad_id + counted.cumsum(-1) * counted
