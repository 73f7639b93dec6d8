"""The forest for hybrid models, whose short convolutions and scans have to follow its branches too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from snugpack.attach.attention import RunsAttachment
from snugpack.attach.forest import ForestLayout
from snugpack.attach.layout import Attachment
from snugpack.attach.rows import RowsLayout
from snugpack.attention.runs import Runs
from snugpack.plan.batches import Forest


@dataclass(frozen=True, kw_only=True)
class HybridLayout(ForestLayout):
    rows: RowsLayout  # it knows the mixers, and serves calls with padding before a row's end

    def attachment(self, batch: Forest) -> RunsAttachment:
        return _HybridAttachment(super().attachment(batch).runs, self.rows.mixers.attachment(batch))


class _HybridAttachment(RunsAttachment):
    def __init__(self, runs: Runs, mixers: Attachment) -> None:
        super().__init__(runs)
        self.mixers = mixers

    @contextmanager
    def __call__(self, model: nn.Module) -> Iterator[None]:
        with super().__call__(model), self.mixers(model):
            yield
