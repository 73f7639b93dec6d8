"""``order=grouped``: steps whose samples share prefixes, drawn anew each epoch."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from snugpack.plan.prefixes import Prefixes, common_length

Read = Callable[[Sequence[int]], Iterable[np.ndarray]]
"""For row numbers, those rows' keys."""

_WINDOW = 16  # tokens of each row that are held at a time


def sort_rows(count: int, read: Read) -> Prefixes:
    """What ``sort_keys`` gives for the keys of all rows, in memory that does not grow with their length.

    As in quicksort, rows are compared with a pivot. Each keeps only where it leaves the pivot, and the few tokens that
    follow. Rows that agree in all that are read again, and compared with a pivot of their own.
    """
    order, lengths, shared = np.arange(count), np.zeros(count, dtype=np.int64), np.zeros(count, dtype=np.int64)
    rng, spans = np.random.default_rng(0), [(0, count)] * (count > 0)
    while spans:
        start, end = spans.pop()
        rows = order[start:end].copy()
        chosen = int(rows[rng.integers(len(rows))])
        (pivot,) = read([chosen])
        marks = np.zeros((len(rows), 3 + _WINDOW), dtype=np.int32)  # side, depth, the window's size, the window
        for mark, row, key in zip(marks, rows.tolist(), read(rows.tolist()), strict=True):
            key = pivot if row == chosen else key  # a random collator may give it other tokens each time
            lengths[row], depth = len(key), common_length(key, pivot)
            window, other = key[depth : depth + _WINDOW].astype(np.int32), pivot[depth : depth + 1].astype(np.int32)
            own, theirs = window[:1].tobytes(), other.tobytes()
            mark[:3], mark[3 : 3 + len(window)] = ((own > theirs) - (own < theirs), depth, len(window)), window
        # Before the pivot, rows that leave it sooner come first; after it, last.
        windows = np.ascontiguousarray(marks[:, 3:]).view(f"S{4 * _WINDOW}")[:, 0]
        ranks = np.lexsort((marks[:, 2], windows, -marks[:, 0] * marks[:, 1], marks[:, 0]))
        order[start:end], marks = rows[ranks], marks[ranks]
        left, right = marks[:-1], marks[1:]
        agreed = np.logical_and.accumulate(left[:, 3:] == right[:, 3:], axis=1).sum(1)
        agreed = np.minimum(agreed, np.minimum(left[:, 2], right[:, 2])) * (left[:, :2] == right[:, :2]).all(1)
        shared[start + 1 : end] = np.minimum(left[:, 1], right[:, 1]) + agreed
        edges = start + np.flatnonzero(np.diff(np.r_[False, agreed == _WINDOW, False]))
        spans += zip(edges[::2].tolist(), (edges[1::2] + 1).tolist(), strict=True)
    return Prefixes(order, lengths[order], shared)


def grouped_steps(prefixes: Prefixes, size: int, *, seed: int, epoch: int) -> list[list[int]]:
    """Walk the prefix tree with every node's children in random order, cut the walk into steps, and shuffle those.

    The short step, if there is one, stays last.
    """
    rng = np.random.default_rng([seed, epoch])
    walk = _random_walk(prefixes, rng)
    steps = [walk[start : start + size] for start in range(0, len(walk), size)]
    full = len(walk) // size
    return [steps[index] for index in rng.permutation(full)] + steps[full:]


def _random_walk(prefixes: Prefixes, rng: np.random.Generator) -> list[int]:
    def close(children: list[list[int]]) -> list[int]:
        return [index for child in rng.permutation(len(children)).tolist() for index in children[child]]

    # The nodes on the way to the current path: each one's depth, and the walks of its finished children.
    nodes: list[tuple[int, list[list[int]]]] = [(0, [])]
    for index, depth in zip(prefixes.order.tolist(), [*prefixes.shared[1:].tolist(), 0], strict=False):
        walk = [index]
        while nodes[-1][0] > depth:
            walk = close([*nodes.pop()[1], walk])
        if nodes[-1][0] < depth:
            nodes.append((depth, []))
        nodes[-1][1].append(walk)
    return close(nodes[0][1])
