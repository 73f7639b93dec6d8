"""Index arrays with which convolutions and scans follow a forest's branches."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from snugpack.plan.batches import Forest, pad_arrays
from snugpack.plan.sample import Ints

NOWHERE = -1


@dataclass(frozen=True, eq=False)
class Blocks:
    """One call of a scan: a row for each block, a stretch of a path that starts at a multiple of the stride."""

    tokens: Ints  # [rows, width], as indices into the pass's tokens and the kept ones. Padding repeats a row's last
    own: Ints  # the flat cells whose outputs count. The others are padding, or belong to an earlier run
    after: list[int]  # for each row, the token whose state it starts from; empty at the start of paths
    kept: list[int]  # the last tokens of the first rows, which are those whose final states later blocks start from


def with_history(forest: Forest, reach: int) -> tuple[Ints, Ints]:
    """A row in which each run follows the last ``reach`` tokens that it sees; and where the pass's tokens are in it.

    With a reach of 2, the paths ``a b c`` and ``a b d e`` give ``. . a b c a b d e``. A dot is ``NOWHERE``.
    """
    sizes = np.diff(forest.offsets)
    places = np.arange(len(forest.tokens)) + reach * np.repeat(np.arange(1, len(sizes) + 1), sizes)
    row = np.full(places[-1] + 1, NOWHERE)
    row[places] = np.arange(len(places))
    for start, sees in zip(places[forest.offsets[:-1]].tolist(), forest.sees, strict=True):
        count = min(reach, len(sees))
        row[start - count : start] = sees[len(sees) - count :]
    return row, places


def cut_blocks(forest: Forest, stride: int, chunk: int, most_cells: int, *, keeps: bool = False) -> list[Blocks]:
    """Calls of at most ``most_cells`` (or one row), in an order in which each finds the states that it starts from.

    With a stride of 2, the paths ``a b c d e`` and ``a b c x`` give the calls ``[a b]``, ``[c d] [c x]`` and ``[e]``.
    A block that is continued is always whole, so no state has to pass through padding. If the forest ``keeps``
    its tokens for later passes, those may continue any whole block.
    """
    levels: defaultdict[int, list[tuple[Ints, int, int]]] = defaultdict(list)  # tokens, first own, token before
    for start, end, sees in zip(forest.offsets[:-1].tolist(), forest.offsets[1:].tolist(), forest.sees, strict=True):
        path = np.concatenate([sees, np.arange(start, end)])
        for depth in range(len(sees) // stride * stride, len(path), stride):
            levels[depth].append((path[depth : depth + stride], start, int(path[depth - 1]) if depth else NOWHERE))
    continued = {before for level in levels.values() for _, _, before in level} - {NOWHERE}
    if keeps:
        continued |= {int(row[-1]) for level in levels.values() for row, _, _ in level if len(row) == stride}
    calls = []
    for depth in sorted(levels):
        level = sorted(levels[depth], key=lambda block: (block[0][-1] not in continued, -len(block[0])))
        while level:
            count = max(1, most_cells // max(chunk, len(level[0][0])))
            (rows, starts, befores), level = zip(*level[:count], strict=True), level[count:]
            tokens = pad_arrays(rows, NOWHERE)
            calls.append(
                Blocks(
                    tokens=np.where(tokens == NOWHERE, np.array([row[-1] for row in rows])[:, None], tokens),
                    own=np.flatnonzero((tokens >= np.array(starts)[:, None]) & (tokens < len(forest.tokens))),
                    after=list(befores) if depth else [],
                    kept=[last for last in tokens[:, -1].tolist() if last in continued],
                )
            )
    return calls


def best_stride(forest: Forest, chunk: int, call_cost: int) -> int:
    """The multiple of a kernel's ``chunk`` that costs least, in cells. Long blocks repeat more, in fewer calls."""
    starts = np.array([len(sees) for sees in forest.sees])
    ends = starts + np.diff(forest.offsets)
    longest = -(-int(ends.max()) // chunk) * chunk

    def cost(stride: int) -> int:
        cells = np.minimum(-(-ends // stride) * stride, longest) - starts // stride * stride
        return int(cells.sum()) + call_cost * -(-longest // stride)

    return min((chunk << power for power in range((longest // chunk).bit_length() + 1)), key=cost)


def with_kept_in_use(index: Ints, own: int) -> tuple[Ints, Ints]:
    """Return the kept tokens that an index names, and the index into the ``own`` tokens followed by only those."""
    used = np.unique(index[index >= own])
    return used - own, np.where(index >= own, own + np.searchsorted(used, index), index)
