"""``snugpack.pack`` and its result."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, get_args, overload

import numpy as np
from numpy.typing import ArrayLike

from snugpack.errors import SnugpackError
from snugpack.plan.packs.bound import counting_bound
from snugpack.plan.packs.greedy import longest_pack_first, shortest_pack_first
from snugpack.plan.packs.histogram import tally
from snugpack.plan.packs.least_squares import least_squares
from snugpack.plan.packs.programme import near_minimum
from snugpack.plan.packs.shuffle import shuffled
from snugpack.plan.sample import Ints
from snugpack.settings.pack import Algorithm

LARGEST_CAPACITY = 2**31 - 1  # sums of lengths then fit 64 bits, and a position fits 32

_HEURISTICS = {
    "bfd": longest_pack_first,
    "lpfhp": longest_pack_first,
    "spfhp": shortest_pack_first,
    "nnlshp": least_squares,
}


@dataclass(frozen=True, eq=False)
class Packs(Sequence[Ints]):
    """A sequence of packs, each an array of the indices of its samples.

    Attributes:
        indices: Every sample's index, once, pack after pack.
        offsets: Pack ``p`` is ``indices[offsets[p]:offsets[p + 1]]``.
        fill: The share of the packs' capacity that samples take up, from 0 to 1.
        lower_bound: No way of packing these lengths, under the same ``max_per_pack``, has fewer packs.
    """

    indices: Ints
    offsets: Ints
    fill: float
    lower_bound: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, at: int) -> Ints: ...
    @overload
    def __getitem__(self, at: slice) -> list[Ints]: ...
    def __getitem__(self, at: int | slice) -> Ints | list[Ints]:
        chosen = range(len(self))[at]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        return self.indices[self.offsets[chosen] : self.offsets[chosen + 1]]


def pack(
    lengths: ArrayLike,
    capacity: int,
    *,
    algorithm: Algorithm = "best",
    max_per_pack: int | None = None,
    seed: int = 0,
) -> Packs:
    """Put samples of the given lengths into few packs of ``capacity`` tokens, and shuffle the packs.

    Args:
        lengths: Whole numbers from 1 to ``capacity``.
        capacity: The most tokens in a pack.
        algorithm: ``best`` solves a linear programme and is never worse than ``bfd`` (best-fit decreasing).
            ``spfhp``, ``lpfhp`` and ``nnlshp`` are those of Krell et al., arXiv 2107.02027.
        max_per_pack: The most samples in a pack. ``nnlshp`` never goes above 3.
        seed: Chooses the order of the packs, and which samples of equal length go where.
    """
    if algorithm not in get_args(Algorithm):
        raise SnugpackError(f"algorithm={algorithm!r} is not one of {', '.join(get_args(Algorithm))}.")
    capacity, seed = _whole("capacity", capacity, 1), _whole("seed", seed, 0)
    if capacity > LARGEST_CAPACITY:
        raise SnugpackError(f"capacity={capacity:,} is over the limit of {LARGEST_CAPACITY:,}.")
    depth = capacity if max_per_pack is None else min(capacity, _whole("max_per_pack", max_per_pack, 1))
    checked = _checked(lengths, capacity)
    if not len(checked):
        return Packs(np.zeros(0, np.int64), np.zeros(1, np.int64), 0.0, 0)

    histogram, kinds = tally(checked)
    if algorithm == "best":
        patterns, bound = near_minimum(histogram, capacity, depth)
    else:
        patterns = _HEURISTICS[algorithm](histogram, capacity, depth)
        bound = counting_bound(histogram, capacity, depth)
    indices, offsets = shuffled(patterns, kinds, histogram.counts, seed)
    return Packs(indices, offsets, histogram.tokens / (patterns.packs * capacity), bound)


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SnugpackError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def _checked(lengths: Any, capacity: int) -> Ints:
    if isinstance(lengths, list):
        with suppress(struct.error):  # several times as fast as NumPy on a list of integers
            lengths = np.frombuffer(struct.pack(f"{len(lengths)}q", *lengths), np.int64)
    array = np.asarray(lengths, dtype=object if isinstance(lengths, list | tuple) else None)
    if array.ndim != 1:
        raise SnugpackError("lengths must be a flat list or array, with one number for each sample.")
    if array.dtype.kind not in "iu":
        for index, length in enumerate(array.tolist()):
            if isinstance(length, bool) or not isinstance(length, Real) or length % 1 != 0:
                raise SnugpackError(f"The length at index {index} is {length!r:.40}, which is not a whole number.")
    if len(array) and (int(array.min()) < 1 or int(array.max()) > capacity):
        index = int(np.argmax((array < 1) | (array > capacity)))
        length = int(array[index])
        if length < 1:
            raise SnugpackError(f"The length at index {index} is {length}. A sample needs at least one token.")
        raise SnugpackError(
            f"The length at index {index} is {length}, over the capacity of {capacity}. "
            "Raise the capacity, or shorten or drop that sample."
        )
    return array.astype(np.int64, copy=False)
