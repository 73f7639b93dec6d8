"""Deal a step to processes so that the busiest has as little to do as possible."""

import heapq
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from snugpack.plan.gain import Prices
from snugpack.plan.prefixes import Prefixes, find_prefixes
from snugpack.plan.sample import Ints, TokenPath

_LOOK_AHEAD = 256  # paths that a nearly full process may pass over in search of one that still fits


def deal_by_cost(costs: Sequence[int], processes: int) -> list[list[int]]:
    """Sort by cost, largest first, and give each item to the process that has least so far."""
    hands: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0, process) for process in range(processes)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, process = loads[0]
        hands[process].append(index)
        heapq.heapreplace(loads, (load + costs[index], process))
    return [sorted(hand) for hand in hands]


def cost_of(paths: Sequence[TokenPath], prices: Prices | None, *, share: bool) -> int:
    """Without ``prices``, every token costs the same."""
    prefixes = _priced(find_prefixes(paths), prices)
    return prefixes.cost() if share else int(prefixes.lengths.sum())


def _priced(prefixes: Prefixes, prices: Prices | None) -> Prefixes:
    """A token's cost depends only on its place in its path, so costs add up over a tree as lengths do."""
    if prices is None:
        return prefixes
    return Prefixes(prefixes.order, prices.up_to(prefixes.lengths), prices.up_to(prefixes.shared))


def deal_paths(
    paths: Sequence[TokenPath], processes: int, *, share: bool, prices: Prices | None = None
) -> list[list[int]]:
    """With ``share``, neighbours in the prefix tree stay together, and a group is split only where that helps."""
    if processes == 1:
        return [list(range(len(paths)))]
    if not share or not paths:
        lengths = np.array([len(path) for path in paths], dtype=np.int64)
        return deal_by_cost((lengths if prices is None else prices.up_to(lengths)).tolist(), processes)
    prefixes = _priced(find_prefixes(paths), prices)
    best = deal_by_cost(prefixes.lengths.tolist(), processes)
    low, high = max(prefixes.cost() // processes, int(prefixes.lengths.max())), max(map(prefixes.cost, best))
    owners = None
    while low < high:
        limit = (low + high) // 2
        attempt = compile_dealing()(prefixes.lengths, prefixes.shared, limit, processes)
        if attempt.min() < 0:
            low = limit + 1
        else:
            owners, high = attempt, limit
    if owners is not None:
        best = [np.flatnonzero(owners == process).tolist() for process in range(processes)]
    return [sorted(prefixes.order[hand].tolist()) for hand in best]


def _fill(lengths: Ints, shared: Ints, limit: int, processes: int) -> Ints:
    """Fill each process up to ``limit`` in sorted order. Paths that are left over keep the owner -1."""
    owners = np.full(len(lengths), -1)
    first = 0
    for process in range(processes):
        while first < len(lengths) and owners[first] >= 0:
            first += 1
        load = common = passed = 0
        for rank in range(first, len(lengths)):
            common = min(common, shared[rank])  # with the last path that this process took
            if owners[rank] >= 0:
                continue
            if load + lengths[rank] - common <= limit:
                load += lengths[rank] - common
                owners[rank] = process
                common = lengths[rank]
            elif (passed := passed + 1) > _LOOK_AHEAD:
                break
    return owners


@cache
def compile_dealing() -> Callable[[Ints, Ints, int, int], Ints]:
    """This takes seconds, so a run with several processes calls it before its first step. One process never does."""
    import numba

    return numba.njit("int64[::1](int64[::1], int64[::1], int64, int64)")(_fill)
