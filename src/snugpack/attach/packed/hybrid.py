"""A hybrid model's padded call: as a forest if it is padded on the right, and otherwise as rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from snugpack.attach.comparison import Trial
from snugpack.attach.hybrid import HybridLayout
from snugpack.attach.layout import Layout
from snugpack.attach.packed.call import PaddedCall
from snugpack.attach.packed.forest import ForestSupport
from snugpack.attach.packed.rows import RowsSupport, rows_support
from snugpack.attach.packed.support import Forward, Support
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True)
class HybridSupport(Support):
    """A convolution or a scan may read the padding before a token, which a forest leaves out."""

    forest: ForestSupport
    rows: RowsSupport

    def paths(self, backbone: PreTrainedModel, call: PaddedCall) -> list[TokenPath]:
        return (self.forest if call.right_padded else self.rows).paths(backbone, call)

    def run(
        self,
        backbone: PreTrainedModel,
        forward: Forward,
        call: PaddedCall,
        layout: Layout,
        paths: Sequence[TokenPath],
        budget: int | None = None,
    ) -> tuple[Any, int]:
        if call.right_padded:
            return self.forest.run(backbone, forward, call, layout, paths, budget)
        rows = replace(self.rows.layout, mode=layout.mode, every_token=layout.every_token)
        return self.rows.run(backbone, forward, call, rows, paths, budget)


def hybrid_support(trial: Trial, layout: HybridLayout) -> HybridSupport:
    return HybridSupport(layout, ForestSupport(layout), rows_support(trial, layout.rows))
