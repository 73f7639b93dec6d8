"""From patterns to packs of sample numbers, in random order."""

import numpy as np
from numba import njit

from snugpack.plan.packs.histogram import Patterns
from snugpack.plan.sample import Ints


def shuffled(patterns: Patterns, kinds: Ints, counts: Ints, seed: int) -> tuple[Ints, Ints]:
    """The samples of every pack, and where each pack starts. The seed orders the packs and says who meets whom."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(np.repeat(np.arange(len(patterns.repeats)), patterns.repeats))
    indices, offsets = rng.random(len(kinds)), np.empty(len(order) + 1, np.int64)
    return _draw(kinds, counts, patterns.kinds, patterns.offsets, order, indices, offsets), offsets


@njit(cache=True)
def _draw(kinds: Ints, counts: Ints, slots: Ints, starts: Ints, order: Ints, chance: np.ndarray, offsets: Ints) -> Ints:
    # A counting sort by kind in which each sample trades places with a random earlier one of its kind.
    first = np.cumsum(counts) - counts
    end = first.copy()
    by_kind = np.empty(len(kinds), np.int64)
    for sample, kind in enumerate(kinds):
        other = first[kind] + int(chance[sample] * (end[kind] - first[kind] + 1))
        by_kind[end[kind]] = by_kind[other]
        by_kind[other] = sample
        end[kind] += 1

    indices = np.empty(len(kinds), np.int64)
    offsets[0] = filled = 0
    for pack, pattern in enumerate(order):
        for slot in range(starts[pattern], starts[pattern + 1]):
            kind = slots[slot]
            indices[filled] = by_kind[first[kind]]
            first[kind] += 1
            filled += 1
        offsets[pack + 1] = filled
    return indices
