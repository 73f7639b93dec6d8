"""The two layouts of a pass of text: a forest, and padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import Ints, Path

_NOTHING = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Reads:
    """The loss's view of a pass: the output at flat index ``at[i]`` predicts ``targets[i]``, and no pair repeats.

    ``slots`` gives the pair of every supervised token, path after path in the order that they were given.
    """

    at: Ints
    targets: Ints
    slots: Ints


@dataclass(frozen=True, eq=False)
class Forest:
    """Run ``r`` is ``tokens[offsets[r]:offsets[r + 1]]``. It sees itself and the earlier tokens ``sees[r]``."""

    tokens: Ints
    positions: Ints
    offsets: Ints
    sees: tuple[Ints, ...]
    reads: Reads


@dataclass(frozen=True, eq=False)
class Padded:
    """One row for each path, padded on the right: ``tokens`` is ``[paths, longest]``."""

    tokens: Ints
    lengths: Ints
    reads: Reads


Layout = Forest | Padded


def plant(paths: Sequence[Path], *, share: bool = True) -> Forest:
    """Merge paths so that each shared prefix appears once, or with ``share=False`` lay them end to end, in order.

    The paths ``a b c``, ``a b d e`` and ``x y`` give::

        tokens     a b c d e x y
        positions  0 1 2 2 3 0 1
        runs       [a b c] sees nothing earlier; [d e] sees a b; [x y] sees nothing earlier

    A run also ends where a view begins.
    """
    if share:
        prefixes = find_prefixes(paths)
        order, shared = prefixes.order.tolist(), prefixes.shared.tolist()
    else:
        order, shared = list(range(len(paths))), [0] * len(paths)
    tokens, positions, offsets, sees = [_NOTHING], [_NOTHING], [0], []
    at = [_NOTHING] * len(paths)
    nodes = _NOTHING  # where the current path's tokens stand in the pass
    for index, common in zip(order, shared, strict=True):
        path = paths[index]
        nodes = np.concatenate([nodes[:common], offsets[-1] + np.arange(len(path) - common)])
        tokens.append(path.tokens[common:])
        positions.append(np.arange(common, len(path)))
        at[index] = nodes[path.at]
        hidden = [_NOTHING, *(view.hidden for view in path.views)]
        edges = [0, *(min(view.start, len(path)) for view in path.views), len(path)]
        for unseen, (start, end) in zip(hidden, pairwise(edges), strict=True):
            start = max(start, common)
            if start < end:
                sees.append(np.delete(nodes[:start], unseen) if len(unseen) else nodes[:start])
                offsets.append(offsets[-1] + end - start)
    return Forest(np.concatenate(tokens), np.concatenate(positions), np.array(offsets), tuple(sees), _reads(paths, at))


def pad(paths: Sequence[Path], pad_id: int = 0) -> Padded:
    lengths = np.array([len(path) for path in paths], dtype=np.int64)
    tokens = np.full((len(paths), lengths.max()), pad_id, dtype=np.int64)
    for row, path in zip(tokens, paths, strict=True):
        row[: len(path)] = path.tokens
    return Padded(tokens, lengths, _reads(paths, [row * tokens.shape[1] + path.at for row, path in enumerate(paths)]))


def _reads(paths: Sequence[Path], at: Sequence[Ints]) -> Reads:
    targets = np.concatenate([_NOTHING, *(path.targets for path in paths)])
    pairs, slots = np.unique((np.concatenate([_NOTHING, *at]) << 32) + targets, return_inverse=True)
    return Reads(pairs >> 32, pairs & 0xFFFFFFFF, slots)
