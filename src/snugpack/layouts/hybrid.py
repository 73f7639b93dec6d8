"""The forest for hybrid models, whose short convolutions and scans have to follow its branches too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from snugpack.attach.attachment import Attachment
from snugpack.attach.attention import RunsAttachment
from snugpack.attention.runs import Runs
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.rows import RowsLayout
from snugpack.plan.batches import Forest
from snugpack.plan.sample import TokenPath


@dataclass(frozen=True, kw_only=True)
class HybridLayout(ForestLayout):
    rows: RowsLayout  # it knows the mixers, and serves the calls whose padding a forest cannot leave out
    masks_left_padding: bool = False  # whether the mixers start from nothing at a row's first real token

    def attachment(self, batch: Forest) -> RunsAttachment:
        mixers = self.rows.mixers.attachment(batch, earlier=self.earlier, keep=self.keep)
        return _HybridAttachment(super().attachment(batch).runs, mixers)

    def for_call(self, call: PaddedCall) -> tuple[Layout, list[TokenPath]]:
        return super().for_call(call) if self.leaves_out_padding(call) else self.rows.set_like(self).for_call(call)

    def leaves_out_padding(self, call: PaddedCall) -> bool:
        """A convolution or a scan may read the padding before a token, which a forest leaves out."""
        return call.right_padded or (self.masks_left_padding and not call.has_holes)


class _HybridAttachment(RunsAttachment):
    def __init__(self, runs: Runs, mixers: Attachment) -> None:
        super().__init__(runs)
        self.mixers = mixers

    @contextmanager
    def __call__(self, model: nn.Module) -> Iterator[None]:
        with super().__call__(model), self.mixers(model):
            yield
