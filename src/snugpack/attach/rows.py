"""The rows layout: the stock model runs on padded rows, but its token-wise modules get only the distinct tokens.

In a causal model, equal prefixes have equal states in every layer, whatever mixes the tokens. So an MLP, a block of
experts or a projection can compute each of them once, and its output is then copied to every row.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from snugpack.attach.layout import PaddedLayout
from snugpack.attach.model import replaced
from snugpack.devices import to_device
from snugpack.plan.batches import SharedRows, build_shared_rows
from snugpack.plan.cuts import Cut, cut_rows
from snugpack.plan.sample import Ints, TokenPath

# In distinct tokens: what a padded cell costs in the modules that still see it, and what one more pass costs.
_CELL_COST, _PASS_COST = 0.3, {"cpu": 64, "other": 1024}


@dataclass(frozen=True, kw_only=True)
class RowsLayout(PaddedLayout):
    """The budget counts padded cells, since those are what memory follows in the worst case."""

    name: ClassVar[str] = "rows"
    packs: ClassVar[bool] = True

    tokenwise: frozenset[nn.Module] = frozenset()

    @property
    def shares(self) -> bool:
        return self.mode in ("auto", "tree") and not self.every_token

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        if not self.shares:
            return super().cut(paths, budget, micro_batch)
        return cut_rows(paths, budget, cell_cost=_CELL_COST, pass_cost=_PASS_COST.get(self.device, _PASS_COST["other"]))

    def build(self, paths: Sequence[TokenPath], share: bool) -> SharedRows:
        return build_shared_rows(paths, self.pad_id, share=share)

    def attachment(self, batch: SharedRows) -> "RowsAttachment":
        return RowsAttachment(self.tokenwise, Selection(batch.tokens.shape, batch.distinct, batch.copies))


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


class RowsAttachment:
    def __init__(self, tokenwise: frozenset[nn.Module], selection: Selection) -> None:
        self.tokenwise, self.selection = tokenwise, selection

    @contextmanager
    def __call__(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            if self.selection.count < self.selection.cells:
                for module in (module for module in model.modules() if module in self.tokenwise):
                    if not isinstance(module.forward, _OnDistinct):  # as it is when a checkpointed layer first runs
                        stack.enter_context(replaced(module, "forward", _OnDistinct(module.forward, self.selection)))
            yield


class _OnDistinct:
    def __init__(self, forward: Callable[..., Any], selection: Selection) -> None:
        self.forward, self.selection = forward, selection

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        selection = self.selection
        if not takes_tokens(selection, args, kwargs):
            return self.forward(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, selection.select, (args, kwargs))
        return tree_map_only(Tensor, selection.spread, self.forward(*args, **kwargs))


def takes_tokens(selection: Selection, args: Any, kwargs: Any) -> bool:
    """Whether every tensor in a call has an entry for each cell, and some are not whole numbers."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return all(map(selection.holds, tensors)) and any(tensor.is_floating_point() for tensor in tensors)
