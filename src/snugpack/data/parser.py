"""The parser of tokenised rows, whether they come from Python or from a file, and however they were padded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.padding import has_gaps, needs_padding, real_span, without_padding
from snugpack.plan.sample import IGNORE, NOTHING, PADDING, TYPES, Ints, Picture, Sample, TokenPath
from snugpack.vision.inputs import PICTURE_INPUTS, find_pictures, inputs_digest, picture_inputs
from snugpack.vision.processor import PictureProcessor

PARSED = "snugpack_samples"
"""The column of a row that already holds its samples."""
_PICTURES = "snugpack_pictures"

LABELS = ("labels", "label_ids", "label")  # the stock collators take any of these
MASKS = ("completion_mask", "assistant_masks")  # TRL's: only tokens marked 1 are supervised
PACKS = ("position_ids", "seq_lengths", "rows")  # they cut a row into samples
FIELDS = ("input_ids", "attention_mask", *LABELS, *MASKS, *PACKS, *TYPES)


def as_row(samples: list[Sample]) -> dict[str, Any]:
    """Parsed samples as a row for a data loader. Sampling by length reads its ``input_ids``."""
    tokens = [path.tokens for sample in samples for path in sample.paths]
    return {"input_ids": tokens[0] if len(tokens) == 1 else np.concatenate(tokens), PARSED: samples}


def unbatch(batch: Any, picture_token: int | None = None) -> list[dict[str, Any]]:
    """The rows of a collated batch. ``picture_token`` tells which of its pictures belong to which row."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        raise SnugpackError("data_collator must return a mapping with input_ids.")
    known = {name: _on_cpu(batch[name]) for name in FIELDS if batch.get(name) is not None}
    rows = [{**batch, **{name: known[name][n] for name in known}} for n in range(len(batch["input_ids"]))]
    if picture_token is not None and len(rows) > 1 and picture_inputs(batch):
        for row, pictures in zip(rows, _pictures(batch, np.asarray(known["input_ids"]) == picture_token), strict=True):
            row |= dict.fromkeys(PICTURE_INPUTS) | {_PICTURES: pictures}
    return rows


@dataclass(frozen=True, kw_only=True)
class Parser:
    """Messages do not name the row, which the caller knows.

    Attributes:
        causal: A causal row may be a pack, and without labels all its tokens are supervised.
        token_labels: Whether there is a label for each token. If not, it goes to the sample's extras.
        model_inputs: What the model would read. A row that holds one of those which cannot be packed is refused.
        picture_token: The placeholder, if the model takes pictures.
        processor: Turns the pictures that parsed samples have as files into tensors.
        shifts: Whether a causal row's labels have to be shifted, as nearly every model's own loss does.
        as_stock: A row keeps its padding if the stock model's result may depend on it. Otherwise each row is alone.
    """

    causal: bool = True
    token_labels: bool = True
    model_inputs: Collection[str] = ()
    picture_token: int | None = None
    processor: PictureProcessor | None = None
    shifts: bool = True
    as_stock: bool = True

    @property
    def takes_pictures(self) -> bool:
        return self.picture_token is not None or self.processor is not None

    def __call__(self, row: Any) -> list[Sample]:
        if not isinstance(row, Mapping):
            row = {"input_ids": row}
        if PARSED in row:
            return row[PARSED]
        row = {name: value for name, value in row.items() if value is not None}
        self._refuse_others(row)
        label = next((name for name in LABELS[: 2 if self.causal else 3] if name in row), None)
        columns = self._columns(row, label)
        padded = self._padded_path(row, columns, label)
        positions = columns.get("position_ids")
        if self._keeps_padding(padded, labelled=label is not None, has_positions=positions is not None):
            paths = [_with_positions(padded, row, positions)]
        elif has_gaps(padded):
            raise SnugpackError(
                "attention_mask has padding in the middle of the row, which the stock model counts as positions. "
                "Pad at the end."
            )
        else:
            paths = _unpacked(padded, row, positions)
        if self.causal:
            return [Sample((path,)) for path in paths]
        if padded.column(PADDING).all():
            raise SnugpackError("there are no tokens. Remove the row.")
        extras = {"label": _numbers(row[label], label)} if label and not self.token_labels else {}
        return [Sample(tuple(paths), extras)]

    def _columns(self, row: Mapping[str, Any], label: str | None) -> dict[str, Ints]:
        """Return the row's values for each token."""
        names = ["input_ids", "attention_mask", "position_ids", *(name for name in TYPES if name in self.model_inputs)]
        if self.causal:
            names += MASKS
        if label and self.token_labels:
            names.append(label)
        columns = {name: _integers(row[name], name) for name in names if name in row}
        length = len(columns["input_ids"])
        for name, values in columns.items():
            if len(values) != length:
                raise SnugpackError(
                    f"{length:,} input_ids but {len(values):,} {name}. There must be one for each token."
                )
        return columns

    def _padded_path(self, row: Mapping[str, Any], columns: Mapping[str, Ints], label: str | None) -> TokenPath:
        """Return the whole row as one path, with any padding marked."""
        tokens = columns["input_ids"]
        own = {name: columns[name] for name in TYPES if name in columns}
        padding = columns["attention_mask"] == 0 if "attention_mask" in columns else np.zeros(len(tokens), dtype=bool)
        if padding.any():
            own[PADDING] = padding.astype(np.int64)
        labels = columns.get(label or "", NOTHING)
        if self.causal and not label:  # every token is supervised that a real one predicts
            labels = np.where(padding | np.r_[False, padding[:-1]][: len(padding)], IGNORE, tokens)
        for name in (name for name in MASKS if name in columns):
            if label and (labels[1:][columns[name][1:] == 0] != IGNORE).any():
                say_once(f"Some tokens have a label but are 0 in {name}. They are not trained; drop {name} to do so.")
            labels = np.where(columns[name] != 0, labels, IGNORE)
        pictures: tuple[Picture, ...] = ()
        if self.picture_token is not None:
            pictures = row[_PICTURES] if _PICTURES in row else _pictures(row, tokens[None] == self.picture_token)[0]
        shift = int(self.causal and (self.shifts or not label))
        return TokenPath(tokens, labels, columns=own, shift=shift, pictures=pictures)

    def _keeps_padding(self, padded: TokenPath, *, labelled: bool, has_positions: bool) -> bool:
        """Padding on the left moves a row's positions. The planner leaves it out if the model cannot tell."""
        if not self.as_stock or PADDING not in padded.columns:
            return False
        has_stock_result = labelled or not self.causal
        is_moved = real_span(padded).start > 0 and not has_positions
        return needs_padding(padded) or (is_moved and has_stock_result)

    def _refuse_others(self, row: Mapping[str, Any]) -> None:
        if "input_ids" not in row:
            raise SnugpackError(f"there are no input_ids, only {', '.join(row) or 'nothing'}. Tokenise the data first.")
        unsupported = {*self.model_inputs, "shift_labels"}.difference(FIELDS)
        unsupported -= set() if self.picture_token is None else set(PICTURE_INPUTS)
        unsupported |= set() if self.causal else {"position_ids", "seq_lengths"}
        refused = unsupported.intersection(row)
        if refused:
            raise SnugpackError(
                f"{min(refused)} cannot be packed. Remove it, or use snugpack.packed with your own trainer."
            )


