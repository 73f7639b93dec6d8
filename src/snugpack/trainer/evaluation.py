"""``evaluate`` and ``predict``, within the budget."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from snugpack.attach.model import replaced
from snugpack.attach.trial import without_repacking
from snugpack.losses.base import Loss
from snugpack.losses.metrics import TokenMetrics
from snugpack.notices import say_once
from snugpack.objective import default_budget
from snugpack.plan.planner import Step
from snugpack.plan.sample import IGNORE
from snugpack.trainer import compatibility
from snugpack.trainer.engine import Engine
from snugpack.trainer.predictions import Batch, TokenPredictions, classify, has_plain_rows
from snugpack.trainer.preprocessing import Part, Preprocess, smallest_part
from snugpack.trainer.routing import Routing
from snugpack.trainer.tally import Tally


@dataclass
class _Loop:
    """What lasts for one data set's evaluation."""

    budget: int
    rows: Any
    preprocess: Preprocess | None = None  # the user's
    tried: bool = False
    part: Part | None = None  # None if only the stock call gives the model's outputs
    ready: Any = None  # the last batch's logits, if they have been preprocessed

    def preprocessed(self, logits: Any, labels: Any) -> Any:
        """Stands in for the user's function in the stock loop."""
        assert self.preprocess is not None
        ready, self.ready = self.ready, None
        return self.preprocess(logits, labels) if ready is None else ready


class Evaluating(Routing):
    """The part of ``snugpack.Trainer`` that evaluates."""

    control: transformers.TrainerControl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loop: _Loop | None = None
        self._eval_metrics = Tally()

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """A command's named sets make one log entry, whose ``eval_loss`` is the mean of theirs."""
        if self._is_drop_in or eval_dataset is not None or not isinstance(self.eval_dataset, dict):
            return super().evaluate(eval_dataset, *args, **kwargs)
        metrics, start = dict[str, float](), time.perf_counter()
        with self._running():
            for name in self.eval_dataset:
                loader = self.get_eval_dataloader(name)
                metrics |= self.evaluation_loop(loader, "Evaluation", True, metric_key_prefix=f"eval_{name}").metrics
        loss = fmean(metrics[f"eval_{name}_loss"] for name in self.eval_dataset)
        metrics = {"eval_loss": loss, **metrics, "eval_runtime": time.perf_counter() - start}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        rows: Any = dataloader.dataset if has_length(dataloader) else []
        loop = _Loop(self.budget or 0, rows, self.preprocess_logits_for_metrics)
        with (
            self._running(),
            without_repacking(self.model),
            replaced(self, "_loop", loop),
            replaced(self, "preprocess_logits_for_metrics", loop.preprocess and loop.preprocessed),
        ):
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = self._eval_metrics.take_means()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple:
        with self._running():
            engine = self._engine_for(model) if prediction_loss_only or self._may_cut_batches() else None
            if engine is not None and prediction_loss_only:
                return self._packed_loss(engine, inputs, self._loop or _Loop(self.budget or 0, [])), None, None
            inputs = self._feed.padded(inputs)
            if engine is not None and (outputs := self._in_parts(engine, inputs, *args, **kwargs)):
                return outputs
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _packed_loss(self, engine: Engine, inputs: dict[str, Any], loop: _Loop) -> Tensor:
        step = Step(samples=self._samples(inputs), budget=self._budget_of(loop), training=False)
        outcome, plan, loop.budget = engine.run_step(step)
        loss = outcome.loss.to(self.args.device)
        if plan.supervised is not None:
            # As in the stock trainer, a batch's mean is over the tokens of all processes, and NaN if there are none.
            own = torch.tensor(float(plan.supervised), device=loss.device)
            loss = loss * own / self.accelerator.reduce(own, "mean")
        rows = len(step.samples)
        self._eval_metrics.add(steps=rows, **{name: value * rows for name, value in outcome.metrics.items()})
        return loss

    def _budget_of(self, loop: _Loop) -> int:
        loop.budget = loop.budget or self._measure(loop.rows).ceiling
        return loop.budget

    def _may_cut_batches(self) -> bool:
        """A subclass that sees the batch or its logits has to see them whole."""
        seen = self._changes_batches() or compatibility.overrides(self, "prediction_step", self._reproduced)
        plain = self.label_names == ["labels"] and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        return self._loop is not None and self._stock_loss() is not None and plain and not seen

    @torch.no_grad()
    def _in_parts(self, engine: Engine, inputs: Any, ignore_keys: list[str] | None = None) -> tuple | None:
        """What the stock ``prediction_step`` returns, or ``None`` to leave the batch to it."""
        loop, loss = self._loop, self._stock_loss()
        assert loop is not None and loss is not None
        if engine.max_over_processes(not has_plain_rows(inputs)):
            return None
        batch = self._prepare_inputs(inputs)
        if not loop.tried:
            loop.tried, loop.part = True, self._find_part(engine, loss, batch, ignore_keys)
        if loop.part is None:
            return None
        width, labels = engine.max_over_processes(batch["input_ids"].shape[1]), batch.get("labels")
        budget = loop.budget or default_budget(self.args.device.type, width)
        if not loss.token_labels:
            return *classify(engine, batch, budget), labels
        if loop.part == "batch" and loop.preprocess is not None and batch["input_ids"].numel() > budget:
            say_once("preprocess_logits_for_metrics needs whole batches, so memory follows per_device_eval_batch_size.")
        seen = TokenMetrics(like_trl=True) if getattr(loss, "like_trl", False) else None
        predictions = TokenPredictions(
            engine=engine, head=loss.head, shift=int(loss.causal), budget=budget, width=width, metrics=seen
        )
        logits = predictions.of(batch, loop.preprocess, loop.part)
        if loop.preprocess is not None:
            loop.ready, logits = logits, torch.empty(0)
        return None if labels is None else self._batch_loss(predictions, batch), logits, labels

    def _find_part(self, engine: Engine, loss: Loss, batch: Batch, ignore_keys: list[str] | None) -> Part | None:
        assert self._loop is not None
        corner = (slice(1), slice(2 if loss.token_labels else None))
        inputs = {name: values[corner] for name, values in batch.items() if name != "labels"}
        logits = transformers.Trainer.prediction_step(self, engine.model, inputs, False, ignore_keys)[1]
        if not isinstance(logits, Tensor) or (loss.token_labels and loss.differences(engine.model)):
            return None
        if not loss.token_labels or (preprocess := self._loop.preprocess) is None:
            return "batch"
        return smallest_part(preprocess, logits, labelled="labels" in batch)

    def _batch_loss(self, predictions: TokenPredictions, batch: Batch) -> Tensor:
        total, seen = torch.stack(predictions.losses).sum().to(self.args.device), predictions.metrics
        count = int((batch["labels"][:, predictions.shift :] != IGNORE).sum())
        if seen is not None:
            self._eval_metrics.add(steps=1, **{name: value / max(1, count) for name, value in seen.sums.items()})
            return total / max(1, count)
        everyones = self._get_num_items_in_batch([batch], self.args.device) if predictions.shift else None
        return total / count if everyones is None else total / everyones * self.args.world_size
