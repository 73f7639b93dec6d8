"""Direct preference optimisation, with each pair's prompt computed once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.dropout import without_dropout
from snugpack.devices import to_device
from snugpack.losses.base import Loss, Outcome
from snugpack.plan.planner import Pass, Step
from snugpack.settings.packing import Weighting


@dataclass
class _SplitPair:
    """What the three passes of a pair that does not fit in one tell each other.

    They ``score`` the rejected answer without gradients; train the ``chosen`` one against that score; and train the
    ``rejected`` one with the coefficient that the second pass found.
    """

    keeps_graph: bool
    rejected: Tensor | float = 0.0
    coefficient: Tensor | float = 0.0


def answer_score(logprobs: Tensor) -> Tensor:
    """In float32, the sum over 5,000 tokens would move in steps of 0.004. MPS has no float64."""
    return logprobs.sum(dtype=torch.float32 if logprobs.is_mps else torch.float64)


class Dpo(Loss):
    """A sample's paths are the chosen and the rejected answer. Its extra ``reference`` is the reference model's
    log-probability of the first, less that of the second."""

    weighting = "sample"
    whole_samples = True
    allows_dropout = False

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = beta

    def weights(self, step: Step, weighting: Weighting) -> tuple[np.ndarray, None]:
        return np.full(len(step.samples), 1 / max(1, len(step.samples))), None

    def arrange(self, passes: Sequence[Pass], step: Step) -> Sequence[Pass]:
        arranged, remaining = [], iter(passes)
        for good in remaining:
            if len(good.paths) != 1:
                arranged.append(good)
                continue
            # Sharded processes must all go backward as often as forward, so there the score keeps its graph.
            bad, pair = next(remaining), _SplitPair(keeps_graph=step.training and step.processes > 1)
            roles = [("score", bad), ("chosen", good), ("rejected", bad)][: 2 + step.training]
            arranged += [replace(one, note=(role, pair)) for role, one in roles]
        return arranged

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with super().attached(model), without_dropout(model):
            yield

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        role, pair = one_pass.note or ("pairs", _SplitPair(keeps_graph=True))
        with torch.set_grad_enabled(torch.is_grad_enabled() and (role != "score" or pair.keeps_graph)):
            values = self.head.logprobs(model, inputs, one_pass.batch.predictions)
            if one_pass.keeps:  # a prompt, in which nothing is scored
                return Outcome(values.sum())
            scores = torch.stack(list(map(answer_score, values.split([len(path.at) for path in one_pass.paths]))))
        if role == "score" or not one_pass.samples:
            pair.rejected = scores.detach()
            return Outcome(scores.sum().float() * 0)
        if role == "rejected":
            return Outcome((pair.coefficient * (scores - scores.detach())).sum().float())
        chosen, rejected = (scores, pair.rejected) if role == "chosen" else (scores[0::2], scores[1::2])
        gaps = chosen - rejected
        references = np.array([sample.extras["reference"] for sample in one_pass.samples[0::2]], dtype=np.float32)
        margins = self.beta * (gaps - to_device(references, gaps.device)).float()
        weight, settled = float(one_pass.weights[0]), margins.detach()
        pair.coefficient = weight * self.beta * torch.sigmoid(-settled)
        metrics = {
            "reward_margin": weight * settled.sum(),
            "reward_accuracy": weight * (settled > 0).sum(),
            "logps_chosen": weight * chosen.sum(),
            "logps_rejected": weight * torch.as_tensor(rejected).sum(),
        }
        return Outcome(-weight * nn.functional.logsigmoid(margins).sum(), metrics)
