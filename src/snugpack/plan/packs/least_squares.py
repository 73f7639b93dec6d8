"""NNLSHP of Krell et al.: the mix of exactly full packs whose lengths come closest to the histogram."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from snugpack.plan.packs.greedy import longest_pack_first
from snugpack.plan.packs.histogram import Histogram, Patterns
from snugpack.plan.packs.seat import seat
from snugpack.plan.sample import Ints

DEEPEST = 3
GRID = 512  # patterns grow with the square of the capacity, so a longer one is divided into this many cells

# The paper's weights: a missing sample of a few tokens is little padding, so its error counts for less.
_SHORT, _SHORT_WEIGHT = 8, 0.09
_ROUNDS = 100


def least_squares(histogram: Histogram, capacity: int, depth: int) -> Patterns:
    depth = min(depth, DEEPEST)
    cells = min(capacity, GRID)
    widths = np.arange(cells + 1) * capacity // cells
    wanted = np.bincount(np.searchsorted(widths, histogram.sizes), histogram.counts, cells + 1).astype(np.float64)

    # Every way to write the capacity as a + b + c with a >= b >= c, where 0 is no sample.
    b, c = np.tril_indices(cells // 2 + 1)
    full = np.stack([cells - b - c, b, c], axis=1)
    full = full[(full[:, 0] >= b) & (np.count_nonzero(full, axis=1) <= depth)]

    weights = np.where(np.arange(cells + 1) <= _SHORT, _SHORT_WEIGHT, 1.0)
    weights[0] = 0
    repeats = np.rint(_mix(full, weights, wanted)).astype(np.int64)

    slots = Patterns(full[full > 0], np.append(0, np.cumsum(np.count_nonzero(full, axis=1))), repeats)
    seated, rest = seat(histogram, slots, widths, capacity, depth, eager=False)
    return seated + longest_pack_first(rest, capacity, 1)  # as in the paper, what is left over is not combined


def _mix(patterns: Ints, weights: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.float64]:
    """The non-negative mix of patterns with the least weighted error.

    Few patterns end up in it, so it is solved over a working set, which takes in those that would lower the error most.
    """
    mix, residual = np.zeros(len(patterns)), wanted * weights
    for _ in range(_ROUNDS):
        gain = (residual * weights)[patterns].sum(axis=1)
        if gain.max() <= 1e-9 * wanted.max():
            break
        ranked = np.argsort(-gain, kind="stable")
        best_with_each = ranked[np.unique(patterns[ranked], return_index=True)[1] // DEEPEST]
        chosen = np.union1d(np.flatnonzero(mix), best_with_each)
        holds = np.zeros((len(weights), len(chosen)))
        np.add.at(holds, (patterns[chosen], np.arange(len(chosen))[:, None]), weights[patterns[chosen]])
        mix[chosen] = nnls(holds, wanted * weights, maxiter=100 * len(chosen))[0]
        residual = wanted * weights - holds @ mix[chosen]
    return mix
