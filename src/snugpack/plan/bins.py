"""The fewest bins for the few items of one step."""

from collections.abc import Sequence

SEARCH_LIMIT = 2000
"""Placements tried after first fit. It keeps planning near a millisecond, and settles steps of about a dozen items."""


def fewest_bins(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indices of ``sizes`` into bins. An item over the capacity gets a bin to itself."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    alone = [[index] for index in order if sizes[index] > capacity]
    order = order[len(alone) :]
    items = [sizes[index] for index in order]
    places = _first_fit(items, capacity)
    least = max(1, -(-sum(items) // capacity))
    while (count := max(places, default=0)) >= least and (better := _search(items, capacity, count)):
        places = better
    bins: dict[int, list[int]] = {}
    for index, place in zip(order, places, strict=True):
        bins.setdefault(place, []).append(index)
    return [sorted(members) for members in (*alone, *bins.values())]


def _first_fit(items: list[int], capacity: int) -> list[int]:
    loads: list[int] = []
    places = []
    for size in items:
        place = next((place for place, load in enumerate(loads) if load + size <= capacity), len(loads))
        if place == len(loads):
            loads.append(0)
        loads[place] += size
        places.append(place)
    return places


def _search(items: list[int], capacity: int, count: int) -> list[int] | None:
    """Backtrack for a way to put decreasing ``items`` into ``count`` bins."""
    loads = [0] * count
    slack = count * capacity - sum(items)
    places: list[int] = []
    first = 0
    for _ in range(SEARCH_LIMIT):
        size = items[len(places)]
        # Bins with equal loads are interchangeable, so only the first of them is tried.
        fitting = (b for b in range(first, count) if loads[b] + size <= capacity and loads.index(loads[b]) == b)
        place = next(fitting, None)
        if place is not None and sum(capacity - load for load in loads if load + items[-1] > capacity) <= slack:
            loads[place] += size
            places.append(place)
            first = 0
            if len(places) == len(items):
                return places
        elif places:
            last = places.pop()
            loads[last] -= items[len(places)]
            first = last + 1
        else:
            break
    return None
