"""From a solver's patterns, whose slots need not match the samples one for one, to packs of real samples."""

import numpy as np
from numba import njit

from snugpack.plan.packs.histogram import Histogram, Patterns
from snugpack.plan.sample import Ints


def seat(
    histogram: Histogram, slots: Patterns, widths: Ints, capacity: int, depth: int, *, eager: bool
) -> tuple[Patterns, Histogram]:
    """Give each slot the longest remaining sample that fits it. Returns the packs, and the samples left over.

    A slot of kind ``k`` is for lengths above ``widths[k - 1]``, up to ``widths[k]``. With ``eager`` it also takes
    shorter ones, and a pack spends the room that its slots leave unused on longer samples and then on more of them.
    That cannot hurt a later pack, because what remains is only shorter.
    """
    left = histogram.counts.copy()
    seated = _seat(
        histogram.sizes, left, np.append(0, widths), slots.kinds, slots.offsets, slots.repeats, capacity, depth, eager
    )
    return Patterns(*seated), Histogram(histogram.sizes, left)


@njit(cache=True)
def _seat(
    sizes: Ints, left: Ints, edges: Ints, plan: Ints, starts: Ints, wanted: Ints, capacity: int, depth: int, eager: bool
) -> tuple[Ints, Ints, Ints]:
    most = left.sum() + 1
    kinds, offsets, repeats = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    offsets[0] = patterns = end = 0
    below = np.arange(-1, len(sizes) - 1)  # where to look next once a kind has run out
    uses = np.zeros(len(sizes), np.int64)

    for pattern in range(len(wanted)):
        planned = plan[starts[pattern] : starts[pattern + 1]]
        floors, slots = edges[planned], edges[planned + 1]
        todo = wanted[pattern]
        while todo:
            start, slot, spare = end, 0, capacity - slots.sum()
            while end - start < depth and (eager or slot < len(slots)):
                width = (slots[slot] if slot < len(slots) else 0) + (spare if eager else 0)
                kind = first = np.searchsorted(sizes, width + 1) - 1
                while kind >= 0 and not left[kind]:
                    kind = below[kind]
                while first > kind:
                    below[first], first = kind, below[first]
                spare = width
                if kind >= 0 and (eager or sizes[kind] > floors[slot]):
                    spare -= sizes[kind]
                    left[kind] -= 1
                    uses[kind] += 1
                    kinds[end] = kind
                    end += 1
                elif slot >= len(slots):
                    break
                slot += 1
            if end == start:
                break

            again = todo - 1
            for kind in kinds[start:end]:
                again = min(again, left[kind] // uses[kind])
            for kind in kinds[start:end]:
                left[kind] -= again
                uses[kind] = 0
            todo -= again + 1
            repeats[patterns] = again + 1
            patterns += 1
            offsets[patterns] = end
    return kinds[:end], offsets[: patterns + 1], repeats[:patterns]
