"""The rows layout: the stock model runs on padded rows, but its token-wise modules get only the distinct tokens.

In a causal model, equal prefixes have equal states in every layer, whatever mixes the tokens. So an MLP, a block of
experts or a projection can compute each of them once, and its output is then copied to every row.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from snugpack.attach.attachment import Attachment
from snugpack.attach.mixers import Mixers
from snugpack.attach.model import replaced
from snugpack.attach.selection import Selection
from snugpack.attach.walk import modules_of
from snugpack.attention.rule import Unpackable
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.outputs import BY_TOKEN, guard_padding
from snugpack.layouts.padded import PaddedLayout
from snugpack.notices import say_once
from snugpack.plan.batches import SharedRows, build_forest, build_shared_rows, find_distinct
from snugpack.plan.costs import UNLIMITED, pass_cost
from snugpack.plan.cuts import Cut, cut_rows
from snugpack.plan.planner import Pass
from snugpack.plan.sample import TokenPath
from snugpack.private.torch import tree_leaves, tree_map_only

_CELL_COST = 0.3  # in distinct tokens: what a padded cell costs in the modules that still see it


@dataclass(frozen=True, kw_only=True)
class RowsLayout(PaddedLayout):
    """The budget counts padded cells, since those are what memory follows in the worst case."""

    name: ClassVar[str] = "rows"
    packs: ClassVar[bool] = True

    tokenwise: frozenset[nn.Module] = frozenset()
    mixers: Mixers = field(default_factory=Mixers)
    any_padding: bool = True  # False: of padded calls, only those with right padding are served

    @property
    def shares(self) -> bool:
        return self.mode in ("auto", "tree") and not self.every_token

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        if self.call is not None:  # the call stays as it is, and only some modules are given less
            if budget < UNLIMITED:
                say_once("In the rows layout, snugpack.packed keeps each call whole, whatever packing.budget is.")
            return [Cut(list(range(len(paths))), self.call.mask.size, self.shares)]
        if not self.shares:
            return super().cut(paths, budget, micro_batch)
        return cut_rows(paths, budget, cell_cost=_CELL_COST, pass_cost=pass_cost(self.device))

    def build(self, paths: Sequence[TokenPath], share: bool) -> SharedRows:
        if self.call is None:
            return build_shared_rows(paths, self.pad_id, share=share)
        cells, ends = self.call.tokens, self.call.ends
        places = [row * cells.shape[1] + np.arange(end) for row, end in enumerate(ends) if end]
        forest = build_forest(paths, share=share)
        distinct, copies = find_distinct(forest, places, cells.size)
        return SharedRows(
            tokens=cells,
            columns={},
            places=places,
            predictions=forest.predictions,
            lengths=ends,
            distinct=distinct,
            copies=copies,
            forest=forest,
        )

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        """With any padding, each token-wise module keeps a copy of its input."""
        paths = super().worst_paths(size, longest, vocabulary)
        return [*paths[:-1], paths[-1].take(slice(-1))] if len(paths) > 1 and len(paths[-1]) > 1 else paths

    def attachment(self, batch: SharedRows) -> Attachment:
        selection = _selection(batch)
        along_branches = self.mixers.attachment(batch.forest, selection)

        @contextmanager
        def attach(model: nn.Module) -> Iterator[None]:
            with ExitStack() as stack:
                if selection.count < selection.cells:
                    stack.enter_context(along_branches(model))
                    for module in (module for module in modules_of(model) if module in self.tokenwise):
                        if not isinstance(module.forward, _OnDistinct):  # as it is when a checkpointed layer first runs
                            stack.enter_context(replaced(module, "forward", _OnDistinct(module.forward, selection)))
                yield

        return attach

    def for_call(self, call: PaddedCall) -> tuple[Layout, list[TokenPath]]:
        """Padding before a real token is part of the path, since a scan or a convolution may read it."""
        if not (self.any_padding or call.right_padded):
            raise Unpackable("padding that is not at the end of a row changes its tokens")
        columns = dict(call.columns) if call.right_padded else {**call.columns, "attention_mask": call.mask}
        return replace(self, call=call), call.paths(columns, np.arange(call.mask.shape[1]) < call.ends[:, None])

    def least_saving(self) -> float:
        return 0.15 if self.device == "cpu" else 0.2

    def padded_output(self, passes: Sequence[Pass], outputs: Sequence[Any]) -> Any:
        assert self.call is not None
        (output,), selection = outputs, _selection(passes[0].batch)
        for values in tree_leaves([output.get(name) for name in BY_TOKEN]):
            if isinstance(values, Tensor) and selection.holds(values):
                guard_padding(values, self.call.mask)
        return output

    def _call_inputs(self, call: PaddedCall, batch: SharedRows, paths: Sequence[TokenPath]) -> dict[str, Any]:
        return {**call.arguments, "use_cache": False, "return_dict": True}


def _selection(batch: Any) -> Selection:
    return Selection(batch.tokens.shape, batch.distinct, batch.copies)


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
