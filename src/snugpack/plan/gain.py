"""The gain to expect, from counted multiplications. Backward costs the same multiple in any arm, and is left out.

The peer is the best that a stock trainer does on a card: no padding, and logits only where there is a label.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from snugpack.plan.batches import Batch, Forest
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True, kw_only=True)
class Prices:
    """Multiplications in one forward."""

    token: int  # in all linear layers
    prediction: int  # in the head
    key: int  # in one layer's attention, for a query and a key that it sees
    windows: tuple[int | None, ...]  # for each layer that attends
    causal: bool = True

    def attention(self, seen: np.ndarray) -> float:
        """``seen`` has, for each token, the keys that it would see without a window."""
        layers = (
            (self.windows.count(size), seen if size is None else np.minimum(seen, size)) for size in set(self.windows)
        )
        return self.key * float(sum(count * keys.sum(dtype=np.float64) for count, keys in layers))

    def up_to(self, lengths: np.ndarray) -> np.ndarray:
        """Return what paths of these lengths cost in their layers, in units of a token that sees nothing."""
        keys = np.zeros(len(lengths))
        for size in set(self.windows):
            full = lengths if size is None else np.minimum(lengths, size)  # the most keys that a token sees
            unseen = full * (full - 1) / 2 if self.causal else 0
            keys += self.windows.count(size) * (lengths * full - unseen)
        return lengths + (keys * self.key / self.token).astype(np.int64)

    def seen_in(self, length: int) -> np.ndarray:
        return np.arange(1, length + 1) if self.causal else np.full(length, length)


def peer_cost(paths: Iterable[TokenPath], prices: Prices) -> float:
    own = list(paths)
    seen = np.concatenate([prices.seen_in(len(path)) for path in own])
    return prices.token * len(seen) + prices.attention(seen) + prices.prediction * sum(len(path.at) for path in own)


def batch_cost(batch: Batch, prices: Prices) -> float:
    """Other layouts than the forest attend over whole rows."""
    if not isinstance(batch, Forest):
        seen = np.concatenate([prices.seen_in(len(cells)) for cells in batch.places])
    else:
        sizes = np.diff(batch.offsets)
        seen = batch.positions + 1 if prices.causal else np.repeat(sizes, sizes)
    return prices.token * batch.computed + prices.attention(seen) + prices.prediction * len(batch.predictions.at)
