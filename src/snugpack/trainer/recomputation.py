"""Choose the budget and gradient checkpointing together: a second forward has to pay for itself in larger passes."""

from dataclasses import replace
from typing import Any

from snugpack.attach.checkpointing import can_checkpoint, checkpointing, is_checkpointing
from snugpack.attach.trial import untraced
from snugpack.errors import SnugpackError
from snugpack.notices import logger, say_once
from snugpack.objective import BudgetBounds
from snugpack.plan.planner import Step
from snugpack.trainer.budget import fitting_budget, has_peak_counter
from snugpack.trainer.engine import Engine
from snugpack.trainer.remedies import remedies

_RECOMPUTED = 4 / 3  # backward costs two forwards, so a second forward adds a third
# In tokens: what one more pass costs, mostly for going over the weights and their gradients.
_PASS_COST = {"cpu": 64, "other": 256}


def choose_budget(engine: Engine, bounds: BudgetBounds, optimiser: Any, step: Step) -> tuple[int, bool | None]:
    """The budget, and whether to checkpoint; ``None`` leaves that as the user set it. ``step`` stands for the run's.

    All processes call this together, and get the same answer. The model is as before afterwards.
    """
    model, unit = engine.model, engine.objective.unit

    def fitting(on: bool | None) -> int:
        with checkpointing(model, on):
            return fitting_budget(engine, bounds, optimiser)

    # A sharded process must not run out of memory in a trial, which it might without the user's checkpointing.
    on, reason = None if engine.sharded or not can_checkpoint(model) else False, "smaller passes cost less"
    budget = fitting(on)
    if budget >= bounds.ceiling:
        reason = "the largest useful pass fits without it"
    elif on is not None and (larger := fitting(True)) > budget:
        # Where memory is worked out rather than tried, the least budget is one with nothing to spare.
        if budget < bounds.largest + (not has_peak_counter(engine.accelerator.device)):
            budget, on, reason = larger, True, f"{bounds.where} needs it to fit"
        elif _RECOMPUTED * _cost(engine, replace(step, budget=larger)) < _cost(engine, replace(step, budget=budget)):
            budget, on, reason = larger, True, "the larger passes that it allows cost less"
    if not budget:
        with checkpointing(model, None if on is None else True):
            helps = remedies(model, unit, engine.accelerator.mixed_precision, bounds.largest)
        raise SnugpackError(
            f"{bounds.where}: {bounds.largest:,} {unit} do not fit in memory, even alone in a pass. {helps}"
        )
    chosen = f"Chose packing.budget={budget}"
    if on is not None:
        chosen += f", {'with' if on else 'without'} gradient checkpointing"
    if on in (None, is_checkpointing(model)):
        logger.info(f"{chosen}.")
    else:
        say_once(f"{chosen}, since {reason}. The result is the same. With a given budget your own setting holds.")
    return budget, on


def _cost(engine: Engine, step: Step) -> int:
    """What the busiest process computes."""
    device = engine.accelerator.device
    with untraced(engine.model, device):
        plan = engine.objective.plan(step)
    return engine.max_over_processes(
        plan.computed + _PASS_COST.get(device.type, _PASS_COST["other"]) * len(plan.passes)
    )
