"""A stock processor's tensors for pictures: taken apart into pictures, and put together again.

Their first dimension counts items. An item is a picture, a tile or, for Idefics, all that a row has. Qwen's
``pixel_values`` count patches instead, and ``image_grid_thw`` says how many each item has.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.plan.sample import Picture

# With their dimensions in a batch. The first that a model has tells whether a row has lost the batch's.
_DIMENSIONS = {
    "image_grid_thw": 2,
    "image_sizes": 2,
    "spatial_shapes": 2,
    "image_position_ids": 3,
    "pixel_attention_mask": 4,
    "pixel_values": 4,
}
PICTURE_INPUTS = tuple(_DIMENSIONS)

Inputs = Mapping[str, Tensor]


def picture_inputs(holder: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the picture inputs of a batch or a row. Empty if it has no pictures."""
    if holder.get("pixel_values") is None or not len(holder["pixel_values"]):
        return {}
    try:
        inputs = {name: _tensor(holder[name]) for name in PICTURE_INPUTS if holder.get(name) is not None}
    except (ValueError, TypeError, RuntimeError):
        raise SnugpackError(
            "pixel_values and what goes with them must be arrays, as the processor gives them."
        ) from None
    first = next(iter(inputs))
    if inputs[first].ndim < _DIMENSIONS[first]:
        return {name: values if _in_patches(inputs, name) else values[None] for name, values in inputs.items()}
    return {name: values.flatten(0, -2) if _in_patches(inputs, name) else values for name, values in inputs.items()}


def join_inputs(parts: Sequence[Inputs]) -> dict[str, Tensor]:
    """Join them one after the other, padded with zeros as the stock processors do."""
    if len(parts) < 2:
        return dict(*parts)
    joined = {}
    for name in parts[0]:
        tensors = [part[name] for part in parts]
        shape = np.max([tensor.shape[1:] for tensor in tensors], axis=0).astype(int).tolist()
        joined[name] = tensors[0].new_zeros(sum(map(len, tensors)), *shape)
        for into, tensor in zip(joined[name].split(list(map(len, tensors))), tensors, strict=True):
            into[tuple(map(slice, tensor.shape))] = tensor
    return joined


def find_pictures(inputs: Inputs, placeholders: np.ndarray, name: Callable[[Inputs], str]) -> list[tuple[Picture, ...]]:
    """Return each row's pictures.

    ``placeholders`` is a mask of ``[rows, width]``, and ``name`` gives a picture's digest.
    """
    rows, places = np.nonzero(placeholders)
    counts, parts = _placeholder_counts(inputs, placeholders), _items(inputs)
    if counts is None and len(placeholders) == 1 and len(places):
        counts, parts = np.array([len(places)]), [inputs]
    if counts is None or not set(placeholders.sum(-1).cumsum()) <= {0, *counts.cumsum()}:
        raise SnugpackError(f"the pixel_values cannot be matched to the {len(places):,} placeholders")
    found: list[tuple[Picture, ...]] = [()] * len(placeholders)
    for part, (first, end) in zip(parts, pairwise([0, *counts.cumsum()]), strict=True):
        if first < end:
            found[rows[first]] += (Picture(int(places[first]), int(places[end - 1]) + 1, name(part), part),)
    return found


def inputs_digest(inputs: Inputs) -> str:
    digest = hashlib.sha256()
    for name, values in inputs.items():
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _placeholder_counts(inputs: Inputs, placeholders: np.ndarray) -> np.ndarray | None:
    """Return how many placeholders each item has, if that can be told without the tower."""
    items, by_row = len(next(iter(inputs.values()))), placeholders.sum(-1)
    if inputs["pixel_values"].ndim == 5 and "image_sizes" not in inputs and items == len(by_row):
        return by_row
    edges = np.flatnonzero(np.diff(np.pad(placeholders, [(0, 0), (1, 1)]).ravel()))
    for counts in by_row[by_row > 0], edges[1::2] - edges[0::2]:  # an item for each row, or for each run of them
        if len(counts) == items:
            return counts
    areas = next((inputs[name].prod(-1).tolist() for name in ("image_grid_thw", "image_sizes") if name in inputs), None)
    shares = np.array(areas or [1] * items)
    counts, rest = np.divmod(shares * by_row.sum(), shares.sum())
    return counts if counts.all() and not rest.any() else None


def _items(inputs: Inputs) -> list[Inputs]:
    grid = inputs.get("image_grid_thw")
    sizes = {name: grid.prod(-1).tolist() if grid is not None and name == "pixel_values" else 1 for name in inputs}
    try:
        pieces = zip(*(values.split(sizes[name]) for name, values in inputs.items()), strict=True)
        return [dict(zip(inputs, piece, strict=True)) for piece in pieces]
    except (ValueError, RuntimeError):
        raise SnugpackError(f"the {' and '.join(inputs)} are not of the same pictures") from None


def _in_patches(inputs: Inputs, name: str) -> bool:
    return name == "pixel_values" and "image_grid_thw" in inputs and inputs[name].ndim < 4


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.array(values)
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
