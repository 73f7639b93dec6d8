"""Longest sample first, into the fullest or the emptiest pack that has room.

Packs with equal contents move together as one group, so the work grows with the number of distinct lengths, not with
the number of samples or the capacity.
"""

import heapq

import numpy as np
from numba import njit

from snugpack.plan.packs.histogram import Histogram, Patterns
from snugpack.plan.sample import Ints


def longest_pack_first(histogram: Histogram, capacity: int, depth: int) -> Patterns:
    """Best-fit decreasing. Done on a histogram, it is what Krell et al. call LPFHP."""
    return Patterns(*_greedy(histogram.sizes, histogram.counts, capacity, depth, True, 0))


def shortest_pack_first(histogram: Histogram, capacity: int, depth: int, opened: int = 0) -> Patterns:
    """SPFHP of Krell et al.: worst fit, where the samples of a length that fits nowhere each open a pack.

    Starting with some packs ``opened`` spreads the long samples evenly over them.
    """
    return Patterns(*_greedy(histogram.sizes, histogram.counts, capacity, depth, False, opened))


@njit(cache=True)
def _greedy(
    sizes: Ints, counts: Ints, capacity: int, depth: int, best_fit: bool, opened: int
) -> tuple[Ints, Ints, Ints]:
    # A group holds what its parent holds, and more samples of one kind. Group 0 is the endless supply of
    # empty packs, and group 1 those opened in advance.
    most = counts.sum() + 2
    parent, kind_of = np.empty(most, np.int64), np.empty(most, np.int64)
    room, held, packs = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    room[0], held[0], packs[0] = capacity, 0, most
    room[1], held[1], packs[1] = capacity, 0, opened
    groups = 2

    # Groups wait in a heap, roomiest and then newest first. Lengths only fall, so those that come to have room leave
    # it in order of falling room, and the best fit is always the top of a stack.
    waiting = [(0, 0)]  # a last entry that nothing fits
    if opened:
        heapq.heappush(waiting, (-capacity, -1))
    fitting = [0]
    for kind in range(len(sizes) - 1, -1, -1):
        size, left = sizes[kind], counts[kind]
        while best_fit and -waiting[0][0] >= size:
            fitting.append(-heapq.heappop(waiting)[1])
        while left:
            if best_fit:
                group = fitting[-1]
                times = min(room[group] // size, depth - held[group], left)
            else:
                group = -waiting[0][1] if -waiting[0][0] >= size else 0
                times = 1
            moved = min(packs[group], left // times)
            left -= moved * times
            packs[group] -= moved
            if not packs[group]:
                if best_fit:
                    fitting.pop()
                else:
                    heapq.heappop(waiting)

            new = groups
            groups += 1
            parent[new], kind_of[new], packs[new] = group, kind, moved
            room[new], held[new] = room[group] - times * size, held[group] + times
            if held[new] < depth and room[new] >= sizes[0]:
                if best_fit and room[new] >= size:
                    fitting.append(new)
                else:
                    heapq.heappush(waiting, (-room[new], -new))

    kinds, offsets, repeats = np.empty(most, np.int64), np.zeros(groups, np.int64), np.empty(groups, np.int64)
    patterns = 0
    for last in range(2, groups):
        if packs[last]:
            start, group = offsets[patterns], last
            while held[group]:
                for slot in range(held[parent[group]], held[group]):
                    kinds[start + slot] = kind_of[group]
                group = parent[group]
            repeats[patterns] = packs[last]
            patterns += 1
            offsets[patterns] = start + held[last]
    return kinds[: offsets[patterns]], offsets[: patterns + 1], repeats[:patterns]
