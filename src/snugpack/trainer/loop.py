"""The ``transformers.Trainer`` subclass."""

import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import get_last_checkpoint, has_length

from snugpack.attention.call import stock_model
from snugpack.errors import logger, say_once
from snugpack.objectives.choose import choose_objective
from snugpack.objectives.protocol import Extent, Objective, Step
from snugpack.settings.packing import Packing
from snugpack.trainer.budget import choose_budget
from snugpack.trainer.checkpoint import staged, stored_budget
from snugpack.trainer.compiling import compiled_layers, take_over_compilation
from snugpack.trainer.engine import Engine
from snugpack.trainer.feed import KEY, Collator, UsedColumns, order_seed, scheduled_loader, step_size
from snugpack.trainer.refusals import refuse_inexact
from snugpack.trainer.tally import Tally

_STEP = "snugpack_step"


class Trainer(transformers.Trainer):
    """``transformers.Trainer`` with the same steps, losses and gradients, computed in fewer tokens.

    It takes the stock arguments and ``packing``. Rows hold ``input_ids`` and, optionally, ``labels``; they need no
    collator. ``budget`` holds the budget in use once training has begun.
    """

    def __init__(
        self, *args: Any, packing: Packing | None = None, _objective: Objective | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        refuse_inexact(self)
        self.packing = packing or Packing()
        self.budget = self.packing.budget
        self._own_collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        self._objective = _objective or choose_objective(self.model, self.packing, self._own_collator)
        if self._own_collator is None and hasattr(self._objective, "pad"):
            self.data_collator = self._objective.pad
        self.accelerator.dataloader_config.dispatch_batches = False  # each process reads a stream for itself
        self._compile_options = take_over_compilation(self.accelerator)
        self._engine: Engine | None = None
        self._extent: Extent | None = None
        self._staging: Path | None = None
        self._eval_budget = 0
        self._clock = 0.0  # when the work in the tally began
        self._figures, self._work, self._eval_figures = Tally(), Tally(), Tally()
        if self.args.n_gpu > 1:
            say_once(f"Training on one of {self.args.n_gpu} GPUs, with steps of the same size. Use torchrun for all.")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._engine, self.budget, self._clock = None, self.packing.budget, 0.0
        if self.train_dataset is not None:
            self._extent = self._measure(self.train_dataset)
        if self.args.eval_strategy != "no" and self.packing.budget is not None:
            for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
                self._measure(dataset)
        resumed = (
            get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        )
        if resumed:
            stored = stored_budget(resumed)  # the same passes make the same dropout draws
            self.budget = self.budget or stored
        with compiled_layers(self.model, self._compile_options):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        if self._own_collator is not None and self.args.remove_unused_columns and hasattr(dataset, "__len__"):
            inputs = inspect.signature(stock_model(self.model).forward).parameters
            dataset = UsedColumns(dataset, {*inputs, *self.label_names, "label", "label_ids"})
        schedule = None if dataset is None else self._objective.schedule(dataset, step_size(args), order_seed(args))
        if schedule is not None:
            return scheduled_loader(dataset, schedule, self._epoch, Collator(self._objective.collate), args)
        with self._collating(packed=True):
            return super().get_train_dataloader()

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        """The stock loop counts micro-batches to track epochs, so the list keeps its length. The last has the step."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        items: list[dict[str, Any]] = [_counted(0) for _ in batches]
        if items:
            items[-1][_STEP] = gather_object([sample for batch in batches for sample in batch[KEY].samples])
        return items, None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: object = None) -> Tensor:
        if _STEP not in inputs:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        engine = self._engine_for(model)
        if self.budget is None:
            assert self._extent is not None
            self.budget = choose_budget(engine, self._extent, self.optimizer)
            logger.info(f"Chose packing.budget={self.budget}.")
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            engine.release()
        self._clock = self._clock or time.perf_counter()
        step = Step(
            samples=inputs.pop(_STEP),
            budget=self.budget,
            epoch=self._epoch(),
            process=self.args.process_index,
            processes=self.args.world_size,
            micro_batch=self.args.train_batch_size,
        )
        figures, work, self.budget = engine.run_step(step)
        loss = figures.pop("loss")
        self._figures.add(steps=1 / step.processes, **figures)
        self._work.add(real=work.real, computed=work.computed, padded=work.padded or 0)
        inputs.update(_counted(work.real))
        return loss.to(self.args.device) * step.processes  # the stock loop logs the mean over processes

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and (work := self._work.take()):
            logs.update(_means(self._figures.take()))
            now = time.perf_counter()
            logs[f"real_{self._objective.unit}_per_second"] = work["real"] / (now - self._clock)
            if work["padded"]:
                logs["work_saved"] = 1 - work["computed"] / work["padded"]
            self._clock = now
        super().log(logs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        # Metrics want every logit, so the stock path serves them.
        with self._collating(packed=self.compute_metrics is None or self.args.prediction_loss_only):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        with self._collating(packed=False):
            return super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        if not self.is_in_train:
            self._engine = None
        self._eval_budget = self.budget or self._measure(dataloader.dataset if has_length(dataloader) else []).ceiling
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        figures = _means(self._eval_figures.take())
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> tuple:
        if KEY not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        step = Step(samples=inputs[KEY].samples, budget=self._eval_budget, training=False)
        figures, work, self._eval_budget = self._engine_for(model).run_step(step)
        loss = figures.pop("loss").to(self.args.device)
        if work.supervised is not None:
            # As in the stock trainer, a batch's mean is over the tokens of all processes, and NaN if there are none.
            own = torch.tensor(float(work.supervised), device=loss.device)
            loss = loss * own / self.accelerator.reduce(own, "mean")
        rows = len(step.samples)
        self._eval_figures.add(steps=rows, **{name: value * rows for name, value in figures.items()})
        return loss, None, None

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with staged(self, Path(super()._get_output_dir(trial)), self.budget) as self._staging:
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging = None

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _epoch(self) -> int:
        return int(self.state.epoch or 0)

    def _engine_for(self, model: nn.Module) -> Engine:
        if self._engine is None:
            self._engine = Engine(model, self._objective, self.accelerator)
        return self._engine

    def _measure(self, dataset: Any) -> Extent:
        with torch.random.fork_rng([]):  # a collator may draw random numbers
            extent = self._objective.extent(dataset, self.args.device.type)
        extent.check(self.packing.budget, self._objective.unit)
        return extent

    @contextmanager
    def _collating(self, *, packed: bool) -> Iterator[None]:
        """Have the stock loader yield samples, if ``packed``. Only a user's collator needs columns removed."""
        before = self.data_collator, self.args.remove_unused_columns
        if packed:
            self.data_collator = Collator(self._objective.collate)
        self.args.remove_unused_columns &= self._own_collator is not None
        try:
            yield
        finally:
            self.data_collator, self.args.remove_unused_columns = before


def _counted(tokens: int) -> dict[str, Tensor]:
    """What the stock loop reads to count tokens and operations."""
    return {"input_ids": torch.empty(tokens, device="meta"), "attention_mask": torch.tensor(tokens)}


def _means(sums: dict[str, float]) -> dict[str, float]:
    count = sums.pop("steps", 0)
    return {name: value / count for name, value in sums.items()}
