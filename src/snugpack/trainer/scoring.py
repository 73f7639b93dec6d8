"""A loss's outputs for many rows, outside the training loop."""

from collections.abc import Iterator, Sequence
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn

from snugpack.objective import TokenObjective
from snugpack.plan.planner import Step
from snugpack.trainer.engine import Engine
from snugpack.trainer.loop import Trainer

_CHUNK = 64  # rows that each process scores between two meetings


def score_rows(
    trainer: Trainer, objective: TokenObjective, rows: Any, indices: Sequence[int], model: nn.Module | None = None
) -> Iterator[tuple[int, list[Tensor]]]:
    """Each row's index, and the outputs of its paths on the CPU. All processes call this together, and get them all."""
    args = trainer.args
    engine = Engine(trainer.model_wrapped if model is None else model, objective, trainer.accelerator)
    budget = trainer.budget or objective.bounds(rows, args.device.type).ceiling
    for start in range(0, len(indices), _CHUNK * args.world_size):
        own = indices[start : start + _CHUNK * args.world_size][args.process_index :: args.world_size]
        samples = objective.collate([rows[index] for index in own])
        outcome, _, budget = engine.run_step(Step(samples=samples, budget=budget, training=False))
        outputs = iter(output.cpu() for _, output in sorted(outcome.outputs.items()))
        yield from gather_object(
            [(index, [next(outputs) for _ in sample.paths]) for index, sample in zip(own, samples, strict=True)]
        )
