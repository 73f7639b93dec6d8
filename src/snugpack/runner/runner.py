"""Run a step: plan it, put each pass to the model, and do it again in smaller passes if memory runs out."""

import gc
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from snugpack.attach.checkpointing import (
    checkpoint_functions,
    checkpointing,
    is_checkpointing,
    may_reenter,
    without_reentering,
)
from snugpack.attach.dropout import has_dropout
from snugpack.attach.hooks import without_gradient_hooks
from snugpack.attention.rule import Unpackable
from snugpack.errors import NothingToTrain, SnugpackError
from snugpack.layouts.kept import OpenPrefixes
from snugpack.losses.base import Outcome
from snugpack.notices import logger, say_once
from snugpack.plan.advice import BUDGET_ADVICE
from snugpack.plan.costs import default_budget
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.probe.keeping import SHARDED
from snugpack.runner.free_memory import failing_when_full
from snugpack.runner.memory import is_out_of_memory
from snugpack.runner.planner import Planner
from snugpack.runner.processes import Accelerated, OwnLoop, Processes
from snugpack.runner.remedies import remedies

Backward = Literal["no", "step", "trial"]
"""Whether passes go backward. The last backward of a step may synchronise processes and step their optimiser."""


@dataclass(frozen=True)
class StepResult:
    outcome: Outcome  # this process's share
    plan: StepPlan
    budget: int  # the one that turned out to fit


