"""The keys and values that are kept of a documentation, and a cache that a stock model can go on from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from snugpack.gist.window import Owners, Scanner, visible, window_for

States = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, with tokens on the last axis but one."""

_ROOM = 32


@dataclass(frozen=True, eq=False)
class Compressed:
    """All that remains of a documentation."""

    states: States  # [heads, gists, dim]
    owners: Owners  # the slot that must be open for a gist to be seen; None for always
    slots: tuple[str, ...]
    position: int  # of the next token. The number of gists no longer says.
    tools: Owners = ()  # with names, the tool of each gist. The start token has none

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.states)

    def visible(self, slot: str | None, tool: str | None = None) -> list[bool]:
        return visible(self.owners, self.tools, slot, tool)

    def window(self) -> Scanner:
        return window_for(self.slots, self.tools)


def offered(parts: Sequence[Compressed]) -> Compressed:
    """Tools that were compressed alone, behind one start token. They are sorted, so that their order is nothing."""
    if len(parts) == 1:
        return parts[0]
    first, *rest = sorted(parts, key=lambda part: str(part.tools[-1]))
    shared = first.tools.count(None)
    return Compressed(
        joined([first.states, *([(k[:, shared:], v[:, shared:]) for k, v in part.states] for part in rest)]),
        first.owners + tuple(owner for part in rest for owner in part.owners[shared:]),
        tuple(dict.fromkeys(slot for part in (first, *rest) for slot in part.slots)),
        max(part.position for part in parts),
        first.tools + tuple(tool for part in rest for tool in part.tools[shared:]),
    )


class _Layer(DynamicLayer):
    """Appends in place. The stock layer copies its whole cache for each token, which outweighs a batch's arithmetic."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self._hold(keys, values, length)

    def _hold(self, keys: Tensor, values: Tensor, length: int) -> None:
        self._buffers = keys, values
        self.keys, self.values = keys[:, :, :length], values[:, :, :length]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + key_states.shape[2]
        keys, values = self._buffers
        if end > keys.shape[2]:
            keys, values = (torch.nn.functional.pad(b, (0, 0, 0, end + _ROOM - b.shape[2])) for b in (keys, values))
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self._hold(keys, values, end)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        keys, values = (buffer[indices.to(buffer.device)] for buffer in self._buffers)
        self._hold(keys, values, self.keys.shape[2])


def cache_from(states: States) -> Cache:
    """A cache of one row that holds ``states``."""
    return Cache(layers=[_Layer(keys[None], values[None], keys.shape[1]) for keys, values in states])


def cache_of_rows(states: States, columns: Tensor) -> Cache:
    """A cache whose row ``r`` holds the tokens ``columns[r]`` of ``states``. It empties ``states`` as it goes."""
    rows, width = columns.shape
    columns = torch.nn.functional.pad(columns, (0, _ROOM))
    layers = []
    while states:
        keys, values = (
            # One gather lays the rows out as [rows, heads, tokens, dim].
            s.flatten(0, 1)[(torch.arange(len(s))[:, None] * s.shape[1] + columns.view(rows, 1, -1)).to(s.device)]
            for s in states.pop(0)
        )
        layers.append(_Layer(keys, values, width))
    return Cache(layers=layers)


def states_of(cache: Cache) -> States:
    return [(layer.keys[0], layer.values[0]) for layer in cache.layers]


def joined(parts: Sequence[States]) -> States:
    """Several states, one after the other along the token axis."""
    return [
        (torch.cat([keys for keys, _ in layer], dim=1), torch.cat([values for _, values in layer], dim=1))
        for layer in zip(*parts, strict=True)
    ]
