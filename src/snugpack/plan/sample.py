"""What the text planner is given."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

IGNORE = -100
"""The label of a token that is not supervised."""

NOTHING = np.zeros(0, dtype=np.int64)

TYPES = ("token_type_ids", "mm_token_type_ids")
"""Columns that are inputs of some models."""

# Columns that are for the planner, and not inputs of the model.
KEY = "key"  # keeps tokens apart that have equal ids but are not the same
POSITION = "position"  # where windows and chunks take a token to be, if not at 0, 1, 2, ...
COPY = "copy"  # numbers the copies of a path, which under dropout must not merge
PADDING = "padding"  # 1 at the cells of a row whose padding may change its result


@dataclass(frozen=True, eq=False)
class View:
    """From position ``start`` until the next view, tokens do not see the ``hidden`` positions (sorted, below start)."""

    start: int
    hidden: Ints


@dataclass(frozen=True, eq=False)
class Picture:
    """The tokens from ``start`` to ``end`` hold a picture's placeholders. They are shared, or cut, only as a whole.

    Attributes:
        digest: Names the content. Pictures with equal digests are the same.
        source: A file's path, encoded bytes, or the tensors that a processor has made.
    """

    start: int
    end: int
    digest: str
    source: Any


@dataclass(frozen=True, eq=False)
class TokenPath:
    """A sequence of tokens. Without ``views``, a token of a causal model sees every token before it.

    Attributes:
        labels: As transformers takes them: unshifted, and -100 where not supervised. Empty if there are none.
        columns: Further values for each token, such as ``token_type_ids``. Tokens merge only where all are equal.
        shift: Label ``i`` is predicted from the output at ``i - shift``.
    """

    tokens: np.ndarray
    labels: np.ndarray = field(default_factory=lambda: NOTHING)
    views: tuple[View, ...] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    shift: int = 1
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def causal(cls, tokens: ArrayLike, labels: ArrayLike | None = None, views: tuple[View, ...] = ()) -> Self:
        """Without labels, every token is supervised."""
        ids = np.asarray(tokens, dtype=np.int64)
        return cls(ids, ids if labels is None else np.asarray(labels, dtype=np.int64), views)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def at(self) -> Ints:
        """The positions whose output has to predict something, in increasing order."""
        return np.flatnonzero(self.labels[self.shift :] != IGNORE)

    @property
    def targets(self) -> np.ndarray:
        return self.labels[self.at + self.shift]

    def column(self, name: str) -> np.ndarray:
        """Zeros, if the path has no such column."""
        return self.columns[name] if name in self.columns else np.zeros_like(self.tokens)

    def take(self, index: slice | np.ndarray) -> Self:
        """A path of some of the tokens, in their order. It has the pictures that are left whole."""
        labels = self.labels[index] if len(self.labels) else self.labels
        columns = {name: values[index] for name, values in self.columns.items()}
        pictures = tuple(self._pictures_among(np.arange(len(self))[index])) if self.pictures else ()
        return replace(self, tokens=self.tokens[index], labels=labels, columns=columns, pictures=pictures)

    def needed(self) -> Self:
        """The path without the tail that no prediction depends on, given causal attention."""
        end = int(self.at[-1]) + 1 if len(self.at) else 0
        for picture in self.pictures:
            end = picture.end if picture.start < end < picture.end else end
        views = tuple(view for view in self.views if view.start < end)
        return replace(self.take(slice(end)), labels=self.labels, views=views)

    def predicting(self, start: int, end: int) -> Self:
        """The path with only those labels that the outputs from ``start`` to ``end`` predict."""
        if not len(self.at) or (start <= self.at[0] and self.at[-1] < end):
            return self
        labels = self.labels[: end + self.shift].copy()
        labels[: start + self.shift] = IGNORE
        return replace(self, labels=labels)

    def _pictures_among(self, kept: Ints) -> Iterator[Picture]:
        for picture in self.pictures:
            start, end = np.searchsorted(kept, [picture.start, picture.end]).tolist()
            if end - start == picture.end - picture.start:
                yield replace(picture, start=start, end=end)


@dataclass(frozen=True, eq=False)
class Sample:
    """One training example: paths that share a weight, and named values for the whole, such as its ``label``."""

    paths: tuple[TokenPath, ...]
    extras: Mapping[str, Any] = field(default_factory=dict)


def column_names(paths: Iterable[TokenPath]) -> list[str]:
    return sorted({name for path in paths for name in path.columns})


def longest_path(samples: Iterable[Sample]) -> int:
    """In tokens; 0 if there are none."""
    return max((len(path) for sample in samples for path in sample.paths), default=0)
