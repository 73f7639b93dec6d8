"""Run a step: plan it, put each pass to the model, and do it again in smaller passes if memory runs out."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from snugpack.attention.group import sequence_group
from snugpack.attention.rule import Unpackable
from snugpack.errors import NothingToTrain, SnugpackError
from snugpack.layouts.base import Layout
from snugpack.layouts.kept import OpenPrefixes
from snugpack.losses.base import Outcome
from snugpack.notices import logger, say_once
from snugpack.plan.advice import BUDGET_ADVICE
from snugpack.plan.costs import default_budget
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.probe.keeping import SHARDED
from snugpack.runner.free_memory import failing_when_full
from snugpack.runner.lockstep import Lockstep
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
        spread = planner.packing.sequence_parallel
        if accelerator is None:
            planner.packing.refuse_splitting()
        self.processes: Processes = (
            OwnLoop(model, scale)
            if accelerator is None
            else Accelerated(model, accelerator, sequence_group(spread) if spread > 1 else None)
        )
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
        """Compute the loss of this process's own samples. A group computes each member's in turn."""
        step, group = replace(self._step(samples, budget), training=False), self.processes.group
        if group is None:
            return self._run_step(step, "no")
        results = [self._run_step(one, "no") for one in group.gathered(step)]
        shares = [{"loss": one.outcome.loss, **one.outcome.metrics} for one in results]
        everyones = group.gathered([{name: float(value) for name, value in share.items()} for share in shares])
        total, own = _Total(), results[group.member]
        for figures in (theirs[group.member] for theirs in everyones):
            tensors = {name: torch.tensor(value, device=self.processes.device) for name, value in figures.items()}
            total.add(Outcome(tensors.pop("loss"), tensors), keep_graph=False)
        return replace(own, outcome=replace(total.outcome(), outputs=own.outcome.outputs))

    def outputs(self, samples: Sequence[Any]) -> list[Tensor]:
        """Return the loss's output for each path of this process's own samples, with its graph if there is one."""
        with without_reentering(self.model):
            step = self._step(samples)
            if torch.is_grad_enabled() and any(map(may_reenter, checkpoint_functions(self.model))):
                step = replace(step, unkept="reentrant checkpointing leaves keys without a graph")
            if torch.is_grad_enabled() and self.processes.sharded:  # one backward goes through all passes
                step = replace(step, unkept=SHARDED)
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
            unkept=self._unkept,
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
            count = 0 if may_be_empty else self.processes.fillers(plan.passes, go_backward=backward != "no")
            fillers = [self.planner.filler() for _ in range(count)]
            with checkpointing(self.model, self._checkpointing_for(step)), self.processes.own_draws(step.dropout):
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
        can_repeat = not (has_callers_gradient or self.processes.meet_in_passes)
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
            if self.processes.meet_in_passes:
                raise SnugpackError(
                    "Out of memory, and a step that is sharded or shared among processes cannot be done again. "
                    "Resume with a lower packing.budget, or a higher packing.sequence_parallel."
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
            return remedies(self.model, self.planner.unit, largest, half=half, can_split=self.loss.can_split)

    def _any_process(self, holds: bool, step: Step) -> bool:
        """An evaluation batch is one process's own affair. One that fails where others wait has raised by now."""
        together = step.processes > 1 and not self.processes.meet_in_passes
        return bool(self.processes.largest(holds)) if together else holds

    def _checkpointing_for(self, step: Step) -> bool | None:
        """A sample over the budget, as a stream may bring, has not been shown to fit without the user's setting."""
        is_untried = self.checkpointing is False and self.planner.largest(step.samples) > step.budget
        return None if is_untried and is_checkpointing(self.model) else self.checkpointing

    # Its passes.

    def run(self, passes: Sequence[Pass], backward: Backward = "no") -> Outcome:
        """Run passes in their planned order, and add up their outcomes."""
        total = _Total()
        lockstep = Lockstep(passes if backward == "step" and self.processes.sharded else (), self._filler_forward)
        if backward != "no":
            self._run_level(self.model, deque(passes), 0, total, backward, lockstep)
            lockstep.catch_up()
            if not total.went_backward:
                raise NothingToTrain(
                    "The loss has no gradient: no weight that it depends on requires one, or torch.no_grad() is on."
                )
            return total.outcome()

        def forward_only(model: nn.Module) -> tuple[Tensor, dict[int, Tensor]]:
            self._run_level(model, deque(passes), 0, total, backward, lockstep)
            return total.sums["loss"], total.outputs

        total.sums["loss"], total.outputs = self.processes.as_one_call(forward_only)
        return total.outcome()

    def _run_level(
        self,
        model: nn.Module,
        waiting: deque[Pass],
        level: int,
        total: "_Total",
        backward: Backward,
        lockstep: Lockstep,
    ) -> None:
        """Run the passes that hang from one kept prefix. The planner limits how deep this goes."""
        later = self.loss.backward_later
        while waiting and waiting[0].level == level:
            one = waiting.popleft()
            ends_step = backward == "step" and not waiting and not level
            with (
                self.processes.around_pass(ends_step) if backward != "no" else nullcontext(),
                self._one_cast() if one.keeps else nullcontext(),
                self._prefixes.seen_by(one.layout, keeps=one.keeps, linked=later) as layout,
                self._attached(model, layout, one),
            ):
                outcome = self._forward(model, layout, one)
                total.add(outcome, keep_graph=later)
                if level and not outcome.loss.requires_grad:
                    torch.clear_autocast_cache()  # it may hold copies of weights that were cast without a graph
                self._run_level(model, waiting, level + 1, total, backward, lockstep)
                if backward != "no" and outcome.loss.requires_grad:
                    lockstep.catch_up()
                    is_last = not (waiting or level or lockstep.has_tail)
                    self.processes.backward(outcome.loss, backward == "step" and is_last)
                    total.went_backward = True
            del outcome  # or its graph would last through the next pass

    @contextmanager
    def _attached(self, model: nn.Module, layout: Layout, one: Pass) -> Iterator[None]:
        later = self.loss.backward_later
        with self.loss.attached(model), layout.attached(model, one.batch, one.paths, backward_later=later):
            yield

    def _forward(self, model: nn.Module, layout: Layout, one: Pass) -> Outcome:
        """Return this process's share of the pass. A group's outcome is the mean of its members'."""
        with self.processes.precision():
            outcome = self.loss.compute(model, layout.inputs(model, one.batch, one.paths), one)
        group = self.processes.group
        if group is None:
            return outcome
        metrics = {name: value / group.size for name, value in outcome.metrics.items()}
        return replace(outcome, loss=outcome.loss / group.size, metrics=metrics)

    def _filler_forward(self) -> Callable[[bool], None]:
        one = replace(self.planner.filler(), keeps=True)  # as a kept prefix does, it goes backward after others
        with self._attached(self.model, one.layout, one):
            loss = 0 * self._forward(self.model, one.layout, one).loss

        def backward(ends_step: bool) -> None:
            with self._attached(self.model, one.layout, one):
                self.processes.backward(loss, ends_step)

        return backward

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
