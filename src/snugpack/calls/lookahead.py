"""The rows that a step is expected to bring. They only show what is worth keeping: any other row is as exact."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.calls.trl import idle_rows, with_joined_rows
from snugpack.devices import to_host
from snugpack.plan.sample import TokenPath
from snugpack.plan.shared import Uses

_IDS, _MASK = "input_ids", "attention_mask"


@dataclass(frozen=True)
class Expected:
    """One padded call. ``field`` tells a micro-batch's calls apart, as ``KL_input_ids`` does in KTO."""

    field: str
    input_ids: Tensor
    attention_mask: Tensor
    idle: Tensor  # for each row, whether its gradient is likely to be zero

    def in_parts(self, rows: int) -> list["Expected"]:
        parts = zip(*(x.split(rows) for x in (self.input_ids, self.attention_mask, self.idle)), strict=True)
        return [replace(self, input_ids=ids, attention_mask=mask, idle=idle) for ids, mask, idle in parts]

    @property
    def rows(self) -> list[np.ndarray]:
        """Each row's real tokens."""
        return [ids[mask] for ids, mask in zip(self.input_ids.numpy(), self.attention_mask.numpy(), strict=True)]


class Lookahead:
    """The calls of one step. ``trains`` is false if none of them will go backward, as in a reference pass."""

    def __init__(self, calls: Iterable[Expected], micro_batches: int, *, trains: bool = True) -> None:
        self.micro_batches = micro_batches
        self.calls, self.trains = [call for call in _on_host(list(calls)) if call.attention_mask.any()], trains
        self.cells = max((call.input_ids.numel() for call in self.calls), default=0)  # of the largest call
        self.width = max((call.input_ids.shape[1] for call in self.calls), default=0)
        self.has_idle_rows = any(call.idle.any() for call in self.calls)

    @cached_property
    def uses(self) -> Uses:
        """How the rows overlap by their ids alone, which is the most that they can share."""
        rows = [(TokenPath(row), number) for number, call in enumerate(self.calls) for row in call.rows]
        return Uses.count([path for path, _ in rows], [number for _, number in rows])

    def is_idle(self, path: TokenPath) -> bool:
        return self.has_idle_rows and path.tokens.astype(np.int64).tobytes() in self._idle

    @cached_property
    def _idle(self) -> set[bytes]:
        rows: dict[bool, set[bytes]] = {False: set(), True: set()}
        for call in self.calls:
            for row, idle in zip(call.rows, call.idle.tolist(), strict=True):
                rows[idle].add(row.tobytes())
        return rows[True] - rows[False]


def calls_in(batch: Any, field: str = "") -> Iterator[Expected]:
    """Yield a call for each entry whose name holds ``input_ids``, at any depth. A bare tensor is taken for ids."""
    if _holds_ids(batch):
        yield _expected(field, batch, None, None)
    elif isinstance(batch, Mapping):
        batch = with_joined_rows(batch)
        for name, value in batch.items():
            if _IDS in str(name) and _holds_ids(value):
                yield _expected(f"{field}/{name}", value, batch.get(name.replace(_IDS, _MASK)), idle_rows(batch))
            elif not isinstance(value, Tensor):
                yield from calls_in(value, f"{field}/{name}")
    elif isinstance(batch, Sequence) and batch and isinstance(batch[0], Mapping | Tensor):
        for place, item in enumerate(batch):
            if place == 0 or isinstance(item, Mapping):  # labels and masks follow the ids
                yield from calls_in(item, f"{field}/{place}")


def _on_host(calls: list[Expected]) -> list[Expected]:
    tensors = iter(to_host([one for call in calls for one in (call.input_ids, call.attention_mask, call.idle)]))
    return [Expected(call.field, next(tensors), next(tensors), next(tensors)) for call in calls]


def _holds_ids(value: Any) -> bool:
    is_table = isinstance(value, Tensor) and value.ndim == 2 and not value.is_meta
    return is_table and value.dtype in (torch.int32, torch.int64)


def _expected(field: str, ids: Tensor, mask: Any, idle: Tensor | None) -> Expected:
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        mask = torch.ones_like(ids)
    if idle is None or len(idle) != len(ids):
        idle = torch.zeros(len(ids), dtype=torch.bool)
    return Expected(field, ids.long(), mask.bool(), idle)
