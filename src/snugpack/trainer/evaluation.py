"""``evaluate`` and ``predict``, within the budget."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from snugpack.attach.trial import without_repacking
from snugpack.plan.planner import Step
from snugpack.trainer.routing import Routing
from snugpack.trainer.tally import Tally


class Evaluating(Routing):
    """The part of ``snugpack.Trainer`` that evaluates."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._eval_budget = 0
        self._eval_rows: Any = []
        self._eval_metrics = Tally()

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        with self._running(), without_repacking(self.model):
            self._eval_budget, self._eval_rows = self.budget or 0, dataloader.dataset if has_length(dataloader) else []
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = self._eval_metrics.take_means()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple:
        # Metrics and predictions want every logit, so the stock path serves them.
        with self._running():
            if not prediction_loss_only or (engine := self._engine_for(model)) is None:
                return super().prediction_step(model, self._feed.padded(inputs), prediction_loss_only, *args, **kwargs)
            self._eval_budget = self._eval_budget or self._measure(self._eval_rows).ceiling
            step = Step(samples=self._samples(inputs), budget=self._eval_budget, training=False)
            outcome, plan, self._eval_budget = engine.run_step(step)
        loss = outcome.loss.to(self.args.device)
        if plan.supervised is not None:
            # As in the stock trainer, a batch's mean is over the tokens of all processes, and NaN if there are none.
            own = torch.tensor(float(plan.supervised), device=loss.device)
            loss = loss * own / self.accelerator.reduce(own, "mean")
        rows = len(step.samples)
        self._eval_metrics.add(steps=rows, **{name: value * rows for name, value in outcome.metrics.items()})
        return loss, None, None
