"""Whether a run takes whole steps, or keeps its micro-batches and goes through ``packed``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from snugpack.attach.hub_kernels import load_training_kernels, optional_hub_kernels
from snugpack.attach.packed import Savings, packed
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss
from snugpack.losses.choose import choose_loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.models.liger import fitted_liger
from snugpack.notices import notice_scope, say_once
from snugpack.objective import BudgetBounds, Objective, TokenObjective
from snugpack.settings.packing import Packing
from snugpack.step import say_differences
from snugpack.trainer import compatibility
from snugpack.trainer.compiling import compiled_layers
from snugpack.trainer.engine import Engine
from snugpack.trainer.feed import Feed


class Routing(transformers.Trainer):
    """The part of ``snugpack.Trainer`` that chooses, at the start of each ``train``, ``evaluate`` or ``predict``."""

    _reproduced: ClassVar[tuple[type, ...]] = (transformers.Trainer,)  # passes compute the loss of these classes
    _prepares_data: ClassVar[bool] = False  # whether one of those cuts, labels and collates the rows

    def __init__(self, *args: Any, packing: Packing | None, objective: Objective | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        compatibility.refuse_inexact(self)
        self.packing = packing or Packing()
        self.budget = self.packing.budget
        loss = None if objective else self._choose_loss()
        self._is_drop_in, self._knows_loss = objective is None, bool(objective or loss)
        self._objective: Objective = objective or TokenObjective(loss or CrossEntropy(), self.packing)
        if objective is None and isinstance(self._objective, TokenObjective):
            self._objective.read_inputs_of(self.model)
        self._feed = Feed(self, self._objective, checks_length=not self._prepares_data)
        self._said: list[str] = []
        self._run: ExitStack | None = None  # what lasts until train, evaluate or predict returns
        self._engine: Engine | None = None
        self._savings: Savings | None = None  # set while the stock loop runs under `packed`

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
                self._run.enter_context(optional_hub_kernels(self.model))
                self._run.enter_context(fitted_liger(self.model, self.args))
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
            if self.is_in_train:
                load_training_kernels(self.model)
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
