"""Walk a prefix tree depth first, so that a prefix which several passes need is computed once and kept for them.

With a budget of 6, the paths ``a b c d x y``, ``a b c d z w`` and ``p q`` give::

    level 0   [a b c d], kept
    level 1       [x y]
    level 1       [z w]
    level 0   [p q]

A pass and the prefixes kept above it never hold more than the budget together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snugpack.plan.cuts import fill_in_order, pack_subtrees
from snugpack.plan.prefixes import Prefixes, find_prefixes
from snugpack.plan.sample import Ints, TokenPath

MOST_LEVELS = 64
"""The most prefixes kept at once. Passes under them all repeat what more they share."""

_PASS_COST = 1 / 40  # of the room in a pass. A shorter prefix is repeated, which costs less than a pass of its own


@dataclass(frozen=True, eq=False)
class Part:
    """One pass: the tokens of path ``members[i]`` from ``starts[i]`` to ``ends[i]``. Those before are kept above it."""

    members: Ints
    starts: Ints
    ends: Ints
    level: int = 0  # how many prefixes are kept while it runs
    keeps: bool = False  # whether it is one of those for the deeper passes that follow it


def walk_paths(paths: Sequence[TokenPath], budget: int) -> list[Part]:
    """The passes of non-empty paths that each fit the budget, in the order of their forwards."""
    return list(_walk(find_prefixes(paths), np.zeros(len(paths), dtype=np.int64), budget, 0))


def walk_samples(samples: Sequence[Sequence[TokenPath]], budget: int) -> list[Part]:
    """As ``walk_paths``, but only tokens before a sample's first prediction are kept, and its paths share a pass.

    If they cannot, each gets its own, one after the other. Members count paths, sample after sample.
    """
    trees = [find_prefixes(paths) for paths in samples]
    stems = [
        min([*tree.shared[1:].tolist(), *(int(path.at[0]) if len(path.at) else 0 for path in paths)])
        for paths, tree in zip(samples, trees, strict=True)
    ]
    apart = np.array([tree.cost() > budget for tree in trees])
    sizes = np.where(apart, [tree.lengths.max() for tree in trees], [tree.cost() for tree in trees])
    prompts = find_prefixes([paths[0].take(slice(stem)) for paths, stem in zip(samples, stems, strict=True)])
    counts = np.array([len(paths) for paths in samples])
    firsts, lengths = np.cumsum(counts) - counts, np.array([len(path) for paths in samples for path in paths])

    def spread(chosen: Sequence[int] | Ints) -> Ints:
        return np.concatenate([firsts[index] + np.arange(counts[index]) for index in chosen])

    def one_by_one(index: int, start: int, level: int) -> Iterator[Part]:
        members, stem = spread([index]), stems[index]
        if stem - start > _PASS_COST * (budget - start):
            yield Part(members, np.full_like(members, start), np.full_like(members, stem), level, keeps=True)
            start, level = stem, level + 1
        for member in members[:, None]:
            yield Part(member, np.array([start]), lengths[member], level)

    # To the walk, a sample is one path: its prompt, and then a tail that nothing else shares.
    parts, tree = [], Prefixes(prompts.order, sizes[prompts.order], prompts.shared)
    for part in _walk(tree, np.zeros_like(counts), budget, 0):
        alone = apart[part.members] & (not part.keeps)
        whole = part.members[~alone]
        if len(whole):
            members, starts = spread(whole), np.repeat(part.starts[~alone], counts[whole])
            ends = np.repeat(part.ends, counts[whole]) if part.keeps else lengths[members]
            parts.append(Part(members, starts, ends, part.level, part.keeps))
        for index, start in zip(part.members[alone].tolist(), part.starts[alone].tolist(), strict=True):
            parts += one_by_one(index, start, part.level)
    return parts


def _walk(tree: Prefixes, starts: Ints, room: int, level: int) -> Iterator[Part]:
    """``tree`` is what is left of some paths after their first ``starts`` tokens. Each of them fits the ``room``."""
    loose: list[int] = []
    pending = [range(len(tree.order))]
    while pending:
        ranks = pending.pop()
        if tree.cost(ranks) <= room or level == MOST_LEVELS:
            loose += ranks
            continue
        spine, size = _choose_prefix(tree, ranks, room)
        if size <= _PASS_COST * room:
            pending += tree.branches(ranks)[1]
            continue
        own, own_starts = tree.take(np.asarray(ranks)), starts[ranks.start : ranks.stop]
        kept = np.minimum(_shared_with(own, spine - ranks.start), size)
        yield Part(own.order, own_starts, own_starts + kept, level, keeps=True)
        rest = Prefixes(own.order, own.lengths - kept, np.maximum(own.shared - kept, 0))
        left = np.flatnonzero(rest.lengths)
        yield from _walk(rest.take(left), (own_starts + kept)[left], room - size, level + 1)
    if loose:
        chosen = np.sort(loose)
        yield from _leaves(tree.take(chosen), starts[chosen], room, level)


def _choose_prefix(tree: Prefixes, ranks: range, room: int) -> tuple[int, int]:
    """The rank of a path, and how many of its tokens to keep.

    That is what all share, and more along a branch that has most of the tokens and does not fit, as long as what
    leaves that branch still has room. So an episode with a twig at every turn needs a few passes, not two a turn.
    """
    size, branches = tree.branches(ranks)
    half, widest, aside = (room - size) // 2, 0, 0
    while size:
        costs = [tree.cost(branch) - size for branch in branches]
        ranks, (*others, most) = branches[int(np.argmax(costs))], sorted(costs)
        if size + most <= room or most < sum(others):
            break
        further, branches = tree.branches(ranks)
        widest, aside = max(widest, others[-1]), aside + sum(others)
        if room - further < max(widest, min(aside, half)):
            break
        size = further
    return ranks.start, size


def _shared_with(tree: Prefixes, rank: int) -> Ints:
    before = np.minimum.accumulate(tree.shared[rank:0:-1])[::-1]
    return np.r_[before, tree.lengths[rank], np.minimum.accumulate(tree.shared[rank + 1 :])]


def _leaves(tree: Prefixes, starts: Ints, room: int, level: int) -> list[Part]:
    options = fill_in_order(tree, room), pack_subtrees(tree, room)
    best = min(options, key=lambda groups: sum(tree.cost(ranks) + _PASS_COST * room for ranks in groups))
    return [Part(tree.order[ranks], starts[ranks], starts[ranks] + tree.lengths[ranks], level) for ranks in best]