def _pictures(holder: Mapping[str, Any], placeholders: np.ndarray) -> list[tuple[Picture, ...]]:
    """Return each row's pictures, with tensors of their own on the CPU, since samples are pickled."""
    inputs = picture_inputs(holder)
    if not inputs:
        return [()] * len(placeholders)
    if any(values.requires_grad for values in inputs.values()):
        raise SnugpackError("pixel_values that need a gradient cannot be packed. Use your own trainer.")
    try:
        rows = find_pictures({name: values.cpu() for name, values in inputs.items()}, placeholders, inputs_digest)
    except SnugpackError as reason:
        raise SnugpackError(f"{reason}. Give each row its own pictures, or use snugpack.packed.") from None
    return [
        tuple(replace(one, source={name: values.clone() for name, values in one.source.items()}) for one in row)
        for row in rows
    ]


def _with_positions(padded: TokenPath, row: Mapping[str, Any], positions: Ints | None) -> TokenPath:
    """Return a row that keeps its padding, with the positions that it gives the model."""
    restarts = positions is not None and (np.diff(positions[padded.column(PADDING) == 0]) < 1).any()
    if restarts or np.size(row.get("seq_lengths", ())) > 1:
        raise SnugpackError(
            "this pack's padding has labels or lies among its tokens. Pad at the end, and give padding the label -100."
        )
    return padded if positions is None else replace(padded, columns={**padded.columns, "position_ids": positions})


def _unpacked(padded: TokenPath, row: Mapping[str, Any], positions: Ints | None) -> list[TokenPath]:
    """Return the samples of a row without padding. A pack's end at its ``seq_lengths``, or where positions restart."""
    span, path = real_span(padded), without_padding(padded)
    length = span.stop - span.start
    positions = None if positions is None else positions[span]
    if "seq_lengths" in row:
        sizes = _integers(row["seq_lengths"], "seq_lengths")
        if sizes.sum() != length or (sizes < 1).any():
            raise SnugpackError(f"seq_lengths must be above 0 and add up to the row's {length:,} input_ids.")
    elif positions is not None and len(positions):
        starts = np.flatnonzero(positions == 0)
        sizes = np.diff(starts, append=len(positions))
        if positions[0] or (positions != np.arange(len(positions)) - np.repeat(starts, sizes)).any():
            raise SnugpackError("position_ids must count 0, 1, 2, ... within each sample.")
    else:
        return [path]
    edges = [0, *np.cumsum(sizes[:-1]).tolist(), len(path)]
    parts = [path.take(part) for part in map(slice, edges, edges[1:])]
    if sum(len(part.pictures) for part in parts) != len(path.pictures):
        raise SnugpackError("the pictures of this pack cannot be matched to its samples. Give each sample a row.")
    # In our own packs, what follows the last source row is padding.
    is_filled = len(parts) > 1 and np.size(row.get("rows", ())) == len(parts) - 1 and not len(parts[-1].at)
    return parts[:-1] if is_filled else parts


def _on_cpu(values: Any) -> Any:
    return values.cpu() if isinstance(values, Tensor) else values


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(_on_cpu(values))
    if array.dtype.kind not in "iubf":
        raise SnugpackError(f"{name} must be numbers, not {values!r:.40}.")
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64, copy=False)


def _integers(values: Any, name: str) -> Ints:
    array = _numbers(values, name)
    if array.ndim != 1 or (array.dtype.kind == "f" and name not in ("attention_mask", *MASKS)):
        raise SnugpackError(f"{name} must be one list of whole numbers, not {array.dtype} of shape {array.shape}.")
    return array.astype(np.int64, copy=False)
