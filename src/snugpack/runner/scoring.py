"""A loss's outputs for many rows, outside the training loop."""

from collections.abc import Iterator, Sequence
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor

from snugpack.runner.runner import Runner

_CHUNK = 256  # rows that a process plans together, between two meetings with the others


def score_rows(runner: Runner, rows: Any, indices: Sequence[int]) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield each sample's row, and its paths' outputs on the CPU. All processes call this together, and get all."""
    planner, processes = runner.planner, runner.processes
    budget = runner.budget or planner.bounds(rows, processes.device.type).ceiling
    for start in range(0, len(indices), _CHUNK * processes.count):
        own = indices[start : start + _CHUNK * processes.count][processes.index :: processes.count]
        numbered = [(index, sample) for index in own for sample in planner.parse([rows[index]])]
        samples = [sample for _, sample in numbered]
        result = runner.evaluate(samples, budget)
        budget, outputs = result.budget, iter(result.outcome.by_path(samples))
        scored = [(index, [next(outputs).detach().cpu() for _ in sample.paths]) for index, sample in numbered]
        yield from sorted(gather_object(scored), key=lambda pair: pair[0]) if processes.count > 1 else scored
