"""The forest under ``sequence_parallel``: all processes of a group know the pass, and each is given its share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from snugpack.attach.attention import RunsAttachment
from snugpack.attach.head import SharedInputs
from snugpack.attention.group import Group, Share
from snugpack.attention.split import SplitRuns
from snugpack.layouts.base import Layout
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.hybrid import HybridLayout
from snugpack.plan.batches import Batch, Forest
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True, kw_only=True)
class SplitLayout(ForestLayout):
    members: Group

    def inputs(self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath]) -> dict[str, Any]:
        return SharedInputs(super().inputs(model, batch, paths), Share(self.members, batch.computed))

    def _arrays(self, batch: Forest) -> dict[str, np.ndarray]:
        """Padding repeats the token at the highest position, which rotary scaling may follow."""
        share, last = Share(self.members, batch.computed), int(batch.positions.argmax())
        return {name: share.of(row, row[last])[None] for name, (row,) in super()._arrays(batch).items()}

    def attachment(self, batch: Forest) -> RunsAttachment:
        options = {"causal": self.causal, "varlen": self.varlen, "earlier": self.earlier, "keep": self.keep}
        return RunsAttachment(SplitRuns(batch, Share(self.members, batch.computed), **options))


def splitting_obstacle(layout: Layout) -> str | None:
    """Return why passes in this layout cannot be shared among processes. Only attention may mix their tokens."""
    if layout.mode == "off":
        return "packing.mode=off pads its passes"
    if isinstance(layout, HybridLayout):
        return "the model mixes tokens by convolutions or scans too"
    if not isinstance(layout, ForestLayout):
        return f"the model has the {layout.name} layout, since {layout.obstacle}"
    return "the router's balancing loss depends on all tokens of a call" if layout.every_token else None
