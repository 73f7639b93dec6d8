"""The length of every row of a user's own data set, without collating it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from snugpack.data.parser import PACKS, Parser
from snugpack.errors import SnugpackError
from snugpack.plan.padding import without_padding


def numbered_rows(dataset: Any, numbers: Sequence[int] | None = None) -> Iterator[tuple[int, Any]]:
    numbers = range(len(dataset)) if numbers is None else numbers
    for start in range(0, len(numbers), 128):
        indices = list(numbers[start : start + 128])
        rows = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        yield from zip(indices, rows, strict=True)


def row_lengths(dataset: Any, parser: Parser | None = None) -> np.ndarray:
    """Each row's longest sample, without padding. With no ``parser``, the labels are not looked at."""
    if not hasattr(dataset, "__len__") or not len(dataset):
        return np.zeros(0, dtype=np.int64)
    plain_table = hasattr(dataset, "with_format") and dataset.format["type"] != "custom"
    if plain_table and "input_ids" in dataset.column_names and set(PACKS).isdisjoint(dataset.column_names):
        return np.concatenate([_arrow_lengths(table) for table in dataset.with_format("arrow").iter(4096)])
    lengths = np.zeros(len(dataset), dtype=np.int64)
    for index, row in numbered_rows(dataset):
        if parser is None and isinstance(row, Mapping):
            row = {name: row.get(name) for name in ("input_ids", "attention_mask", *PACKS)}
        try:
            paths = [path for sample in (parser or Parser())(row) for path in sample.paths]
            lengths[index] = max(len(without_padding(path)) for path in paths)
        except SnugpackError as error:
            raise SnugpackError(f"Row {index} of the data set: {error}") from None
    return lengths


def _arrow_lengths(table: Any) -> np.ndarray:
    from pyarrow import compute

    if "attention_mask" not in table.column_names:
        return compute.list_value_length(table["input_ids"]).to_numpy()
    masks = table["attention_mask"].combine_chunks()
    rows = compute.list_parent_indices(masks).to_numpy()
    return np.bincount(rows[compute.list_flatten(masks).to_numpy(zero_copy_only=False) != 0], minlength=len(table))
