"""What ``plan`` predicts of a run's speed on a card."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from snugpack.plan.costs import default_budget
from snugpack.plan.gain import Prices, batch_cost, peer_cost
from snugpack.plan.planner import Step
from snugpack.plan.sample import Sample
from snugpack.runner import TokenPlanner


def predicted_gain(
    steps: Iterable[Sequence[Sample]], planner: TokenPlanner, prices: Prices, micro_batch: int | None = None
) -> float:
    """Return the peer's multiplications over ours. Passes are planned for a card, wherever ``planner`` plans for."""
    on_card, theirs, ours = TokenPlanner(planner.loss, planner.packing.on_one_process()), 0.0, 0.0
    on_card.foresee(replace(planner.layout, device="cuda"), planner.keeping)
    for step in steps:
        budget = on_card.packing.budget or default_budget("cuda", on_card.largest(step))
        drawn = planner.loss.samples(step, epoch=0, training=True)
        theirs += peer_cost((path for sample in drawn for path in sample.paths), prices)
        plan = on_card.plan(Step(samples=step, budget=budget, micro_batch=micro_batch))
        ours += sum(batch_cost(one.batch, prices) for one in plan.passes)
    return theirs / ours if ours else 1.0
