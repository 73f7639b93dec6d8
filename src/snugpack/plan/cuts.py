"""Cut a step's paths into the fewest passes under a budget. A path over the budget gets a pass to itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from snugpack.plan.bins import fewest_bins
from snugpack.plan.prefixes import Prefixes, find_prefixes
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True)
class Cut:
    """The paths of one pass, by index; what they cost; and whether they share prefixes."""

    members: list[int]
    tokens: int
    share: bool = False


def cut_flat(paths: Sequence[TokenPath], budget: int) -> list[Cut]:
    lengths = [len(path) for path in paths]
    return [Cut(members, sum(lengths[i] for i in members)) for members in fewest_bins(lengths, budget)]


def cut_tree(paths: Sequence[TokenPath], budget: int, *, least_saving: float = 0.0) -> list[Cut]:
    """Share prefixes, unless that saves less than the fraction ``least_saving`` of the tokens and no pass."""
    if not paths:
        return []
    prefixes = find_prefixes(paths)
    options = [fill_in_order(prefixes, budget)]
    if len(options[0]) > 1:
        options.append(pack_subtrees(prefixes, budget))
    if min(map(len, options)) > -(-prefixes.cost() // budget):
        options.append(fewest_bins(prefixes.lengths.tolist(), budget))
    cuts = [[Cut(prefixes.order[r].tolist(), prefixes.cost(r), share=True) for r in option] for option in options]
    best = min(cuts, key=lambda option: (len(option), sum(cut.tokens for cut in option)))
    if sum(cut.tokens for cut in best) > (1 - least_saving) * prefixes.lengths.sum():
        return min(cut_flat(paths, budget), best, key=len)
    return best


def cut_padded(paths: Sequence[TokenPath], budget: int, *, rows: int | None = None) -> list[Cut]:
    """Pad ``rows`` paths at a time in the order given, as the stock trainer does; or, without it, by length."""
    order = range(len(paths)) if rows else sorted(range(len(paths)), key=lambda index: -len(paths[index]))
    groups: list[list[int]] = []
    widths: list[int] = []
    for count, index in enumerate(order):
        length = len(paths[index])
        if not groups or (rows and count % rows == 0) or (len(groups[-1]) + 1) * max(widths[-1], length) > budget:
            groups.append([])
            widths.append(0)
        groups[-1].append(index)
        widths[-1] = max(widths[-1], length)
    return [Cut(group, len(group) * width) for group, width in zip(groups, widths, strict=True)]


def cut_rows(paths: Sequence[TokenPath], budget: int, *, cell_cost: float, pass_cost: float) -> list[Cut]:
    """Cut into padded passes of at most ``budget`` cells, where a distinct token costs 1.

    Sorted by prefix, neighbours share most; sorted by length, they pad least. Each order is cut where that is
    cheapest, and the cheaper one is taken.
    """
    if not paths:
        return []
    prefixes = find_prefixes(paths)
    lengths, options = prefixes.lengths.tolist(), []
    for ranks in range(len(paths)), sorted(range(len(paths)), key=lengths.__getitem__):
        # Between neighbours by length, this is a lower bound of what is shared.
        shared = [0, *(int(prefixes.shared[min(a, b) + 1 : max(a, b) + 1].min()) for a, b in pairwise(ranks))]
        best = [(0.0, 0)]  # for each end: the least cost up to there, and where its last pass starts
        for end in range(1, len(ranks) + 1):
            choices, width, tokens = list[tuple[float, int]](), 0, 0
            for start in reversed(range(end)):
                width, tokens = max(width, lengths[ranks[start]]), tokens + lengths[ranks[start]] - shared[start]
                if choices and (end - start) * width > budget:
                    break
                cost = tokens + shared[start] + cell_cost * (end - start) * width + pass_cost
                choices.append((best[start][0] + cost, start))
            best.append(min(choices))
        groups, end = [], len(ranks)
        while end:
            groups.append(sorted(ranks[best[end][1] : end]))
            end = best[end][1]
        options.append((best[-1][0], groups))
    return [
        Cut(prefixes.order[group].tolist(), len(group) * max(lengths[rank] for rank in group), share=True)
        for group in min(options)[1]
    ]


def fill_in_order(prefixes: Prefixes, budget: int) -> list[list[int]]:
    """Fill each pass in sorted order. A cut repeats only the prefix that it falls within."""
    passes: list[list[int]] = []
    load = 0
    for rank, (length, shared) in enumerate(zip(prefixes.lengths.tolist(), prefixes.shared.tolist(), strict=True)):
        load += length - shared
        if not passes or load > budget:
            passes.append([])
            load = length
        passes[-1].append(rank)
    return passes


def pack_subtrees(prefixes: Prefixes, budget: int) -> list[list[int]]:
    """Split at the shallowest branches until every subtree fits, then pack whole subtrees."""
    pending, subtrees, costs = [range(len(prefixes.order))], [], []
    while pending:
        ranks = pending.pop()
        cost = prefixes.cost(ranks)
        if cost <= budget or len(ranks) == 1:
            subtrees.append(ranks)
            costs.append(cost)
            continue
        pending.extend(prefixes.branches(ranks)[1])
    return [sorted(rank for index in members for rank in subtrees[index]) for members in fewest_bins(costs, budget)]
