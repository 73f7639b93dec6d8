"""The parser of tokenised rows, whether they come from Python or from a file, and however they were padded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from snugpack.data.pictures.inputs import PICTURE_INPUTS, find_pictures, inputs_digest, picture_inputs
from snugpack.data.pictures.processor import PictureProcessor
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.sample import IGNORE, NOTHING, TYPES, Ints, Picture, Sample, TokenPath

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
    """

    causal: bool = True
    token_labels: bool = True
    model_inputs: Collection[str] = ()
    picture_token: int | None = None
    processor: PictureProcessor | None = None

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
        tokens = _integers(row["input_ids"], "input_ids")
        label = next((name for name in LABELS[: 2 if self.causal else 3] if name in row), None)
        types = [name for name in TYPES if name in self.model_inputs]
        names = ["attention_mask", "position_ids", *types, *MASKS * self.causal, *[label] * self.token_labels]
        columns = {name: _integers(row[name], name) for name in names if name and name in row}
        for name, values in columns.items():
            if len(values) != len(tokens):
                raise SnugpackError(
                    f"{len(tokens):,} input_ids but {len(values):,} {name}. There must be one for each token."
                )
        labels = columns.get(label or "", tokens if self.causal else NOTHING)
        for name in (name for name in MASKS if name in columns):
            if label and (labels[1:][columns[name][1:] == 0] != IGNORE).any():
                say_once(f"Some tokens have a label but are 0 in {name}. They are not trained; drop {name} to do so.")
            labels = np.where(columns[name] != 0, labels, IGNORE)
        own = {name: columns[name] for name in types if name in columns}
        path, real = TokenPath(tokens, labels, columns=own, shift=int(self.causal)), slice(None)
        if self.picture_token is not None:
            pictures = row[_PICTURES] if _PICTURES in row else _pictures(row, tokens[None] == self.picture_token)[0]
            path = replace(path, pictures=pictures)
        if "attention_mask" in columns:
            real = self._real(columns["attention_mask"] != 0, labels if label else NOTHING)
            path = path.take(real)
        if not self.causal:
            if not len(path):
                raise SnugpackError("there are no tokens. Remove the row.")
            return [Sample((path,), {"label": _numbers(row[label], label)} if label and not self.token_labels else {})]
        positions = columns["position_ids"][real] if "position_ids" in columns else None
        return [Sample((part,)) for part in _unpacked(path, row, positions)]

    def _refuse_others(self, row: Mapping[str, Any]) -> None:
        if "input_ids" not in row:
            raise SnugpackError(f"there are no input_ids, only {', '.join(row) or 'nothing'}. Tokenise the data first.")
        unsupported = {*self.model_inputs, "shift_labels"}.difference(FIELDS)
        unsupported -= set() if self.picture_token is None else set(PICTURE_INPUTS)
        unsupported |= set() if self.causal else {"position_ids", "seq_lengths"}
        for name in sorted(unsupported.intersection(row)):
            raise SnugpackError(f"{name} cannot be packed. Remove it, or use snugpack.packed with your own trainer.")

    def _real(self, mask: np.ndarray, labels: Ints) -> slice:
        """The tokens that are not padding."""
        places = np.flatnonzero(mask)
        first, end = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
        if end - first != len(places):
            raise SnugpackError(
                "attention_mask has padding in the middle of the row, which the stock model counts as positions. "
                "Pad at the end, or use snugpack.packed with your own trainer."
            )
        if len(labels) and (labels[~mask] != IGNORE).any():
            say_once("Some padding has labels other than -100. The stock Trainer would train on it; snugpack does not.")
        if first:
            say_once(
                "Some rows are padded on the left. snugpack trains each as if alone, where the stock Trainer would "
                "count the padding as positions and predict the first token from it."
            )
        return slice(first, end)


def _pictures(holder: Mapping[str, Any], placeholders: np.ndarray) -> list[tuple[Picture, ...]]:
    """Each row's, with tensors of their own on the CPU, since samples are pickled."""
    if not (inputs := picture_inputs(holder)):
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


def _unpacked(path: TokenPath, row: Mapping[str, Any], positions: Ints | None) -> list[TokenPath]:
    """The samples of a pack, by its ``seq_lengths`` or else by where its positions start again."""
    if "seq_lengths" in row:
        sizes = _integers(row["seq_lengths"], "seq_lengths")
        if sizes.sum() != len(path) or (sizes < 1).any():
            raise SnugpackError(f"seq_lengths must be above 0 and add up to the row's {len(path):,} input_ids.")
    elif positions is not None and len(positions):
        starts = np.flatnonzero(positions == 0)
        sizes = np.diff(starts, append=len(positions))
        if positions[0] or (positions != np.arange(len(positions)) - np.repeat(starts, sizes)).any():
            raise SnugpackError("position_ids must count 0, 1, 2, ... within each sample.")
    else:
        return [path]
    edges = [0, *np.cumsum(sizes).tolist()]
    parts = [path.take(span) for span in map(slice, edges, edges[1:])]
    if sum(len(part.pictures) for part in parts) != len(path.pictures):
        raise SnugpackError("the pictures of this pack cannot be matched to its samples. Give each sample a row.")
    # In our own packs, what follows the last source row is padding.
    padded = len(parts) > 1 and np.size(row.get("rows", ())) == len(parts) - 1 and not len(parts[-1].at)
    return parts[:-1] if padded else parts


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
