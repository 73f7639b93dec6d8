"""Masked language modelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, Outcome
from snugpack.losses.metrics import TokenMetrics
from snugpack.plan.masking import Masking
from snugpack.plan.planner import Pass
from snugpack.plan.sample import IGNORE, Sample


class MaskedLm(Loss):
    """Rows that come with labels are already masked. ``masking`` does the others, by their extra ``number``."""

    causal = can_split = False

    def __init__(self, masking: Masking | None = None) -> None:
        self.masking, self.is_stock = masking, masking is None

    def samples(self, rows: Sequence[Sample], *, epoch: int, training: bool) -> Sequence[Sample]:
        # Evaluation always asks the same questions, so that its losses can be compared.
        return [self._masked(sample, epoch if training else 0) for sample in rows]

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        seen = TokenMetrics()
        loss = self.head.loss(model, inputs, one_pass.batch.predictions, one_pass.prediction_weights, seen.observe)
        return Outcome(loss, seen.sums)

    def _masked(self, sample: Sample, epoch: int) -> Sample:
        (path,) = sample.paths
        if len(path.labels):
            return sample
        if self.masking is None:
            raise SnugpackError(
                "A row has no labels. To mask it, give data_collator=DataCollatorForLanguageModeling(tokenizer)."
            )
        shown, at = self.masking.apply(path.tokens, epoch=epoch, row=int(sample.extras["number"]))
        labels = np.full(len(path), IGNORE)
        labels[at] = path.tokens[at]
        return replace(sample, paths=(replace(path, tokens=shown, labels=labels),))
