"""The cutting-stock linear programme, solved by column generation (Gilmore and Gomory).

    minimise the number of packs, over all patterns, such that every length gets as many slots as it has samples

Each round solves this over the patterns found so far. Its dual prices say what a sample of each length costs, and a
knapsack finds patterns that are worth more than the one pack they take. Prices also prove a bound: if no pack is worth
more than ``w`` and all samples together are worth ``W``, then at least ``W / w`` packs are needed.
"""

from itertools import chain, pairwise

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog

from snugpack.plan.packs.bound import counting_bound
from snugpack.plan.packs.greedy import longest_pack_first, shortest_pack_first
from snugpack.plan.packs.histogram import Histogram, Patterns
from snugpack.plan.packs.knapsack import best_around, worth
from snugpack.plan.packs.seat import seat
from snugpack.plan.sample import Ints

# The work limit. It counts operations, not seconds, so that a result does not depend on the machine's load.
SPREADS = 8
ROUNDS = 30
SIMPLEX = 400_000_000  # simplex iterations times the entries of the matrix, over all rounds
KINDS = 512  # more distinct lengths than this are merged into classes
CELLS = 2**26  # steps of one knapsack; a larger one counts tokens in coarser units

_ONE = 2**40  # the price of a pack, as an integer


def near_minimum(histogram: Histogram, capacity: int, depth: int) -> tuple[Patterns, int]:
    """Packs that are no more than best-fit decreasing needs, and a number of packs that nothing can beat."""
    best = longest_pack_first(histogram, capacity, depth)
    bound = counting_bound(histogram, capacity, depth)
    layers = depth if depth < min(capacity // histogram.sizes[0], histogram.samples) else 0
    if layers:
        best = _spread(histogram, capacity, depth, best, bound)
    if best.packs == bound:
        return best, bound

    classes, shortest = _classes(histogram)
    unit = -(-capacity * max(layers, 1) * max(len(shortest), 64) // CELLS)
    if unit > capacity:
        return best, bound
    room = capacity // unit
    widths = np.minimum(-(-classes.sizes // unit), room)  # rounded up, so that every pattern is a real pack

    start = longest_pack_first(classes, capacity, depth)
    columns = dict.fromkeys(tuple(start.kinds[a:b].tolist()) for a, b in pairwise(start.offsets))
    anchor, anchor_bound = classes.sizes * (_ONE // capacity), 0.0  # the prices that have proved most
    work = SIMPLEX
    for _ in range(ROUNDS):
        kinds, offsets = np.fromiter(chain.from_iterable(columns), np.int64), np.cumsum([0, *map(len, columns)])
        solved, work = _solve(kinds, offsets, classes.counts, work)
        if not solved.success:
            break
        slots = Patterns(kinds, offsets, (solved.x[: len(columns)] + 1e-6).astype(np.int64))
        seated, rest = seat(histogram, slots, classes.sizes, capacity, depth, eager=True)
        best = min(best, seated + longest_pack_first(rest, capacity, depth), key=lambda p: p.packs)

        # Prices swing from round to round. Looking near the anchor as well finds the patterns that last (Wentges).
        prices, known = (np.clip(-solved.ineqlin.marginals, 0, 1) * _ONE).astype(np.int64), len(columns)
        for values in prices, (prices + 3 * anchor) // 4:
            table = worth(widths, values, room, layers)
            for first in range(len(widths)):
                pattern = best_around(first, table, widths, values)
                if prices[pattern].sum() > _ONE * (1 + 1e-9):
                    columns[tuple(sorted(pattern, reverse=True))] = None
            proved = _total(values, classes.counts) / table[-1, -1]
            if proved > anchor_bound:
                anchor, anchor_bound = (values * (_ONE / table[-1, -1])).astype(np.int64), proved
        if len(columns) == known or best.packs <= max(bound, np.ceil(anchor_bound)):
            break

    # For the proof, lengths are rounded down, so that every real pack is a pattern. The shortest samples of a merged
    # class are more like the class below, so its prices are tried too.
    for values in anchor, np.append(0, anchor[:-1]):
        bound = max(bound, _priced_bound(shortest // unit, classes.counts, values, room, layers))
    return best, bound


def _spread(histogram: Histogram, capacity: int, depth: int, best: Patterns, least: int) -> Patterns:
    """Search for the fewest packs over which the samples can be spread evenly.

    Under a limit on depth, best fit is poor: the short samples come last, and fill packs by number, not by tokens.
    """
    opened = least
    for _ in range(SPREADS):
        if least >= best.packs:
            break
        trial = shortest_pack_first(histogram, capacity, depth, opened)
        best = min(best, trial, key=lambda patterns: patterns.packs)
        least = opened + 1 if trial.packs > opened else least
        opened = (least + best.packs) // 2
    return best


def _classes(histogram: Histogram) -> tuple[Histogram, Ints]:
    """At most ``KINDS`` classes of neighbouring lengths, each as long as its longest; and the shortest of each."""
    sizes, counts = histogram.sizes, histogram.counts
    if len(sizes) <= KINDS:
        return histogram, sizes
    # Rounding up wastes least when the classes are spaced by the square root of the lengths' density.
    spacing = np.cumsum(np.sqrt(counts * np.diff(sizes, prepend=sizes[0] - 1)))
    lasts = np.unique(np.searchsorted(spacing, np.linspace(0, spacing[-1], KINDS + 1)[1:]))
    firsts = np.append(0, lasts[:-1] + 1)
    return Histogram(sizes[lasts], np.add.reduceat(counts, firsts)), sizes[firsts]


def _solve(kinds: Ints, offsets: Ints, counts: Ints, work: int) -> tuple[OptimizeResult, int]:
    """The programme over the given patterns, and the work that is left afterwards."""
    rows, patterns = len(counts), len(offsets) - 1
    holds = sparse.csc_array((np.ones(len(kinds)), kinds, offsets), (rows, patterns), copy=True)
    holds.sum_duplicates()
    # A slot may be handed down to the next shorter kind for free. That keeps prices in order and saves many rounds.
    hand_down = sparse.csc_array(np.eye(rows, rows - 1) - np.eye(rows, rows - 1, k=-1))
    matrix, cost = sparse.hstack([holds, hand_down]), np.append(np.ones(patterns), np.zeros(rows - 1))
    solved = linprog(cost, -matrix, -counts, method="highs-ds", options={"maxiter": max(work, 0) // matrix.nnz})
    return solved, work - solved.nit * matrix.nnz


def _total(prices: Ints, counts: Ints) -> int:
    return sum(price * count for price, count in zip(prices.tolist(), counts.tolist(), strict=True))  # cannot overflow


def _priced_bound(sizes: Ints, counts: Ints, prices: Ints, room: int, layers: int) -> int:
    real = sizes > 0
    most = int(worth(sizes[real], prices[real], room, layers)[-1, -1])
    return -(-_total(prices[real], counts[real]) // most) if most else 0
