"""Choose the budget and gradient checkpointing together: a second forward has to pay for itself in larger passes."""

from dataclasses import replace
from typing import Any

from snugpack.attach.checkpointing import can_checkpoint, checkpointing, is_checkpointing
from snugpack.attach.trial import untraced
from snugpack.errors import SnugpackError
from snugpack.notices import logger, say_once
from snugpack.plan.costs import pass_cost
from snugpack.plan.planner import Step
from snugpack.runner.budget import fitting_budget, has_peak_counter
from snugpack.runner.planner import BudgetBounds
from snugpack.runner.runner import Runner

_RECOMPUTED = 4 / 3  # backward costs two forwards, so a second forward adds a third


def choose_budget(runner: Runner, bounds: BudgetBounds, optimiser: Any, step: Step) -> None:
    """Set the runner's budget and whether it checkpoints. ``step`` stands for the run's steps.

    All processes call this together, and get the same answer. The model is as before afterwards.
    """
    model, processes = runner.model, runner.processes
    runner.fit_planner()

    def fitting(on: bool | None) -> int:
        with checkpointing(model, on):
            return fitting_budget(runner, bounds, optimiser)

    # A process that others wait for must not run out of memory in a trial, as it might without checkpointing.
    may_choose = can_checkpoint(model) and not processes.meet_in_passes
    on = False if may_choose else None
    budget, reason = fitting(on), "smaller passes cost less"
    if budget >= bounds.ceiling:
        reason = "the largest useful pass fits without it"
    elif may_choose:
        larger = fitting(True)
        # Where memory is worked out rather than tried, the least budget is one with nothing to spare.
        least = bounds.largest if has_peak_counter(processes.device) else bounds.largest + 1
        if larger > budget and budget < least:
            budget, on, reason = larger, True, f"{bounds.where} needs it to fit"
        elif larger > budget > 0 and _RECOMPUTED * _cost(runner, step, larger) < _cost(runner, step, budget):
            budget, on, reason = larger, True, "the larger passes that it allows cost less"
    if not budget:
        runner.checkpointing = True if may_choose else None  # which has been tried, and so is no remedy
        raise SnugpackError(
            f"{bounds.where}: {bounds.largest:,} {runner.planner.unit} do not fit in memory, even alone in a pass. "
            f"{runner.remedies(bounds.largest)}"
        )
    runner.budget, runner.checkpointing = budget, on
    chosen = f"Chose packing.budget={budget}"
    if on is not None:
        chosen += f", {'with' if on else 'without'} gradient checkpointing"
    if on in (None, is_checkpointing(model)):
        logger.debug(f"{chosen}.")
    else:
        say_once(f"{chosen}, since {reason}. The result is the same. With a given budget your own setting holds.")


def _cost(runner: Runner, step: Step, budget: int) -> int:
    """Return what the busiest process computes under this budget."""
    device = runner.processes.device
    with untraced(runner.model, device):
        plan = runner.plan(replace(step, budget=budget))
    return runner.processes.largest(plan.computed + pass_cost(device.type) * len(plan.passes))
