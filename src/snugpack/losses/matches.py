"""No loss, but how well a model knows each supervised token."""

from typing import Any

import torch
from torch import Tensor, nn

from snugpack.attach.head import for_all_predictions
from snugpack.devices import to_device
from snugpack.losses.base import Loss, Outcome
from snugpack.plan.planner import Pass


class Matches(Loss):
    """A path's output has a row for each supervised token: its log-probability, and 1 if it is the likeliest."""

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        chunks, predictions = [], one_pass.batch.predictions

        def observe(logprobs: Tensor, targets: Tensor, weights: Tensor) -> None:
            own = logprobs.gather(1, targets[:, None])[:, 0]
            chunks.append(torch.stack([own, logprobs.argmax(-1) == targets], dim=1))

        loss = self.head.loss(model, inputs, predictions, one_pass.prediction_weights, observe)
        if not one_pass.paths:
            return Outcome(loss)
        rows = for_all_predictions(torch.cat([loss.new_zeros(0, 2), *chunks]), inputs, predictions)
        parts = rows[to_device(predictions.slots, loss.device)].split([len(path.at) for path in one_pass.paths])
        return Outcome(loss, outputs=dict(zip(one_pass.numbers, parts, strict=True)))
