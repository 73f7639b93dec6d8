"""Paths in sorted order, where each shares with its neighbour all that it shares with anything before it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugpack.plan.sample import Ints, TokenPath, column_names


@dataclass(frozen=True, eq=False)
class Prefixes:
    """``order[i]`` is the i-th path when sorted. It has ``lengths[i]`` tokens, ``shared[i]`` as in the one before."""

    order: Ints
    lengths: Ints
    shared: Ints

    def cost(self, ranks: Sequence[int] | None = None) -> int:
        """Tokens in the forest of all paths, or of those at these increasing places in the order."""
        if ranks is None:
            return int(self.lengths.sum() - self.shared.sum())
        places = np.asarray(ranks, dtype=np.int64)
        if len(places) < 2:
            return int(self.lengths[places].sum())
        common = np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1)
        return int(self.lengths[places].sum() - common.sum())

    def take(self, ranks: Ints) -> "Prefixes":
        """The paths at these increasing places in the order, of which there is at least one."""
        common = np.minimum.reduceat(self.shared[: ranks[-1] + 1], ranks[:-1] + 1)
        return Prefixes(self.order[ranks], self.lengths[ranks], np.r_[0, common])

    def branches(self, ranks: range) -> tuple[int, list[range]]:
        """How many tokens two or more neighbours all share, and the groups into which they part after those."""
        inner = self.shared[ranks.start + 1 : ranks.stop]
        edges = [ranks.start, *(np.flatnonzero(inner == inner.min()) + ranks.start + 1).tolist(), ranks.stop]
        return int(inner.min()), list(map(range, edges, edges[1:]))


def common_length(first: Ints, second: Ints) -> int:
    """How many values both begin with."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def find_prefixes(paths: Sequence[TokenPath]) -> Prefixes:
    """Tokens merge on their ids, what they see, their pictures and their columns."""
    sights: dict[bytes, int] = {b"": 0}
    keys = [_keys(path, sights) for path in paths]
    names = column_names(paths)
    if names:
        joined = np.concatenate(keys)
        for name in names:
            joined = _ranks(joined) * len(joined) + _ranks(np.concatenate([path.column(name) for path in paths]))
        keys = np.split(joined, np.cumsum([len(path) for path in paths])[:-1])
    return sort_keys(keys)


def sort_keys(keys: Sequence[np.ndarray]) -> Prefixes:
    # Any order on bytes keeps equal prefixes together, and comparing bytes is far quicker than comparing arrays.
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    shared = np.zeros(len(keys), dtype=np.int64)
    for rank in range(1, len(order)):
        left, right = keys[order[rank - 1]], keys[order[rank]]
        size = min(len(left), len(right))
        if size and left[0] == right[0]:
            shared[rank] = (left[:size] != right[:size]).argmax() or size
    lengths = np.array([len(keys[index]) for index in order], dtype=np.int64)
    return Prefixes(np.array(order, dtype=np.int64), lengths, shared)


def _ranks(values: np.ndarray) -> Ints:
    return np.unique(values, return_inverse=True)[1]


def _keys(path: TokenPath, sights: dict[bytes, int]) -> Ints:
    """Two tokens merge only if they also see the same things, so the upper half of a key numbers what is hidden.

    At a picture's first token it numbers the picture, with all its tokens, since they may see each other.
    """
    tokens = np.asarray(path.tokens, dtype=np.int64)
    if not path.views and not path.pictures:
        return tokens
    sight = np.zeros_like(tokens)
    for view in path.views:
        sight[view.start :] = sights.setdefault(np.asarray(view.hidden, dtype=np.int64).tobytes(), len(sights))
    for picture in path.pictures:
        content = picture.digest.encode() + tokens[picture.start : picture.end].tobytes()
        sight[picture.start] = sights.setdefault(content, len(sights))
    return tokens + (sight << 32)
