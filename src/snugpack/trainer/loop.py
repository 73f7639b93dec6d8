"""The ``transformers.Trainer`` subclass."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import get_last_checkpoint, has_length

from snugpack.attach.packed import Savings, packed
from snugpack.attach.trial import without_repacking
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss
from snugpack.losses.choose import choose_loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.notices import logger, notice_scope, say_once
from snugpack.objective import BudgetBounds, Objective, TokenObjective
from snugpack.plan.deal import compile_dealing
from snugpack.plan.planner import Step, StepPlan
from snugpack.settings.packing import Packing
from snugpack.step import say_differences
from snugpack.trainer import compatibility
from snugpack.trainer.budget import choose_budget
from snugpack.trainer.checkpoint import staged, stored_budget
from snugpack.trainer.compiling import compiled_layers
from snugpack.trainer.engine import Engine
from snugpack.trainer.feed import Feed, carry_rows
from snugpack.trainer.order import order_seed, scheduled_loader, step_size
from snugpack.trainer.tally import Tally

_STEP = "snugpack_step"
_COUNTS = ("real", "computed", "padded")


class Trainer(transformers.Trainer):
    """``transformers.Trainer`` with the same steps, losses and gradients, computed in fewer tokens.

    It takes the stock arguments and ``packing``. Rows hold ``input_ids`` and, optionally, ``labels``; they need no
    collator. ``budget`` holds the budget in use once training has begun. A run whose loss needs padded micro-batches,
    such as your own ``compute_loss``, keeps those and goes through ``snugpack.packed``.
    """

    _reproduced: ClassVar[tuple[type, ...]] = (transformers.Trainer,)  # passes compute the loss of these classes
    _prepares_data: ClassVar[bool] = False  # whether one of those cuts, labels and collates the rows

    def __init__(
        self, *args: Any, packing: Packing | None = None, _objective: Objective | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        compatibility.refuse_inexact(self)
        self.packing = packing or Packing()
        self.budget = self.packing.budget
        loss = None if _objective else self._choose_loss()
        self._is_drop_in, self._knows_loss = _objective is None, bool(_objective or loss)
        self._objective: Objective = _objective or TokenObjective(loss or CrossEntropy(), self.packing)
        if _objective is None and isinstance(self._objective, TokenObjective):
            self._objective.read_inputs_of(self.model)
        self._feed = Feed(self, self._objective, checks_length=not self._prepares_data)
        if not self._prepares_data and (args[2] if len(args) > 2 else kwargs.get("data_collator")) is None:
            plain = not compatibility.overrides(self, "compute_loss", self._reproduced)
            self._feed.set_collator(
                carry_rows if _objective else self._feed.padder(known_loss=self._knows_loss, add_labels=plain)
            )
        self.accelerator.dataloader_config.dispatch_batches = False  # each process reads a stream for itself
        self._said: list[str] = []
        self._run: ExitStack | None = None  # what lasts until train, evaluate or predict returns
        self._engine: Engine | None = None
        self._savings: Savings | None = None  # set while the stock loop runs under `packed`
        self._bounds: BudgetBounds | None = None
        self._staging: Path | None = None
        self._eval_budget = 0
        self._eval_rows: Any = []
        self._clock = 0.0  # when the work in the tally began
        self._step_metrics, self._work, self._eval_metrics = Tally(), Tally(), Tally()
        self._check_options()
        if self.args.n_gpu > 1:
            say_once(f"Training on one of {self.args.n_gpu} GPUs, with steps of the same size. Use torchrun for all.")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self.budget, self._clock = self.packing.budget, 0.0
        resumed = (
            get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        )
        if resumed:
            stored = stored_budget(resumed)  # the same passes make the same dropout draws
            self.budget = self.budget or stored
        with self._running():
            if self.train_dataset is not None and self._savings is None:
                self._bounds = self._measure(self.train_dataset)
                if self.args.eval_strategy != "no" and self.packing.budget is not None:
                    sets = self.eval_dataset
                    for dataset in sets.values() if isinstance(sets, dict) else [sets]:
                        self._measure(dataset)
                if self.args.world_size > 1 and isinstance(self._objective, TokenObjective):
                    compile_dealing()
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        schedule = None
        if dataset is not None:
            schedule = self._objective.schedule(self._feed.collated(dataset), step_size(args), order_seed(args))
        if schedule is None:
            return super().get_train_dataloader()
        return scheduled_loader(dataset, schedule, self._epoch, self._feed.row_collator(), args)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The stock loop counts micro-batches to track epochs, so the list keeps its length. The last has the step."""
        if self._engine_for(self.model_wrapped) is None:
            return super().get_batch_samples(map(self._feed.padded, epoch_iterator), num_batches, device)
        if self._changes_batches():
            self.model_wrapped.train()  # as it is when the stock step prepares its inputs
        batches = list(islice(epoch_iterator, num_batches))
        items: list[dict[str, Any]] = [_counted(0) for _ in batches]
        if items:
            items[-1][_STEP] = gather_object([sample for batch in batches for sample in self._samples(batch)])
        return items, None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._clock = self._clock or time.perf_counter()
        with self._running():
            if (engine := self._engine_for(model)) is None:
                return self._padded_step(model, inputs, num_items_in_batch)
            if _STEP in inputs:
                return self._packed_step(engine, model, inputs)
            if getattr(inputs.get("input_ids"), "is_meta", False):  # the step's earlier micro-batches only count
                return torch.zeros((), device=self.args.device)
        return super().training_step(model, inputs, num_items_in_batch)  # someone's own call, with a padded batch

    def _padded_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Tensor:
        assert self._savings is not None
        before = replace(self._savings)
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._work.add(**{name: getattr(self._savings, name) - getattr(before, name) for name in _COUNTS})
        return loss

    def _packed_step(self, engine: Engine, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if self.budget is None:
            assert self._bounds is not None
            self.budget = choose_budget(engine, self._bounds, self.optimizer)
            logger.info(f"Chose packing.budget={self.budget}.")
            self._clock = time.perf_counter()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            engine.release()
        step = Step(
            samples=inputs.pop(_STEP),
            budget=self.budget,
            epoch=self._epoch(),
            process=self.args.process_index,
            processes=self.args.world_size,
            micro_batch=self.args.train_batch_size,
        )
        outcome, plan, self.budget = engine.run_step(step)
        self._step_metrics.add(steps=1 / step.processes, **outcome.metrics)
        self._count(step, plan)
        inputs.update(_counted(plan.real))
        return outcome.loss.to(self.args.device) * step.processes  # the stock loop logs the mean over processes

    def _count(self, step: Step, plan: StepPlan) -> None:
        self._work.add(**{name: getattr(plan, name) or 0 for name in _COUNTS})

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and (work := self._work.take()):
            logs.update(_means(self._step_metrics.take()))
            now = time.perf_counter()
            logs[f"real_{self._objective.unit}_per_second"] = work["real"] / (now - self._clock)
            if work["padded"]:
                logs["work_saved"] = 1 - work["computed"] / work["padded"]
            self._clock = now
        super().log(logs, *args, **kwargs)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        with self._running(), without_repacking(self.model):
            self._eval_budget, self._eval_rows = self.budget or 0, dataloader.dataset if has_length(dataloader) else []
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = _means(self._eval_metrics.take())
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

    def _choose_loss(self) -> Loss | None:
        loss = choose_loss(self.model) if compatibility.takes_passes(self.model) else None
        if isinstance(loss, CrossEntropy):
            shifts = getattr(self, "_loss_shifts_labels", False)
            loss.counts_first_labels = self.model_accepts_loss_kwargs and not shifts
        return loss

    def _check_options(self) -> None:
        """Refuse now what would be refused at the start of a run."""
        if reasons := self._padding_reasons():
            self._refuse_unless_paddable(reasons[0])
        if not self._prepares_data:
            compatibility.refuse_trl_options(self.args, self.train_dataset, has_collator=self._feed.has_users_collator)

    def _padding_reasons(self) -> list[str]:
        unknown = [f"{type(self.model).__name__} has a loss of its own"] if not self._knows_loss else []
        return compatibility.needs_padded_batches(self, self._reproduced) + unknown

    def _refuse_unless_paddable(self, reason: str) -> None:
        if self._stock_loss() is None:
            raise SnugpackError(f"{reason}, which this task does not make. Remove it.")
        for name in "order", "weighting":
            if (value := getattr(self.packing, name)) not in (None, "trainer", "token"):
                raise SnugpackError(f"{reason}, so packing.{name}={value} cannot apply. Remove one of the two.")

    def _stock_loss(self) -> Loss | None:
        """The loss, if the stock loop would compute the same from our rows."""
        objective = self._objective
        return objective.loss if isinstance(objective, TokenObjective) and objective.loss.is_stock else None

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._run is not None:
            yield
            return
        with notice_scope(self._said), ExitStack() as self._run:
            try:
                self._run.enter_context(compiled_layers(self.model, self.accelerator))
                self._check_options()
                if reasons := self._padding_reasons():
                    self._keep_micro_batches(reasons[0])
                yield
            finally:
                self._run = self._engine = self._savings = None

    def _keep_micro_batches(self, reason: str) -> None:
        assert self._run is not None
        say_once(
            f"{reason}, so this run keeps the stock loop and goes through snugpack.packed. "
            "Memory then follows the micro-batch, and prefixes are shared only within one."
        )
        self._savings = self._run.enter_context(
            packed(self, Packing(mode=self.packing.mode, budget=self.packing.budget))
        )

    def _engine_for(self, model: nn.Module) -> Engine | None:
        """``None`` if the run keeps its micro-batches. What the model itself adds shows only once it can be called."""
        if self._engine is None and self._savings is None:
            engine = Engine(model, self._objective, self.accelerator)
            differences = loss.differences(engine.model) if (loss := self._stock_loss()) else []
            differences += compatibility.skipped_methods(self, self._reproduced)
            changes = ["Your _prepare_inputs expects padded micro-batches"] * self._changes_batches()
            # An order, a weighting or a budget asks for whole steps, as does the budget in a checkpoint.
            whole = self.budget is not None or self.packing != Packing(mode=self.packing.mode)
            if (differences or changes) and loss and not whole:
                self._keep_micro_batches([*differences, *changes][0])
                return None
            say_differences(differences)
            if loss and self._is_drop_in and self.is_in_train and not self._prepares_data:
                compatibility.note_accumulation(self, causal=loss.causal)
            self._engine = engine
        return self._engine

    def _changes_batches(self) -> bool:
        return compatibility.changes_batches(self, self._reproduced)

    def _samples(self, batch: Any) -> list[Any]:
        return self._feed.samples(batch, self._prepare_inputs if self._changes_batches() else None)

    def _measure(self, dataset: Any) -> BudgetBounds:
        with torch.random.fork_rng([]):  # a collator may draw random numbers
            bounds = self._objective.bounds(self._feed.collated(dataset), self.args.device.type)
        bounds.check(self.packing.budget, self._objective.unit)
        self._feed.check_length(bounds.largest, bounds.where)
        return bounds

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = self._feed.kept_columns(self._signature_columns)


def _counted(tokens: int) -> dict[str, Tensor]:
    """What the stock loop reads to count tokens and operations."""
    return {"input_ids": torch.empty(tokens, device="meta"), "attention_mask": torch.tensor(tokens)}


def _means(sums: dict[str, float]) -> dict[str, float]:
    count = sums.pop("steps", 0)
    return {name: value / count for name, value in sums.items()}
