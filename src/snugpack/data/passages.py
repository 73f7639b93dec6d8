"""Tokenised rows into an encoder's samples, and back into a padded batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.plan.sample import IGNORE, Ints, Path

_LABELS = ("labels", "label", "label_ids")  # the stock collators take any of these
_FIELDS = ("input_ids", "attention_mask", "token_type_ids", *_LABELS)
_NOTHING = np.zeros(0, dtype=np.int64)

Collator = Callable[[list[Any]], Any]


@dataclass(frozen=True, eq=False)
class Passage(Path):
    """A sample whose tokens all see each other. ``at`` and ``targets`` stay empty until an objective fills them."""

    types: Ints | None = None  # token_type_ids
    label: np.ndarray | None = None  # as the row gave it: for the whole sample, or for each token
    row: int | None = None  # keys the masking


def passages(rows: list[Any], collator: Collator | None, inputs: Collection[str], *, per_token: bool) -> list[Passage]:
    """Run the user's collator, if any, and take the padding off again. ``inputs`` names what the model would read."""
    if collator is not None:
        batch = collator(rows)
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise SnugpackError("data_collator must return a mapping with input_ids.")
        rows = [
            {name: column[index] if name in _FIELDS else column for name, column in batch.items() if column is not None}
            for index in range(len(batch["input_ids"]))
        ]
    return [_passage(row, inputs, per_token) for row in rows]


def pad_passages(samples: Sequence[Passage], pad_id: int, *, per_token: bool) -> dict[str, Tensor]:
    """A padded batch for the stock model."""
    batch = {
        "input_ids": padded([sample.tokens for sample in samples], pad_id),
        "attention_mask": padded([np.ones_like(sample.tokens) for sample in samples], 0),
    }
    if any(sample.types is not None for sample in samples):
        batch["token_type_ids"] = padded([token_types(sample) for sample in samples], 0)
    labels = [sample.label for sample in samples if sample.label is not None]
    if len(labels) == len(samples):
        batch["labels"] = padded(labels, IGNORE) if per_token else np.stack(labels)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def padded(rows: Sequence[Ints], filling: int) -> Ints:
    result = np.full((len(rows), max(map(len, rows))), filling, dtype=np.int64)
    for into, row in zip(result, rows, strict=True):
        into[: len(row)] = row
    return result


def token_types(path: Path) -> Ints:
    types = getattr(path, "types", None)
    return np.zeros_like(path.tokens) if types is None else types


def _passage(row: Any, inputs: Collection[str], per_token: bool) -> Passage:
    if isinstance(row, Passage):
        return row
    if not isinstance(row, Mapping) or row.get("input_ids") is None:
        raise SnugpackError("A row has no input_ids. Tokenise the data first.")
    for name in (*inputs, "seq_lengths"):
        if name not in _FIELDS and row.get(name) is not None:
            raise SnugpackError(f"Rows hold {name}, which cannot be packed. Remove it, or use transformers.Trainer.")
    label = next((_numbers(row[name], name) for name in _LABELS if row.get(name) is not None), None)
    names = ["input_ids", "attention_mask", *{"token_type_ids"}.intersection(inputs)]
    columns = {name: _numbers(row[name], name) for name in names if row.get(name) is not None}
    if per_token and label is not None:
        columns["labels"] = label
    shape = columns["input_ids"].shape
    for name, values in columns.items():
        if len(shape) != 1 or values.shape != shape or (values.dtype.kind == "f" and name != "attention_mask"):
            raise SnugpackError(f"A row's {name} must be one list of whole numbers, one for each token.")
    if "attention_mask" in columns:
        real = columns["attention_mask"] != 0
        columns = {name: values[real] for name, values in columns.items()}
    if not len(columns["input_ids"]):
        raise SnugpackError("A row has no tokens. Remove it.")
    return Passage(
        columns["input_ids"],
        _NOTHING,
        _NOTHING,
        types=columns.get("token_type_ids"),
        label=columns.get("labels", label),
    )


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.dtype.kind not in "iubf":
        raise SnugpackError(f"A row's {name} must be numbers, not {values!r:.40}.")
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64, copy=False)
