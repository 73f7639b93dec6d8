"""Which buckets' leftovers should share steps.

Lay the leftovers of some buckets end to end, and cut the line into steps. Each bucket starts a pass, and so does each
cut that falls inside a bucket. So the fewest passes come from the most cuts between buckets: split the remainders into
as many groups as possible that each add up to a multiple of the batch size. At batch 8::

    remainders  1 2 5 5 6 7 6
    groups      [1 7] [2 6] [5 5 6]
"""

from collections import Counter
from functools import lru_cache
from math import prod

import numpy as np

Groups = Counter[tuple[int, ...]]
"""How many times each group of remainders occurs."""

# The problem is NP-hard. These limits count work, not seconds, so that every process arrives at the same plan.
_MOST_SUBSETS = 100_000
_MOST_ARCS = 32 * 64
_MOST_NODES = 200


@lru_cache(maxsize=8)
def group_remainders(counts: tuple[tuple[int, int], ...], batch_size: int, huge: bool) -> Groups:
    """Group ``(remainder, how many)``, whose total is a multiple of the batch size.

    For ``huge`` data, where a pass more or less is lost among thousands, the integer programme is left out.
    """
    left = Counter(dict(counts))
    groups: Groups = Counter()
    # Some best answer has every pair: the rest of the two groups that a pair is taken from still make a group.
    for remainder in list(left):
        _take(left, groups, (remainder, batch_size - remainder))
    found = max(_fill_steps(left.copy(), batch_size), _fewest_members(left.copy(), batch_size), key=Counter.total)
    if found.total() < _upper_bound(left, batch_size):
        if prod(count + 1 for count in left.values()) <= _MOST_SUBSETS:
            found = _by_subsets(left, batch_size)
        elif not huge and len(left) * batch_size <= _MOST_ARCS:
            found = max(found, _by_flow(left, batch_size), key=Counter.total)
    return groups + found


def _take(left: Counter[int], groups: Groups, group: tuple[int, ...]) -> None:
    """Form the group as many times as what is left allows."""
    needs = Counter(group)
    times = min(left[remainder] // need for remainder, need in needs.items())
    if times:
        groups[group] += times
        for remainder, need in needs.items():
            left[remainder] -= times * need
            if not left[remainder]:
                del left[remainder]


def _upper_bound(left: Counter[int], batch_size: int) -> int:
    """With no pairs left, a group has three members, fills a step, and leaves a step's worth of gaps, at least."""
    steps = sum(remainder * count for remainder, count in left.items()) // batch_size
    return min(left.total() // 3, steps, left.total() - steps)


def _fill_steps(left: Counter[int], batch_size: int) -> Groups:
    """Fill single steps exactly, with the largest remainders that fit. This is best when small ones abound."""
    groups: Groups = Counter()
    while left:
        group: list[int] = []
        room = batch_size
        for remainder in sorted(left, reverse=True):
            if remainder <= room:
                times = min(left[remainder], room // remainder)
                group += [remainder] * times
                room -= remainder * times
        if room:
            break
        _take(left, groups, tuple(group))
    return groups + _fewest_members(left, batch_size)


def _fewest_members(left: Counter[int], batch_size: int) -> Groups:
    """Take threes, and then whatever group turns up first."""
    groups: Groups = Counter()
    kinds = sorted(left, reverse=True)
    for at, first in enumerate(kinds):
        for second in kinds[at:]:
            if first not in left:
                break
            if second in left and (third := -(first + second) % batch_size) in left:
                _take(left, groups, (first, second, third))
    while left:
        _take(left, groups, _first_group(left, batch_size))
    return groups


def _first_group(left: Counter[int], batch_size: int) -> tuple[int, ...]:
    """Try remainders, largest first, until some of them make a group. Bit ``s`` of an integer marks the sum ``s``."""
    mask = (1 << batch_size) - 1
    tried: list[tuple[int, int]] = []
    sums = 1
    for remainder in (r for r in sorted(left, reverse=True) for _ in range(left[r])):
        if sums >> (batch_size - remainder) & 1:
            break
        tried.append((remainder, sums))
        sums |= (sums << remainder | sums >> (batch_size - remainder)) & mask
    group, missing = [remainder], batch_size - remainder
    for remainder, without in reversed(tried):
        if not without >> missing & 1:
            group.append(remainder)
            missing = (missing - remainder) % batch_size
    return tuple(group)


def _by_subsets(left: Counter[int], batch_size: int) -> Groups:
    """The most cuts for every subset, smallest first: the best without its last member, plus one if it is whole."""
    kinds, shape = list(left), [count + 1 for count in left.values()]
    members = np.indices(shape).reshape(len(kinds), -1)  # [kinds, subsets]
    strides = np.array([prod(shape[axis + 1 :]) for axis in range(len(kinds))])
    whole = np.array(kinds) @ members % batch_size == 0
    cuts, last = np.zeros((2, len(whole)), dtype=np.int64)
    size = members.sum(0)
    for subsets in np.split(np.argsort(size), np.cumsum(np.bincount(size))[:-1])[1:]:
        before = np.where(members[:, subsets] > 0, cuts[subsets - strides[:, None]], -1)
        cuts[subsets], last[subsets] = before.max(0) + whole[subsets], before.argmax(0)
    groups: Groups = Counter()
    subset, group = len(whole) - 1, []
    while subset:
        group.append(kinds[last[subset]])
        subset -= strides[last[subset]]
        if whole[subset]:
            groups[tuple(group)] += 1
            group = []
    return groups


def _by_flow(left: Counter[int], batch_size: int) -> Groups:
    """A group is a walk from 0 to 0 on a clock of ``batch_size`` hours. Find the most walks, as an integer flow."""
    from scipy.optimize import LinearConstraint, milp
    from scipy.sparse import coo_array

    kinds = np.array(sorted(left))
    kind, start = (grid.ravel() for grid in np.indices((len(kinds), batch_size)))
    end, arcs = (start + kinds[kind]) % batch_size, np.arange(len(kind))
    rows = np.concatenate([start, end, batch_size + kind])
    matrix = coo_array((np.repeat([-1, 1, 1], len(arcs)), (rows, np.tile(arcs, 3))))
    most = np.concatenate([np.zeros(batch_size), [left[remainder] for remainder in kinds]])
    result = milp(
        -(start == 0).astype(float),
        integrality=1,
        constraints=LinearConstraint(matrix, 0, most),
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 0},
    )
    groups: Groups = Counter()
    if result.x is None:
        return groups
    flow = result.x.round().astype(int).reshape(len(kinds), batch_size)
    while flow[:, 0].any():
        hour, walk = 0, list[int]()
        while hour or not walk:
            taken = flow[:, hour].argmax()
            flow[taken, hour] -= 1
            walk.append(int(kinds[taken]))
            hour = (hour + walk[-1]) % batch_size
        groups[tuple(walk)] += 1
        left -= Counter(walk)
    return groups + _fewest_members(left, batch_size)
