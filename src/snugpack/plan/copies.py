"""Copies of a path, kept apart so that each gets its own draws of dropout. R-Drop and SimCSE compare those."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from snugpack.plan.sample import COPY, TokenPath


def copy_numbers(rows: Iterable[np.ndarray], seen: Counter[bytes] | None = None) -> list[int]:
    """Return for each row how many equal ones come before it. ``seen`` counts on from earlier calls."""
    seen = Counter() if seen is None else seen
    numbers = []
    for row in rows:
        key = row.astype(np.int64).tobytes()
        numbers.append(seen[key])
        seen[key] += 1
    return numbers


def copies_apart(paths: Sequence[TokenPath], seen: Counter[bytes] | None = None) -> list[TokenPath]:
    """Mark each path's second copy as 1, its third as 2, and so on. Only paths with equal marks share a prefix."""
    numbers = copy_numbers((path.tokens for path in paths), seen)
    return [
        replace(path, columns={**path.columns, COPY: np.full(len(path), number)}) if number else path
        for path, number in zip(paths, numbers, strict=True)
    ]
