"""The ``transformers.Trainer`` subclass. It collects each step's samples, and hands them to the runner."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from snugpack.attach.cpu.products import CHOICES
from snugpack.attach.hub_kernels import load_training_kernels, try_hub_kernels
from snugpack.attach.model import replaced
from snugpack.attach.trial import without_repacking
from snugpack.calls import Savings, packed
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss
from snugpack.models.liger import fitted_liger
from snugpack.models.resuming import load_converted
from snugpack.notices import notice_scope, say_once
from snugpack.private.trainer import HookedTrainer, add_unlogged
from snugpack.run.note import Identity, Note, Unlogged, read_note
from snugpack.runner import BudgetBounds, Planner, Runner, StepResult
from snugpack.runner.recomputation import choose_budget
from snugpack.runner.runner import release_memory
from snugpack.settings.packing import Packing
from snugpack.trainer import refusals, resuming, routing
from snugpack.trainer.compiling import compiled_layers
from snugpack.trainer.evaluation import Evaluation, evaluate_sets
from snugpack.trainer.feed import Feed, carry_rows
from snugpack.trainer.means import Means, plain_loss
from snugpack.trainer.order import advice_on, order_seed, scheduled_loader, step_size
from snugpack.trainer.tally import StepLog

_STEP = "snugpack_step"


class Trainer(HookedTrainer):
    """``transformers.Trainer`` with the same steps, losses and gradients, computed in fewer tokens.

    It takes the stock arguments and ``packing``. Rows hold ``input_ids`` and, optionally, ``labels``; they need no
    collator. ``budget`` holds the budget in use once training has begun. A run whose loss needs padded micro-batches,
    such as your own ``compute_loss``, keeps those and goes through ``snugpack.packed``.
    """

    reproduced: ClassVar[tuple[type, ...]] = (transformers.Trainer,)  # passes compute the loss of these classes
    prepares_data: ClassVar[bool] = False  # whether one of those cuts, labels and collates the rows

    def __init__(
        self, *args: Any, packing: Packing | None = None, _planner: Planner | None = None, **kwargs: Any
    ) -> None:
        """A task brings its own planner. Without one, this stands in for the stock trainer, with the model's loss."""
        super().__init__(*args, **kwargs)
        refusals.refuse_inexact(self)
        self.packing = packing or Packing()
        self.budget = self.packing.budget
        self.checkpointing: bool | None = None  # chosen with the budget; None keeps the user's setting
        self.identity: Identity | None = None  # what ``snugpack train`` knows its run by
        self.is_drop_in = _planner is None
        loss = self._choose_loss() if _planner is None else _planner.loss
        self.planner = _planner or routing.drop_in_planner(self.model, loss, self.packing)
        self.feed = Feed(self, self.planner, checks_length=not self.prepares_data)
        self.step_log = StepLog(self.planner.unit)
        self._knows_loss = loss is not None
        self._said: list[str] = []
        self._unlogged = Unlogged()  # of the checkpoint that is being resumed
        self._bounds: BudgetBounds | None = None
        self._evaluation: Evaluation | None = None
        self._means: Means | None = None  # of a task's evaluation
        # These last until train, evaluate or predict returns. A call has either a runner or savings.
        self._stack: ExitStack | None = None
        self._runner: Runner | None = None
        self._savings: Savings | None = None

        if not self.prepares_data and (args[2] if len(args) > 2 else kwargs.get("data_collator")) is None:
            add_labels = not routing.overrides(self, "compute_loss")
            self.feed.set_collator(
                self.feed.padder(known_loss=self._knows_loss, add_labels=add_labels) if self.is_drop_in else carry_rows
            )
        self.accelerator.dataloader_config.dispatch_batches = False  # each process reads a stream for itself
        refusals.check_options(self, self._padding_reasons())
        if self.args.n_gpu > 1:
            say_once(f"Training on one of {self.args.n_gpu} GPUs, with steps of the same size. Use torchrun for all.")

    # Training.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resuming.whole_checkpoint(self.args, resume_from_checkpoint) if resume_from_checkpoint else None
        note = read_note(Path(checkpoint)) if checkpoint else Note()
        CHOICES.update(note.onednn)
        self.budget, self.checkpointing, self._unlogged = self.packing.budget, None, note.unlogged
        is_as_spread = note.sequence_parallel == self.packing.sequence_parallel
        if self.budget is None and is_as_spread:  # the same passes draw the same dropout
            self.budget, self.checkpointing = note.budget, note.checkpointing
        self.step_log = StepLog(self.planner.unit)
        with self.running():
            if self.train_dataset is not None and self._savings is None:
                self._bounds = self.feed.measure(self.train_dataset)
                if self.args.eval_strategy != "no" and self.packing.budget is not None:
                    sets = self.eval_dataset
                    for dataset in sets.values() if isinstance(sets, dict) else [sets]:
                        self.feed.measure(dataset)
            return super().train(checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        schedule = None
        if dataset is not None:
            schedule = self.planner.schedule(self.feed.collated(dataset), step_size(args), order_seed(args))
        if schedule is None:
            return super().get_train_dataloader()
        return scheduled_loader(dataset, schedule, self.epoch, self.feed.row_collator(), args)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The stock loop counts micro-batches to track epochs, so the list keeps its length. The last has the step."""
        self.step_log.last_loss = 0.0
        if self._runner_for(self.model_wrapped, look_again=True) is None:
            return super().get_batch_samples(map(self.feed.padded, epoch_iterator), num_batches, device)
        if routing.changes_batches(self):
            self.model_wrapped.train()  # as it is when the stock step prepares its inputs
        batches = list(islice(epoch_iterator, num_batches))
        items: list[dict[str, Any]] = [_counted(0) for _ in batches]
        if items:
            items[-1][_STEP] = gather_object([sample for batch in batches for sample in self.feed.samples(batch)])
        return items, None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self.step_log.start_clock()
        with self.running():
            runner = self._runner_for(model)
            if runner is None:
                assert self._savings is not None
                before = replace(self._savings)
                loss = super().training_step(model, inputs, num_items_in_batch)
                self.step_log.add_micro_batch(loss, before, self._savings)
                return loss
            if _STEP in inputs:
                model.train()
                result = self._whole_step(runner, inputs.pop(_STEP))
                inputs.update(_counted(result.plan.real))
                return result.outcome.loss.to(self.args.device) * self.args.world_size  # the stock loop logs the mean
            if getattr(inputs.get("input_ids"), "is_meta", False):  # the step's earlier micro-batches only count
                return torch.zeros((), device=self.args.device)
        return super().training_step(model, inputs, num_items_in_batch)  # someone's own call, with a padded batch

    def _whole_step(self, runner: Runner, samples: list[Any]) -> StepResult:
        args = self.args
        runner.fit_planner()
        reason = routing.micro_batch_reason(self, runner.model)
        if reason:
            raise SnugpackError(
                f"{reason}, since a change after this step's samples were drawn. Make that change in on_step_end, "
                "or use the stock trainer under snugpack.packed."
            )
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if args.torch_empty_cache_steps and self.state.global_step % args.torch_empty_cache_steps == 0:
            release_memory()
        if self.budget is None:
            assert self._bounds is not None
            step = runner.training_step(samples, self.epoch(), args.train_batch_size)
            choose_budget(runner, self._bounds, self.optimizer, step)
            self.step_log.start_clock(again=True)
        else:
            runner.budget, runner.checkpointing = self.budget, self.checkpointing
        result = runner.backward(samples, epoch=self.epoch(), micro_batch=args.train_batch_size)
        self.budget, self.checkpointing = runner.budget, runner.checkpointing
        self.step_log.add_step(samples, result, args.process_index, args.world_size)
        return result

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs:
            logs.update(self.step_log.take())
        super().log(logs, *args, **kwargs)

    def epoch(self) -> int:
        return int(self.state.epoch or 0)

    # Evaluation.

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self.is_drop_in or eval_dataset is not None or not isinstance(self.eval_dataset, dict):
            return super().evaluate(eval_dataset, *args, **kwargs)
        with self.running():
            return evaluate_sets(self)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        rows: Any = dataloader.dataset if has_length(dataloader) else []
        evaluation, means = Evaluation(self, rows), None if self.is_drop_in else Means(self, rows)
        with (
            self.running(),
            without_repacking(self.model),
            replaced(self, "_evaluation", evaluation),
            replaced(self, "_means", means),
            nullcontext() if self.is_drop_in else plain_loss(self),
            replaced(self, "preprocess_logits_for_metrics", evaluation.preprocess and evaluation.preprocessed),
        ):
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = evaluation.metrics.take_means() if means is None else means.take()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple:
        with self.running():
            evaluation = self._evaluation
            may_cut = evaluation is not None and routing.may_cut_batches(self)
            runner = self._runner_for(model) if prediction_loss_only or may_cut else None
            if self._means is not None and prediction_loss_only:
                return self._add_to_means(self._means, runner, model, inputs), None, None
            if runner is not None and prediction_loss_only:
                return (evaluation or Evaluation(self, [])).loss(runner, inputs), None, None
            inputs = self.feed.padded(inputs)
            outputs = runner and evaluation and evaluation.outputs(runner, inputs, *args, **kwargs)
            return outputs or super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        with replaced(self.args, "dataloader_drop_last", self.args.dataloader_drop_last and self.is_drop_in):
            return super().get_eval_dataloader(eval_dataset)

    def _add_to_means(self, means: Means, runner: Runner | None, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if runner is not None:
            return means.add(runner, inputs)
        padded = means.without_repeats(self.feed.padded(inputs))
        loss = super().prediction_step(model, padded, True)[0]
        means.add_stock(loss, padded)
        return loss

    # Whether a run takes whole steps, or keeps its micro-batches and goes through ``packed``.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set up what a call of ``train``, ``evaluate`` or ``predict`` needs. Inside another, this does nothing."""
        if self._stack is not None:
            yield
            return
        with notice_scope(self._said), ExitStack() as self._stack:
            try:
                try_hub_kernels(self.model, self.args.device)
                self._stack.enter_context(fitted_liger(self.model, self.args))
                self._stack.enter_context(compiled_layers(self.model, self.accelerator))
                reasons = self._padding_reasons()
                refusals.check_options(self, reasons)
                if reasons:
                    self._keep_micro_batches(reasons[0])
                yield
            finally:
                self._stack = self._runner = self._savings = None

    def _choose_loss(self) -> Loss | None:
        return routing.stock_loss(self)

    def _padding_reasons(self) -> list[str]:
        """Return what needs padded micro-batches, as far as that shows before the model can be called."""
        unknown = [] if self._knows_loss else [f"{type(self.model).__name__} has a loss of its own"]
        return routing.needs_padded_batches(self) + unknown

    def _runner_for(self, model: nn.Module, *, look_again: bool = False) -> Runner | None:
        """Return ``None`` if the run keeps its micro-batches. A callback may give it cause to between two steps."""
        if self._savings is not None or (self._runner is not None and not look_again):
            return self._runner
        is_first = self._runner is None
        if is_first and self.is_in_train:
            load_training_kernels(self.model)
        runner = self._runner or Runner(model, self.planner, self.accelerator)
        runner.fit_planner()
        if is_first:
            routing.settle_shift(self)
        reason = routing.micro_batch_reason(self, runner.model)
        self._runner = None if reason else runner
        if reason:
            self._keep_micro_batches(reason)
        elif is_first and self.is_in_train:
            for advice in advice_on(self.train_dataset, self.planner, self.args):
                say_once(advice)
        return self._runner

    def _keep_micro_batches(self, reason: str) -> None:
        assert self._stack is not None
        if self.packing.sequence_parallel > 1:
            raise SnugpackError(f"{reason}, so packing.sequence_parallel cannot apply. Remove one of the two.")
        say_once(
            f"{reason}, so this run keeps the stock loop and goes through snugpack.packed. "
            "Memory then follows the micro-batch."
        )
        packing = Packing(mode=self.packing.mode, budget=self.packing.budget)
        self._savings = self._stack.enter_context(packed(self, packing))

    # Checkpoints.

    def _write_checkpoint(self, run: Path, write_into: Callable[[Path], None]) -> None:
        note = Note(
            budget=self.budget,
            checkpointing=self.checkpointing,
            sequence_parallel=self.packing.sequence_parallel,
            onednn=CHOICES,
            run=self.identity,
        )
        resuming.write_checkpoint(self, run, write_into, note)

    def _load_weights(self, checkpoint: Path) -> bool:
        return not resuming.is_sharded(self) and load_converted(self.model, checkpoint)

    def _resume_position(self, checkpoint: Path | None, stock: tuple[int, int]) -> tuple[int, int]:
        is_stream = self.train_dataset is not None and not has_length(self.train_dataset)
        if checkpoint is None or not is_stream or self.args.ignore_data_skip:
            return stock
        return resuming.position_in_stream(checkpoint, self.args.gradient_accumulation_steps)

    def _begin_epoch(self) -> bool:
        """The stock loop asks whether to stop only after a step."""
        self.take_up_unlogged()
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        return not self.control.should_training_stop

    def take_up_unlogged(self) -> None:
        """Have the next log entry cover the steps that the resumed checkpoint had not logged."""
        add_unlogged(self, self._unlogged.loss, self._unlogged.steps)
        self._unlogged = Unlogged()

    def _kept_columns(self, stock: list[str]) -> list[str]:
        return self.feed.kept_columns(stock)


def _counted(tokens: int) -> dict[str, Tensor]:
    """Return what the stock loop reads to count tokens and operations."""
    return {"input_ids": torch.empty(tokens, device="meta"), "attention_mask": torch.tensor(tokens)}
