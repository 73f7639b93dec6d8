"""The two shapes that every algorithm works on: how often each length occurs, and packs as repeated patterns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from snugpack.plan.sample import Ints


@dataclass(frozen=True, eq=False)
class Histogram:
    """``counts[k]`` samples have the length ``sizes[k]``, and are said to be of kind ``k``. Sizes increase."""

    sizes: Ints
    counts: Ints

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def tokens(self) -> int:
        return int(self.sizes @ self.counts)


@dataclass(frozen=True, eq=False)
class Patterns:
    """``repeats[p]`` packs each hold one sample of every kind in ``kinds[offsets[p]:offsets[p + 1]]``.

    With the sizes ``2 3 5``, four packs of ``5 3`` and one of ``2 2 2`` are::

        kinds    2 1 0 0 0
        offsets  0 2 5
        repeats  4 1
    """

    kinds: Ints
    offsets: Ints
    repeats: Ints

    @property
    def packs(self) -> int:
        return int(self.repeats.sum())

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.kinds, other.kinds]),
            np.concatenate([self.offsets, other.offsets[1:] + self.offsets[-1]]),
            np.concatenate([self.repeats, other.repeats]),
        )


def tally(lengths: Ints) -> tuple[Histogram, Ints]:
    """The histogram of the lengths, and the kind of each."""
    if lengths.max() > 2**20 + 4 * len(lengths):  # too sparse for a table with an entry per length
        sizes, kinds, counts = np.unique(lengths, return_inverse=True, return_counts=True)
        return Histogram(sizes, counts), kinds
    table = np.bincount(lengths)
    sizes = np.flatnonzero(table)
    histogram = Histogram(sizes, table[sizes])
    table[sizes] = np.arange(len(sizes))
    return histogram, table[lengths]
