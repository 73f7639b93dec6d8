"""Steps of images of mixed sizes: every image once, every step full, and one pass for each size in a step."""

import gc
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from snugpack.errors import SnugpackError
from snugpack.plan.remainders import group_remainders

Leftovers = Literal["mix", "resample"]
Ints = NDArray[np.int64]

_HUGE = 100_000


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A million new lists hold no cycles, but set off collections that take longer than all the planning."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def superbatches(
    sizes: Iterable[Hashable],
    batch_size: int,
    *,
    seed: int = 0,
    epoch: int = 0,
    leftovers: Leftovers = "mix",
    budget: int | None = None,
) -> list[list[list[int]]]:
    """Plan an epoch as steps, each a list of passes, each a list of indices into ``sizes`` that share a size.

    Buckets of 3, 4 and 5 images at batch size 2 give, in a random order::

        [a a]   [b b]   [b b]   [c c]   [c c]   [a] [c]

    Args:
        sizes: One hashable value for each image, such as ``(width, height)``.
        batch_size: The images in a step. Only the last step can hold fewer.
        seed: With ``epoch``, chooses the order of the steps and which images are left over.
        leftovers: ``mix`` joins what is left of the buckets into full steps, in as few passes as possible.
            ``resample`` replaces those steps with batches of one size, drawn with replacement: one pass each, but
            some images are repeated and others missed.
        budget: The most pixels in a pass. It splits passes and never changes a step. Sizes must then be
            ``(width, height)`` or pixel counts; an image over the budget gets a pass to itself.
    """
    _check_whole("batch_size", batch_size, 1)
    _check_whole("seed", seed, 0)
    _check_whole("epoch", epoch, 0)
    if budget is not None:
        _check_whole("budget", budget, 1)
    if leftovers not in ("mix", "resample"):
        raise SnugpackError(f"leftovers={leftovers!r} is not one of mix, resample.")
    kinds, bucket = _number(sizes)
    if not kinds:
        return []
    batch_size = int(batch_size) if leftovers == "resample" else min(int(batch_size), len(bucket))
    order = _order(bucket, batch_size, leftovers, np.random.default_rng([seed, epoch]))

    opens_step = np.arange(len(order)) % batch_size == 0
    starts = np.flatnonzero(opens_step | (np.diff(bucket[order], prepend=-1) != 0))
    indices = order.tolist()
    passes = [indices[start:end] for start, end in pairwise([*starts.tolist(), len(order)])]
    steps = [passes[start:end] for start, end in pairwise([*np.flatnonzero(opens_step[starts]).tolist(), len(passes)])]
    if budget is None:
        return steps
    room = np.array([min(batch_size, max(1, budget // _pixels(size))) for size in kinds])[bucket].tolist()
    return [[part for one in step for part in split_evenly(one, room[one[0]])] for step in steps]


def split_evenly(items: list[Any], most: int) -> list[list[Any]]:
    """The fewest parts of at most ``most`` items, as equal as they can be."""
    if len(items) <= most:
        return [items]
    parts = -(-len(items) // most)
    return [items[part * len(items) // parts : (part + 1) * len(items) // parts] for part in range(parts)]


def _check_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SnugpackError(f"{name}={value!r} must be a whole number, {least} or more.")


def _pixels(size: Any) -> int:
    sides = size if isinstance(size, tuple) else (size,)
    if not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise SnugpackError(f"A budget needs sizes that are (width, height) or pixel counts, but one is {size!r}.")
    return prod(map(int, sides))


def _number(sizes: Any) -> tuple[Sequence[Hashable], Ints]:
    """The distinct sizes, and the number of each image's size among them."""
    if hasattr(sizes, "tolist"):  # The elements of a tensor hash by identity, and the rows of an array not at all.
        sizes = zip(*sizes.T.tolist(), strict=True) if sizes.ndim == 2 else sizes.tolist()
    numbers: dict[Hashable, int] = {}
    try:
        bucket = [numbers.setdefault(size, len(numbers)) for size in sizes]
    except TypeError as error:
        raise SnugpackError(f"sizes must hold hashable values, such as (width, height) tuples: {error}.") from error
    return list(numbers), np.array(bucket, dtype=np.int64)


def _order(bucket: Ints, batch_size: int, leftovers: Leftovers, rng: np.random.Generator) -> Ints:
    """The epoch's images in one line, which falls into steps when cut every ``batch_size``."""
    counts = np.bincount(bucket)
    remainders, first = counts % batch_size, np.cumsum(counts) - counts
    shuffled = rng.permutation(len(bucket))
    # By bucket, whose first images are its leftovers. Sorting unique keys is several times faster than a stable sort.
    images = shuffled[np.sort(bucket[shuffled] * len(bucket) + np.arange(len(bucket))) % len(bucket)]
    is_leftover = np.arange(len(images)) < np.repeat(first + remainders, counts)

    if leftovers == "mix":
        line = _line_up(remainders, batch_size, len(bucket) > _HUGE, rng)
        lengths = remainders[line]
        rest = images[np.repeat(first[line] - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())]
    else:
        drawn = rng.choice(bucket[images[is_leftover]], (-(-remainders.sum() // batch_size), 1))
        rest = images[first[drawn] + rng.integers(counts[drawn], size=(len(drawn), batch_size))].ravel()

    order = np.concatenate([images[~is_leftover], rest])
    full = len(order) - len(order) % batch_size
    steps = order[:full].reshape(-1, batch_size)
    return np.concatenate([steps[rng.permutation(len(steps))].ravel(), order[full:]])


def _line_up(remainders: Ints, batch_size: int, huge: bool, rng: np.random.Generator) -> Ints:
    """The buckets that have leftovers, in an order that puts the most cuts between buckets."""
    buckets = rng.permutation(np.flatnonzero(remainders))
    counts = Counter(remainders[buckets].tolist())
    # The gap in the short step joins a group like any remainder. That group goes last.
    gap = int(-remainders.sum() % batch_size)
    if gap:
        counts[gap] += 1
    groups = list(group_remainders(tuple(sorted(counts.items())), batch_size, huge).elements())
    if gap:
        last = list(groups.pop(rng.choice([at for at, group in enumerate(groups) if gap in group])))
        last.remove(gap)
        groups.append(tuple(last))
    wanted = [remainder for group in groups for remainder in group]
    line = np.empty_like(buckets)
    line[np.argsort(wanted, kind="stable")] = buckets[np.argsort(remainders[buckets], kind="stable")]
    return line
