"""What a data set of tokens asks of the budget."""

from typing import Any

import numpy as np

from snugpack.data.store import Store
from snugpack.objective.base import BudgetBounds, default_budget
from snugpack.plan.prefixes import find_prefixes


def token_bounds(dataset: Any, lengths: np.ndarray, device: str, *, pairs: bool) -> BudgetBounds:
    """``lengths`` has each row's longest path."""
    if not len(lengths):
        return BudgetBounds(largest=1, where="the stream", ceiling=default_budget(device, 1))
    index = int(np.argmax(lengths))
    where = dataset.where(index) if hasattr(dataset, "where") else f"row {index} of the data set"
    ceiling = default_budget(device, largest := int(lengths[index]))
    if isinstance(dataset, Store):
        # A chat with a path for each turn should fit in one pass. So should every pair, or it takes a third forward.
        ceiling = max(ceiling, find_prefixes(dataset.paths(index)).cost())
        for row in np.argsort(-lengths).tolist() if pairs else ():
            if 2 * lengths[row] <= ceiling:
                break
            ceiling = max(ceiling, find_prefixes(dataset.paths(row)).cost())
    return BudgetBounds(largest=largest, where=where, ceiling=ceiling)
