"""The ``transformers.Trainer`` subclass."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader

from snugpack.attach.cpu.products import CHOICES
from snugpack.notices import say_once
from snugpack.objective import BudgetBounds, Objective, TokenObjective
from snugpack.plan.deal import compile_dealing
from snugpack.plan.planner import Step, StepPlan
from snugpack.settings.packing import Packing
from snugpack.trainer import compatibility
from snugpack.trainer.advice import advice_on
from snugpack.trainer.checkpoint import read_note
from snugpack.trainer.engine import Engine
from snugpack.trainer.evaluation import Evaluating
from snugpack.trainer.feed import carry_rows
from snugpack.trainer.host_memory import Heap, keep_few_kernels
from snugpack.trainer.order import order_seed, scheduled_loader, step_size
from snugpack.trainer.recomputation import choose_budget
from snugpack.trainer.resuming import Resuming
from snugpack.trainer.tally import Tally

_STEP = "snugpack_step"
_COUNTS = ("real", "computed", "padded")


class Trainer(Evaluating, Resuming):
    """``transformers.Trainer`` with the same steps, losses and gradients, computed in fewer tokens.

    It takes the stock arguments and ``packing``. Rows hold ``input_ids`` and, optionally, ``labels``; they need no
    collator. ``budget`` holds the budget in use once training has begun. A run whose loss needs padded micro-batches,
    such as your own ``compute_loss``, keeps those and goes through ``snugpack.packed``.
    """

    def __init__(
        self, *args: Any, packing: Packing | None = None, _objective: Objective | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, packing=packing, objective=_objective, **kwargs)
        if not self._prepares_data and (args[2] if len(args) > 2 else kwargs.get("data_collator")) is None:
            plain = not compatibility.overrides(self, "compute_loss", self._reproduced)
            self._feed.set_collator(
                carry_rows if _objective else self._feed.padder(known_loss=self._knows_loss, add_labels=plain)
            )
        self.accelerator.dataloader_config.dispatch_batches = False  # each process reads a stream for itself
        self._bounds: BudgetBounds | None = None
        self._step_loss: Tensor | float = 0.0
        self._clock = 0.0  # when the work in the tally began
        self._step_metrics, self._work = Tally(), Tally()
        self._heap = Heap()
        if self.args.device.type == "cpu" and isinstance(self._objective, TokenObjective):
            keep_few_kernels()  # a UNet has hundreds of shapes, and they do come again
        self._advice: list[str] = []  # said once the probe has shown that the model can share prefixes
        self._check_options()
        if self.args.n_gpu > 1:
            say_once(f"Training on one of {self.args.n_gpu} GPUs, with steps of the same size. Use torchrun for all.")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self.budget, self._checkpointing, self._clock = self.packing.budget, None, 0.0
        if checkpoint := self._whole_checkpoint(resume_from_checkpoint):
            note = read_note(Path(checkpoint))
            CHOICES.update(note.get("onednn", {}))
            if self.budget is None:  # the same passes draw the same dropout
                self.budget, self._checkpointing = note.get("budget"), note.get("checkpointing")
        self._take_up_order(checkpoint)
        with self._running(), self._heap.kept(self.args.device.type):
            if self.train_dataset is not None and self._savings is None:
                self._bounds = self._measure(self.train_dataset)
                self._advice = advice_on(self.train_dataset, self._objective, self.args)
                if self.args.eval_strategy != "no" and self.packing.budget is not None:
                    sets = self.eval_dataset
                    for dataset in sets.values() if isinstance(sets, dict) else [sets]:
                        self._measure(dataset)
                if self.args.world_size > 1 and isinstance(self._objective, TokenObjective):
                    compile_dealing()
            return super().train(checkpoint, *args, **kwargs)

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
        self._step_loss = 0.0
        self._heap.level()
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
        self._step_loss = self._step_loss + loss
        self._work.add(**{name: getattr(self._savings, name) - getattr(before, name) for name in _COUNTS})
        return loss

    def _packed_step(self, engine: Engine, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            engine.release()
        step = Step(
            samples=inputs.pop(_STEP),
            budget=self.budget or 0,
            epoch=self._epoch(),
            process=self.args.process_index,
            processes=self.args.world_size,
            micro_batch=self.args.train_batch_size,
        )
        if self.budget is None:
            assert self._bounds is not None
            budget, self._checkpointing = choose_budget(engine, self._bounds, self.optimizer, step)
            step, self._clock = replace(step, budget=budget), time.perf_counter()
        if isinstance(own := self._objective, TokenObjective) and (own.layout.packs or own.packing.mode == "off"):
            while self._advice:
                say_once(self._advice.pop(0))
        engine.checkpointing = self._checkpointing
        outcome, plan, self.budget = engine.run_step(step)
        self._checkpointing = engine.checkpointing
        self._step_metrics.add(steps=1 / step.processes, **outcome.metrics)
        self._step_loss = outcome.loss
        self._count(step, plan)
        self._step_metrics.add(**_source_counts(step))
        inputs.update(_counted(plan.real))
        return outcome.loss.to(self.args.device) * step.processes  # the stock loop logs the mean over processes

    def _count(self, step: Step, plan: StepPlan) -> None:
        self._work.add(**{name: getattr(plan, name) or 0 for name in _COUNTS})

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and (work := self._work.take()):
            logs.update(self._step_metrics.take_means())
            now = time.perf_counter()
            logs[f"real_{self._objective.unit}_per_second"] = work["real"] / (now - self._clock)
            if work["padded"]:
                logs["work_saved"] = 1 - work["computed"] / work["padded"]
            self._clock = now
        super().log(logs, *args, **kwargs)

    def _epoch(self) -> int:
        return int(self.state.epoch or 0)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = self._feed.kept_columns(self._signature_columns)


def _counted(tokens: int) -> dict[str, Tensor]:
    """What the stock loop reads to count tokens and operations."""
    return {"input_ids": torch.empty(tokens, device="meta"), "attention_mask": torch.tensor(tokens)}


def _source_counts(step: Step) -> Counter[str]:
    """This process's share of the step's samples and tokens from each named source."""
    counts: Counter[str] = Counter()
    for sample in step.samples[step.process :: step.processes]:
        if name := getattr(sample, "extras", {}).get("source"):
            counts.update({f"{name}_samples": 1, f"{name}_tokens": sum(map(len, sample.paths))})
    return counts
