"""The collator of a trainer that was given none."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import default_data_collator

from snugpack.data.parser import FIELDS, LABELS, MASKS, PARSED, Parser
from snugpack.errors import SnugpackError
from snugpack.plan.batches import pad_arrays
from snugpack.plan.sample import IGNORE, PADDING, TYPES
from snugpack.vision.inputs import PICTURE_INPUTS, join_inputs, picture_inputs
from snugpack.vision.processor import picture_tensors

_CAUSAL = Parser()


def pad_rows(
    rows: list[Any], pad_id: int = 0, *, parser: Parser = _CAUSAL, left: bool = False, add_labels: bool = True
) -> dict[str, Any]:
    """A padded batch for the stock model, one sample to a row. It is the stock collators' wherever those work.

    Beyond them, it pads every column that has a value for each token, splits packs and applies TRL's masks. With
    ``add_labels``, a causal row without labels is supervised throughout.
    """
    rows = [plain for row in rows for plain in _plain_rows(row, parser, add_labels and parser.causal)]
    if left and parser.causal and parser.shifts:
        rows = _without_first_labels(rows)
    batch: dict[str, Any] = {}
    names = dict.fromkeys(name for row in rows for name in row)
    if parser.takes_pictures and (pictures := [own for row in rows if (own := picture_inputs(row))]):
        batch |= join_inputs(pictures)
        for name in names.keys() & TYPES:  # a processor may give none for text alone
            rows = [{name: np.zeros(len(row["input_ids"]), dtype=np.int64)} | row for row in rows]
    for name in (name for name in names if not parser.takes_pictures or name not in PICTURE_INPUTS):
        try:
            batch |= _stacked(name, rows, {"input_ids": pad_id, "labels": IGNORE}.get(name, 0), left)
        except (KeyError, ValueError, TypeError, RuntimeError):
            # Any other column is of no use to the model, and a loss of the user's own would say that it is missing.
            if name in (*FIELDS, *parser.model_inputs):
                for row in rows:
                    parser(row)  # which says what is wrong, if it can
                raise SnugpackError(f"The rows' {name} cannot be stacked. Give a data_collator that does.") from None
    return batch


def _without_first_labels(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row that is about to get padding on its left would have its first label predicted from that."""
    width = max((len(row.get("input_ids", ())) for row in rows), default=0)
    changed = []
    for row in rows:
        if 0 < len(row.get("input_ids", ())) < width and np.ndim(row.get("labels", 0)) == 1:
            row = row | {"labels": np.r_[IGNORE, np.asarray(row["labels"])[1:]]}
        changed.append(row)
    return changed


def _stacked(name: str, rows: list[dict[str, Any]], filling: int, left: bool) -> dict[str, Any]:
    values = [np.asarray(row[name].cpu() if torch.is_tensor(row[name]) else row[name]) for row in rows]
    by_token = all(own.shape[:1] == (len(row["input_ids"]),) for own, row in zip(values, rows, strict=True))
    if by_token and values[0].dtype.kind in "iubf":
        return {name: torch.from_numpy(pad_arrays(values, filling, left=left))}
    return default_data_collator([{name: row[name]} for row in rows])


def _plain_rows(row: Any, parser: Parser, add_labels: bool) -> Iterator[dict[str, Any]]:
    """Rows in the stock model's own terms."""
    row = {"input_ids": row} if not isinstance(row, Mapping) else row
    row = {name: value for name, value in row.items() if value is not None}
    if "input_ids" in row and not row.keys() & {PARSED, "seq_lengths", "position_ids", *MASKS}:
        mask = row.setdefault("attention_mask", np.ones(len(row["input_ids"]), dtype=np.int64))
        if add_labels:
            row.pop("label", None)  # a class, which is nothing to a language model
        for name in (name for name in LABELS[1:] if name in row):
            row.setdefault("labels", row.pop(name))
        if add_labels and "labels" not in row:
            (path,) = parser({"input_ids": row["input_ids"]})[0].paths
            row["labels"] = np.where(np.asarray(mask) != 0, path.tokens, IGNORE)
        yield row
        return
    others = {name: value for name, value in row.items() if name not in (*FIELDS, PARSED, *PICTURE_INPUTS)}
    for sample in parser(row):
        for path in sample.paths:
            labels = path.labels if parser.token_labels and len(path.labels) else sample.extras.get("label")
            plain = {"input_ids": path.tokens, "attention_mask": 1 - path.column(PADDING), **path.columns}
            plain.pop(PADDING, None)
            pictures = join_inputs([picture_tensors(picture, parser.processor) for picture in path.pictures])
            yield others | plain | pictures | ({} if labels is None else {"labels": labels})
