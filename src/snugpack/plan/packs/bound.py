"""Lower bounds on the number of packs that need no solver."""

import numpy as np

from snugpack.plan.packs.histogram import Histogram


def counting_bound(histogram: Histogram, capacity: int, depth: int) -> int:
    """The best of two arguments, each made for every length ``s`` about the samples of at least that length.

    No pack holds more than ``capacity // s`` of them, nor more than ``depth``. And one that is longer than
    ``capacity - s`` shares its pack with none of them, while the others need room for their tokens (Martello and
    Toth's L2).
    """
    sizes, counts = histogram.sizes, histogram.counts
    samples_from = np.append(np.cumsum(counts[::-1])[::-1], 0)
    tokens_from = np.append(np.cumsum((sizes * counts)[::-1])[::-1], 0)
    by_count = -(-samples_from[:-1] // np.minimum(capacity // sizes, depth))

    short = np.arange(np.searchsorted(sizes, capacity // 2, side="right"))
    alone = np.searchsorted(sizes, capacity - sizes[short], side="right")
    by_room = samples_from[alone] - (tokens_from[alone] - tokens_from[short]) // capacity
    return int(max(by_count.max(), by_room.max(initial=0)))
