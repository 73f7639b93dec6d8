"""The distinct tokens among a padded batch's cells."""

import torch
from torch import Tensor

from snugpack.devices import to_device
from snugpack.plan.sample import Ints


class Selection:
    """Moves tensors between the cells of a batch of this ``shape`` and its distinct tokens.

    Modules take either ``[rows, width, ...]`` or ``[rows * width, ...]``, and get one row in the same form.
    """

    def __init__(self, shape: tuple[int, ...], distinct: Ints, copies: Ints) -> None:
        self.shape, self.cells, self.count = shape, len(copies), len(distinct)
        self._arrays = {"distinct": distinct, "copies": copies}
        self._tensors: dict[tuple[str, torch.device], Tensor] = {}

    def holds(self, values: Tensor) -> bool:
        return values.shape[:2] == self.shape or values.shape[:1] == (self.cells,)

    def select(self, values: Tensor) -> Tensor:
        index = self._index("distinct", values.device)
        return (
            values.flatten(0, 1).index_select(0, index)[None]
            if self._in_rows(values)
            else values.index_select(0, index)
        )

    def spread(self, values: Tensor) -> Tensor:
        index = self._index("copies", values.device)
        if values.ndim > 2 and values.shape[:2] == (1, self.count):
            return values[0].index_select(0, index).unflatten(0, self.shape)
        return values.index_select(0, index)

    def _in_rows(self, values: Tensor) -> bool:
        # With one column, [rows, 1] could be either form. Hidden states in rows have a third dimension.
        return values.shape[:2] == self.shape and (self.shape[1] > 1 or values.ndim > 2)

    def _index(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._tensors:
            self._tensors[name, device] = to_device(self._arrays[name], device)
        return self._tensors[name, device]