class Runner:
    """Owns the budget, the kept prefixes, retries and processes. It knows nothing of any trainer.

    Without an ``accelerator``, each process brings its own samples, and ``scale`` multiplies the gradient.
    """

    def __init__(
        self, model: nn.Module, planner: Planner, accelerator: Accelerator | None = None, *, scale: float = 1.0
    ) -> None:
        self.processes: Processes = OwnLoop(model, scale) if accelerator is None else Accelerated(model, accelerator)
        self.model, self.planner, self.loss = self.processes.model, planner, planner.loss
        self.budget = planner.packing.budget  # None: the size from which passes get no faster
        self.checkpointing: bool | None = None  # None leaves the model as the user set it
        self._unkept: str | None = None  # why no prefix may be kept, whatever the model allows
        self._prefixes = OpenPrefixes()

    def backward(self, samples: Sequence[Any], *, epoch: int = 0, micro_batch: int | None = None) -> StepResult:
        """Add the gradient of one step to the model's. All processes call this together."""
        result = self._run_step(self.training_step(samples, epoch, micro_batch), "step")
        if self.budget is not None:
            self.budget = result.budget
        return result

    @torch.no_grad()
    def evaluate(self, samples: Sequence[Any], budget: int | None = None) -> StepResult:
        """Compute the loss of this process's own samples."""
        return self._run_step(replace(self._step(samples, budget), training=False), "no")

    def outputs(self, samples: Sequence[Any]) -> list[Tensor]:
        """Return the loss's output for each path of this process's own samples, with its graph if there is one."""
        with without_reentering(self.model):
            step = self._step(samples)
            if torch.is_grad_enabled() and any(map(may_reenter, checkpoint_functions(self.model))):
                step = replace(step, unkept="reentrant checkpointing leaves keys without a graph")
            outcome = self._run_step(step, "no").outcome
        outputs = outcome.by_path(samples)
        if outcome.loss.requires_grad and self.processes.meet_in_backward:
            return [output + outcome.loss for output in outputs]  # a zero, which takes every pass backward
        return outputs

    def padded_output(self, plan: StepPlan) -> Any:
        """Return what a backbone's padded call returns, given its plan."""
        outcome = self.run(plan.passes)
        return plan.passes[0].layout.padded_output(plan.passes, outcome.returned)

    def trial(self, one_pass: Pass) -> None:
        """Run a pass forward and backward for its memory's sake. No weight, optimiser or loss scale moves."""
        with without_gradient_hooks(self.model):
            self.run([one_pass], "trial")

    # A step.

    def training_step(self, samples: Sequence[Any], epoch: int = 0, micro_batch: int | None = None) -> Step:
        processes = self.processes
        step = self._step(samples)
        return replace(step, epoch=epoch, micro_batch=micro_batch, process=processes.index, processes=processes.count)

    def _step(self, samples: Sequence[Any], budget: int | None = None) -> Step:
        return Step(
            samples=samples,
            budget=budget or self.budget or default_budget(self.processes.device.type, self.planner.largest(samples)),
            dropout=self.loss.allows_dropout and has_dropout(self.model),
            unkept=SHARDED if self.processes.sharded else self._unkept,
        )

    def fit_planner(self) -> None:
        """Have the planner look at the model, in the precision of a pass."""
        with self.processes.precision():
            try:
                return self.planner.fit(self.model)
            except torch.OutOfMemoryError:
                pass  # the failed call's tensors go only with the exception
            release_memory()
            self.planner.fit(self.model)

    def plan(self, step: Step) -> StepPlan:
        self.fit_planner()
        with self.processes.precision():  # pictures and padding are probed when they first come
            return self.planner.plan(step)

    def _run_step(self, step: Step, backward: Backward) -> StepResult:
        while True:
            plan = self.plan(step)
            may_be_empty = backward == "no" and not self.processes.meet_in_backward
            fillers = (
                [] if may_be_empty else [self.planner.filler() for _ in range(self.processes.fillers(plan.passes))]
            )
            with checkpointing(self.model, self._checkpointing_for(step)):
                outcome = self._attempt([*plan.passes, *fillers], backward)
            if outcome is None:
                release_memory()
            if backward == "step":  # also after a failure, since other processes may have begun
                self.processes.reduce()
            if not self._any_process(outcome is None, step):
                assert outcome is not None
                if plan.advice and step.training:
                    say_once(plan.advice, opening=BUDGET_ADVICE)
                return StepResult(outcome, plan, step.budget)
            if backward == "step":
                self.model.zero_grad()
            release_memory()
            step = self._with_less_memory(step, plan)

    def _attempt(self, passes: Sequence[Pass], backward: Backward) -> Outcome | None:
        """Return ``None`` if memory ran out, and the step can be done again."""
        has_callers_gradient = torch.is_grad_enabled() and not self.processes.owns_gradient
        can_repeat = not (has_callers_gradient or self.processes.sharded)
        try:
            with failing_when_full(self.processes.device) if can_repeat else nullcontext():
                return self.run(passes, backward)
        except Unpackable as reason:
            raise SnugpackError(
                f"These rows cannot be packed: {reason}. Use snugpack.packed with your trainer."
            ) from None
        except RuntimeError as error:
            if not is_out_of_memory(error) or has_callers_gradient:
                raise
            if self.processes.sharded:
                raise SnugpackError(
                    "Out of memory, and a sharded step cannot be done again. Resume with a lower packing.budget."
                ) from None
            return None

    def _with_less_memory(self, step: Step, plan: StepPlan) -> Step:
        """Return the step to try next. Smaller passes help only until the largest sample has one to itself."""
        largest = self.planner.largest(step.samples)
        if step.training and self._checkpointing_for(step) is False and step.budget <= max(1, largest):
            logger.warning("Out of memory. Doing the step again with gradient checkpointing.")
            self.checkpointing = True
            return step
        if step.budget <= largest and self._any_process(any(one.keeps for one in plan.passes), step):
            logger.warning("Out of memory. Doing the step again without keeping a prefix from pass to pass.")
            self._unkept = "memory ran out"
            return replace(step, unkept=self._unkept)
        if step.budget == 1:
            raise SnugpackError(f"Out of memory even with one sample in a pass. {self.remedies(largest)}")
        logger.warning(f"Out of memory. Doing the step again with packing.budget={step.budget // 2}.")
        return replace(step, budget=step.budget // 2)

    def remedies(self, largest: int) -> str:
        """Say what may help a sample of this size that does not fit even alone."""
        with checkpointing(self.model, self.checkpointing), self.processes.precision():
            half = torch.is_autocast_enabled(self.processes.device.type)
            return remedies(self.model, self.planner.unit, largest, half=half)

    def _any_process(self, holds: bool, step: Step) -> bool:
        """An evaluation batch is one process's own affair. A sharded process that fails has raised by now."""
        together = step.processes > 1 and not self.processes.sharded
        return bool(self.processes.largest(holds)) if together else holds

    def _checkpointing_for(self, step: Step) -> bool | None:
        """A sample over the budget, as a stream may bring, has not been shown to fit without the user's setting."""
        is_untried = self.checkpointing is False and self.planner.largest(step.samples) > step.budget
        return None if is_untried and is_checkpointing(self.model) else self.checkpointing

    # Its passes.

    def run(self, passes: Sequence[Pass], backward: Backward = "no") -> Outcome:
        """Run passes in their planned order, and add up their outcomes."""
        total = _Total()
        if backward != "no":
            self._run_level(self.model, deque(passes), 0, total, backward)
            if not total.went_backward:
                raise NothingToTrain(
                    "The loss has no gradient: no weight that it depends on requires one, or torch.no_grad() is on."
                )
            return total.outcome()

        def forward_only(model: nn.Module) -> tuple[Tensor, dict[int, Tensor]]:
            self._run_level(model, deque(passes), 0, total, backward)
            return total.sums["loss"], total.outputs

        total.sums["loss"], total.outputs = self.processes.as_one_call(forward_only)
        return total.outcome()

    def _run_level(
        self, model: nn.Module, waiting: deque[Pass], level: int, total: "_Total", backward: Backward
    ) -> None:
        """Run the passes that hang from one kept prefix. The planner limits how deep this goes."""
        loss, later = self.loss, self.loss.backward_later
        while waiting and waiting[0].level == level:
            one = waiting.popleft()
            ends_step = backward == "step" and not waiting and not level
            with (
                self.processes.around_pass(ends_step) if backward != "no" else nullcontext(),
                self._one_cast() if one.keeps else nullcontext(),
                self._prefixes.seen_by(one.layout, keeps=one.keeps, linked=later) as layout,
                loss.attached(model),
                layout.attached(model, one.batch, one.paths, backward_later=later),
            ):
                with self.processes.precision():
                    outcome = loss.compute(model, layout.inputs(model, one.batch, one.paths), one)
                total.add(outcome, keep_graph=later)
                if level and not outcome.loss.requires_grad:
                    torch.clear_autocast_cache()  # it may hold copies of weights that were cast without a graph
                self._run_level(model, waiting, level + 1, total, backward)
                if backward != "no" and outcome.loss.requires_grad:
                    self.processes.backward(outcome.loss, backward == "step" and not waiting and not level)
                    total.went_backward = True
            del outcome  # or its graph would last through the next pass

    def _one_cast(self) -> AbstractContextManager[object]:
        """Autocast's copies of the weights last to the end of its outermost block, and a kept graph holds its own.

        So passes inside this share one set. Checkpointed layers hold none, and are left to cast again.
        """
        if checkpoint_functions(self.model):
            return nullcontext()
        kind = self.processes.device.type
        return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


class _Total:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {"loss": torch.zeros(())}
        self.outputs: dict[int, Tensor] = {}
        self.returned: list[Any] = []
        self.went_backward = False

    def add(self, outcome: Outcome, *, keep_graph: bool) -> None:
        for name, value in {"loss": outcome.loss, **outcome.metrics}.items():
            self.sums[name] = self.sums.get(name, 0) + (value if keep_graph else value.detach()).float()
        for number, part in outcome.outputs.items():
            self.outputs[number] = torch.cat([self.outputs[number], part]) if number in self.outputs else part
        self.returned += outcome.returned

    def outcome(self) -> Outcome:
        metrics = {name: value for name, value in self.sums.items() if name != "loss"}
        return Outcome(self.sums["loss"], metrics, self.outputs, self.returned)


def release_memory() -> None:
    gc.collect()
    clear_device_cache()
