"""``evaluate`` and ``predict``, within the budget."""

import time
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from snugpack.losses.metrics import TokenMetrics
from snugpack.notices import say_once
from snugpack.plan.costs import default_budget
from snugpack.plan.sample import IGNORE
from snugpack.private.trainer import count_labels, prepare_inputs
from snugpack.runner import Runner
from snugpack.trainer.predictions import Batch, TokenPredictions, classify, has_plain_rows
from snugpack.trainer.preprocessing import Part, Preprocess, smallest_part
from snugpack.trainer.tally import Tally

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer


def evaluate_sets(trainer: "Trainer") -> dict[str, float]:
    """A task's named sets make one log entry, whose ``eval_loss`` is the mean of theirs."""
    metrics, start = dict[str, float](), time.perf_counter()
    for name in trainer.eval_dataset:
        loader = trainer.get_eval_dataloader(name)
        metrics |= trainer.evaluation_loop(loader, "Evaluation", True, metric_key_prefix=f"eval_{name}").metrics
    loss = fmean(metrics[f"eval_{name}_loss"] for name in trainer.eval_dataset)
    metrics = {"eval_loss": loss, **metrics, "eval_runtime": time.perf_counter() - start}
    trainer.log(metrics)
    trainer.control = trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
    return metrics


class Evaluation:
    """The evaluation of one data set, batch by batch."""

    def __init__(self, trainer: "Trainer", rows: Any) -> None:
        self.metrics = Tally()
        self.preprocess: Preprocess | None = trainer.preprocess_logits_for_metrics  # the user's
        self._trainer, self._rows, self._budget = trainer, rows, trainer.budget
        self._tried = False
        self._part: Part | None = None  # None if only the stock call gives the model's outputs
        self._ready: Any = None  # the last batch's logits, if they have been preprocessed

    def preprocessed(self, logits: Any, labels: Any) -> Any:
        """Stand in for the user's function in the stock loop."""
        assert self.preprocess is not None
        ready, self._ready = self._ready, None
        return self.preprocess(logits, labels) if ready is None else ready

    def loss(self, runner: Runner, inputs: dict[str, Any]) -> Tensor:
        """Return a batch's loss as the stock trainer has it, which gives the mean of those."""
        trainer = self._trainer
        samples = trainer.feed.samples(inputs)
        result = runner.evaluate(samples, self._budget or trainer.feed.measure(self._rows).ceiling)
        self._budget, loss = result.budget, result.outcome.loss.to(trainer.args.device)
        if result.plan.supervised is not None:
            # As in the stock trainer, a batch's mean is over the tokens of all processes, and NaN if there are none.
            own = torch.tensor(float(result.plan.supervised), device=loss.device)
            loss = loss * own / trainer.accelerator.reduce(own, "mean")
        sums = {name: value * len(samples) for name, value in result.outcome.metrics.items()}
        self.metrics.add(steps=len(samples), **sums)
        return loss

    @torch.no_grad()
    def outputs(self, runner: Runner, inputs: Any, ignore_keys: list[str] | None = None) -> tuple | None:
        """Return what the stock ``prediction_step`` does, or ``None`` to leave the batch to it."""
        trainer, loss = self._trainer, runner.loss
        if runner.processes.largest(not has_plain_rows(inputs)):
            return None
        batch = prepare_inputs(trainer, inputs)
        if not self._tried:
            self._tried, self._part = True, self._find_part(runner, batch, ignore_keys)
        if self._part is None:
            return None
        width, labels = runner.processes.largest(batch["input_ids"].shape[1]), batch.get("labels")
        budget = self._budget or default_budget(trainer.args.device.type, width)
        if not loss.token_labels:
            return *classify(runner.model, batch, budget), labels
        if self._part == "batch" and self.preprocess is not None and batch["input_ids"].numel() > budget:
            say_once("preprocess_logits_for_metrics needs whole batches, so memory follows per_device_eval_batch_size.")
        predictions = TokenPredictions(
            model=runner.model,
            accelerator=trainer.accelerator,
            head=loss.head,
            shift=int(loss.causal and runner.planner.parser.shifts),
            budget=budget,
            width=width,
            metrics=TokenMetrics(like_trl=True) if getattr(loss, "like_trl", False) else None,
        )
        logits = predictions.of(batch, self.preprocess, self._part)
        if self.preprocess is not None:
            self._ready, logits = logits, torch.empty(0)
        return None if labels is None else self._batch_loss(predictions, batch), logits, labels

    def _find_part(self, runner: Runner, batch: Batch, ignore_keys: list[str] | None) -> Part | None:
        loss = runner.loss
        corner = (slice(1), slice(2 if loss.token_labels else None))
        inputs = {name: values[corner] for name, values in batch.items() if name != "labels"}
        logits = transformers.Trainer.prediction_step(self._trainer, runner.model, inputs, False, ignore_keys)[1]
        if not isinstance(logits, Tensor) or (loss.token_labels and loss.differences(runner.model)):
            return None
        if not loss.token_labels or self.preprocess is None:
            return "batch"
        return smallest_part(self.preprocess, logits, labelled="labels" in batch)

    def _batch_loss(self, predictions: TokenPredictions, batch: Batch) -> Tensor:
        args = self._trainer.args
        total, seen = torch.stack(predictions.losses).sum().to(args.device), predictions.metrics
        count = int((batch["labels"][:, predictions.shift :] != IGNORE).sum())
        if seen is not None:
            self.metrics.add(steps=1, **{name: value / max(1, count) for name, value in seen.sums.items()})
            return total / max(1, count)
        everyones = count_labels(self._trainer, batch) if predictions.shift else None
        return total / count if everyones is None else total / everyones * args.world_size
