"""Deal a layer's attention heads to the processes that compute a pass together."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise


@dataclass(frozen=True)
class HeadRange:
    """Some query heads, and the heads of keys and values that they read."""

    queries: range
    keys: range


@cache
def deal_heads(count: int, key_count: int, processes: int) -> tuple[HeadRange, ...]:
    """Queries are dealt as evenly as can be, and a key head goes to every process that reads it. Some may get none."""
    edges = [count * process // processes for process in range(processes + 1)]
    return tuple(_with_keys(start, stop, count // key_count) for start, stop in pairwise(edges))


def even_parts(heads: HeadRange, ratio: int) -> list[HeadRange]:
    """Cut into at most three parts, in each of which all key heads serve equally many queries, as kernels need.

    With ``ratio`` 3, the queries 2 to 9 give ``2``, ``3 4 5 6 7 8`` and ``9``. So no key head has to be repeated.
    """
    start, stop = heads.queries.start, heads.queries.stop
    inner = (edge for edge in (-(-start // ratio) * ratio, stop // ratio * ratio) if start < edge < stop)
    return [_with_keys(first, last, ratio) for first, last in pairwise(sorted({start, *inner, stop}))]


def _with_keys(start: int, stop: int, ratio: int) -> HeadRange:
    return HeadRange(range(start, stop), range(start // ratio, -(-stop // ratio)) if stop > start else range(0))
