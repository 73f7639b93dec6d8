"""What the text planner is given."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

IGNORE = -100
"""The label of a token that is not supervised."""


@dataclass(frozen=True, eq=False)
class View:
    """From position ``start`` until the next view, tokens do not see the ``hidden`` positions (sorted, below start)."""

    start: int
    hidden: Ints


@dataclass(frozen=True, eq=False)
class Path:
    """Tokens at positions 0, 1, 2, ..., where the output at position ``at[i]`` has to predict ``targets[i]``.

    ``at`` increases. Without ``views``, a token sees every token before it.
    """

    tokens: Ints
    at: Ints
    targets: Ints
    views: tuple[View, ...] = ()

    @classmethod
    def causal(cls, tokens: ArrayLike, labels: ArrayLike | None = None, views: tuple[View, ...] = ()) -> Self:
        """Read labels as transformers does: each is predicted from the position before it, unless it is -100."""
        ids = np.asarray(tokens, dtype=np.int64)
        following = (ids if labels is None else np.asarray(labels, dtype=np.int64))[1:]
        at = np.flatnonzero(following != IGNORE)
        return cls(ids, at, following[at], views)

    def __len__(self) -> int:
        return len(self.tokens)

    def needed(self) -> Self:
        """The path without the tail that no prediction depends on, given causal attention."""
        end = int(self.at[-1]) + 1 if len(self.at) else 0
        return type(self)(self.tokens[:end], self.at, self.targets, tuple(v for v in self.views if v.start < end))


Sample = tuple[Path, ...]
"""One training example: paths that share a weight."""
