"""Cross-entropy on the supervised tokens of a causal language model."""

from typing import Any

import numpy as np
from torch import nn

from snugpack.attach.model import stock_model
from snugpack.losses.base import Loss, Outcome
from snugpack.losses.metrics import TokenMetrics
from snugpack.plan.planner import Pass, Step
from snugpack.plan.sample import IGNORE
from snugpack.settings.packing import Weighting


class CrossEntropy(Loss):
    """The mean over a step's supervised tokens, or over its samples.

    Args:
        counts_first_labels: Divide by every label, as the stock trainer does for models such as GPT-2 that it does
            not know to shift them, although nothing predicts a row's first.
        like_trl: Also report ``entropy``, and evaluate by each batch's own plain mean.
    """

    is_stock = True

    def __init__(self, *, counts_first_labels: bool = False, like_trl: bool = False) -> None:
        self.counts_first_labels, self.like_trl = counts_first_labels, like_trl
        self._metric_scale = 1.0  # from the weights of the step being run to a mean over its predictions

    def weights(self, step: Step, weighting: Weighting) -> tuple[np.ndarray, int | None]:
        (weights, count), self._metric_scale = super().weights(step, weighting), 1.0
        if self.like_trl and not step.training:
            return weights, None
        if count and self.counts_first_labels:
            paths = (path for sample in step.samples for path in sample.paths)
            firsts = sum(int((path.labels[: path.shift] != IGNORE).sum()) for path in paths)
            self._metric_scale = (count + firsts) / count
            return weights / self._metric_scale, count + firsts
        return weights, count

    def differences(self, model: nn.Module) -> list[str]:
        name, head = type(stock_model(model)).__name__, self.head
        reasons = {
            f"{name}'s own loss is not next-token cross-entropy alone": head.own_loss == "other",
            f"{name} adds a balancing loss, which depends on the samples in a call": head.balancing > 0,
        }
        return [reason for reason, holds in reasons.items() if holds] + super().differences(model)

    @property
    def every_token(self) -> bool:
        return self.head.balancing > 0

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        seen = TokenMetrics(scale=self._metric_scale, like_trl=self.like_trl)
        predictions, weights = one_pass.batch.predictions, one_pass.prediction_weights
        loss = self.head.loss(model, inputs, predictions, weights, seen.observe, backward_later=one_pass.keeps)
        return Outcome(loss, seen.sums)
