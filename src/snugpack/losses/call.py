"""No loss, but a backbone's output, for a trainer that has a head and a loss of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from snugpack.losses.base import Loss, Outcome
from snugpack.plan.planner import Pass


class CallOutput(Loss):
    """``forward`` is the backbone's stock one. Its hooks have already run, for the padded call."""

    backward_later = True

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        return Outcome(torch.zeros(()), returned=[self.forward(**inputs)])
