"""The most valuable pack, given a value for each kind. In integers, so that a bound built on it is exact."""

import numpy as np
from numba import njit

from snugpack.plan.sample import Ints


@njit(cache=True)
def worth(sizes: Ints, values: Ints, capacity: int, layers: int) -> Ints:
    """``table[d, r]``: the most that ``d`` samples or fewer are worth in ``r`` tokens, for ``d`` up to ``layers``.

    With no layers the table has one row, for any number of samples. Sizes increase, and are above 0.
    """
    table = np.zeros((layers + 1, capacity + 1), np.int64)
    for layer in range(min(layers, 1), layers + 1):
        row, fewer = table[layer], table[max(layer - 1, 0)]
        highest = 0
        for kind in range(len(sizes)):
            size, value = sizes[kind], values[kind]
            if value > highest:  # otherwise a shorter kind is worth as much
                highest = value
                into, rest = row[size:], fewer[: capacity + 1 - size]
                for room in range(len(into)):
                    into[room] = max(into[room], rest[room] + value)
    return table


@njit(cache=True)
def best_around(first: int, table: Ints, sizes: Ints, values: Ints) -> list[int]:
    """The kinds in the most valuable pack that holds a sample of kind ``first``."""
    limited = len(table) > 1
    layer, room = len(table) - 1 - limited, table.shape[1] - 1 - sizes[first]
    kinds = [first]
    while table[layer, room]:
        fewer = layer - limited
        for kind in range(len(sizes) - 1, -1, -1):
            if values[kind] and sizes[kind] <= room:
                rest = room - sizes[kind]
                if table[fewer, rest] + values[kind] == table[layer, room]:
                    kinds.append(kind)
                    layer, room = fewer, rest
                    break
    return kinds
