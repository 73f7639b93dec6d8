"""Tokenised rows into samples, however they were padded or packed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.errors import SnugpackError, say_once
from snugpack.plan.sample import IGNORE, Ints, Path, Sample

FIELDS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")
"""What a row may hold."""

# A flattening collator's restatements of position_ids.
_DERIVED = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


def collate_rows(
    rows: list[Any], collator: Callable[[list[Any]], Any] | None, inputs: Iterable[str] = ()
) -> list[Sample]:
    """Run the user's collator, if any, and take the padding off again. ``inputs`` names what the model would read."""
    if collator is not None:
        batch = collator(rows)
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise SnugpackError("data_collator must return a mapping with input_ids.")
        columns = {name: column for name, column in batch.items() if column is not None and name not in _DERIVED}
        rows = [
            {name: column[index] if name in FIELDS else column for name, column in columns.items()}
            for index in range(len(batch["input_ids"]))
        ]
    unsupported = {*inputs, "shift_labels"}.difference(FIELDS)
    for row in rows:
        if isinstance(row, Mapping) and (extra := [name for name in unsupported if row.get(name) is not None]):
            raise SnugpackError(
                f"Rows hold {extra[0]}, which cannot be packed. Remove it, or use transformers.Trainer."
            )
    return [sample for row in rows for sample in row_samples(row)]


def row_samples(row: Any) -> list[Sample]:
    """The parts of a row are separate samples, as in a pack, unless it says that they are ``branches`` of one."""
    paths = tuple(row_paths(row))
    return [paths] if isinstance(row, Mapping) and row.get("branches") else [(path,) for path in paths]


def row_paths(row: Any) -> Iterator[Path]:
    """One path, or one for each of ``seq_lengths``. Without labels, every token is supervised."""
    if not isinstance(row, Mapping):
        row = {"input_ids": row}
    if row.get("input_ids") is None:
        raise SnugpackError(f"A row has no input_ids, only {', '.join(row) or 'nothing'}. Tokenise the data first.")
    tokens = _integers(row["input_ids"], "input_ids")
    fields = {name: _integers(row[name], name) for name in FIELDS[1:] if row.get(name) is not None}
    sizes = fields.pop("seq_lengths", None)
    for name, values in fields.items():
        if len(values) != len(tokens):
            raise SnugpackError(f"A row has {len(tokens):,} input_ids but {len(values):,} {name}.")
    labels, positions = fields.get("labels", tokens), fields.get("position_ids")
    if "attention_mask" in fields and not (real := fields["attention_mask"] != 0).all():
        if "labels" in fields and (labels[~real] != IGNORE).any():
            say_once("Some padding has labels other than -100. The stock Trainer would train on it; snugpack does not.")
        tokens, labels, positions = tokens[real], labels[real], None if positions is None else positions[real]
    if sizes is None and positions is not None and len(positions):
        starts = np.flatnonzero(positions == 0)
        sizes = np.diff(starts, append=len(positions))
        if positions[0] or (positions != np.arange(len(positions)) - np.repeat(starts, sizes)).any():
            raise SnugpackError("position_ids must count 0, 1, 2, ... within each sample.")
    if sizes is None:
        yield Path.causal(tokens, labels)
        return
    if sizes.sum() != len(tokens) or (sizes < 1).any():
        raise SnugpackError(f"seq_lengths must be above 0 and add up to the row's {len(tokens):,} input_ids.")
    edges = np.cumsum(sizes)[:-1]
    yield from map(Path.causal, np.split(tokens, edges), np.split(labels, edges))


def pad_rows(rows: list[Any], pad_id: int = 0) -> dict[str, Tensor]:
    """A padded batch for the stock model, one sample to a row."""
    paths = [path for row in rows for path in row_paths(row)]
    shape = (len(paths), max(map(len, paths)))
    tokens, labels, mask = np.full(shape, pad_id), np.full(shape, IGNORE), np.zeros(shape, dtype=np.int64)
    for index, path in enumerate(paths):
        tokens[index, : len(path)], mask[index, : len(path)] = path.tokens, 1
        labels[index, path.at + 1] = path.targets
    return {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask), "labels": torch.tensor(labels)}


def _integers(values: Any, name: str) -> Ints:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub" and name != "attention_mask"):
        raise SnugpackError(
            f"A row's {name} must be one list of whole numbers, not {array.dtype} of shape {array.shape}."
        )
    return array.astype(np.int64, copy=False)
