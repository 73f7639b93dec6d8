"""No loss, but what a loss of the caller's own is made from."""

from typing import Any

from torch import nn

from snugpack.losses.base import Loss, Outcome
from snugpack.plan.planner import Pass


class LogProbs(Loss):
    """The output of a path is the log-probability of each of its supervised tokens."""

    backward_later = True

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        values = self.head.logprobs(model, inputs, one_pass.batch.predictions)
        parts = values.split([len(path.at) for path in one_pass.paths])
        nothing = values[:0].sum()  # a zero through which the whole pass can be made to go backward
        return Outcome(nothing, outputs=dict(zip(one_pass.numbers, parts, strict=False)))
