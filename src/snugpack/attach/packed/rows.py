"""A padded call in the rows layout. The call stays as it is, and only some modules are given less."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from snugpack.attach.comparison import Trial
from snugpack.attach.layout import Layout, attached
from snugpack.attach.packed.call import PaddedCall
from snugpack.attach.packed.outputs import BY_TOKEN, guard_padding
from snugpack.attach.packed.support import AWKWARD, Forward, Support, call_error
from snugpack.attach.rows import RowsLayout
from snugpack.attach.selection import Selection
from snugpack.attention.rule import Unpackable
from snugpack.notices import say_once
from snugpack.plan.batches import build_forest, find_distinct
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True)
class RowsSupport(Support):
    least_saving: ClassVar[tuple[float, float]] = (0.15, 0.2)

    any_padding: bool = True  # False: only right padding can be served

    def paths(self, backbone: PreTrainedModel, call: PaddedCall) -> list[TokenPath]:
        """Padding before a real token is part of the path, since a scan or a convolution may read it."""
        if not (self.any_padding or call.right_padded):
            raise Unpackable("padding that is not at the end of a row changes its tokens")
        columns = dict(call.columns) if call.right_padded else {**call.columns, "attention_mask": call.mask}
        return call.paths(backbone, columns, np.arange(call.mask.shape[1]) < np.array(_ends(call))[:, None])

    def run(
        self,
        backbone: PreTrainedModel,
        forward: Forward,
        call: PaddedCall,
        layout: Layout,
        paths: Sequence[TokenPath],
        budget: int | None = None,
    ) -> tuple[Any, int]:
        assert isinstance(layout, RowsLayout)
        if budget is not None:
            say_once("In the rows layout, snugpack.packed keeps each call whole, whatever packing.budget is.")
        shape, ends = call.mask.shape, _ends(call)
        places = [row * shape[1] + np.arange(end) for row, end in enumerate(ends) if end]
        forest = build_forest(paths, share=layout.shares)
        selection = Selection(shape, *find_distinct(forest, places, call.mask.size))
        with attached(backbone, layout.selecting(selection, forest), backward_later=True):
            output = forward(**{**call.arguments, "use_cache": False, "return_dict": True})
        for values in tree_leaves([output.get(name) for name in BY_TOKEN]):
            if isinstance(values, Tensor) and selection.holds(values):
                guard_padding(values, call.mask)
        return output, selection.count


def rows_support(trial: Trial, layout: RowsLayout) -> RowsSupport:
    support = RowsSupport(layout)
    return replace(support, any_padding=call_error(trial, support, AWKWARD) <= trial.tolerance)


def _ends(call: PaddedCall) -> list[int]:
    return (call.mask * np.arange(1, call.mask.shape[1] + 1)).max(-1).tolist()
