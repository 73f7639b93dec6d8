"""The paths of the passes that take most memory, with which a budget is tried."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from snugpack.plan.sample import IGNORE, KEY, TokenPath


def unrelated_paths(lengths: Sequence[int], vocabulary: int, causal: bool) -> list[TokenPath]:
    """Random tokens, each with a prediction. No two paths merge, whatever their tokens."""
    rng, paths = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        labels = rng.integers(vocabulary // 2 + 1, size=length + causal)
        paths.append(TokenPath(labels[:length], labels, columns={KEY: np.full(length, number)}, shift=int(causal)))
    return paths


def branch(stem: TokenPath, depth: int, number: int) -> TokenPath:
    """The ``stem``'s first ``depth`` tokens, and one of its own. Branches with other ``number``s do not merge there."""
    path = stem.take(slice(depth + 1))
    labels = np.r_[np.full(depth + 1, IGNORE), path.tokens[-1]]
    return replace(path, labels=labels, columns={KEY: np.r_[path.columns[KEY][:depth], -1 - number]})


def twin(path: TokenPath) -> TokenPath:
    """The same tokens with other targets, which doubles the predictions and costs no token."""
    return replace(path, labels=(path.labels == 0).astype(np.int64))
