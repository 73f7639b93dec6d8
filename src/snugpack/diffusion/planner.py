"""A superbatch into passes, each of images of one size."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

import numpy as np
from torch import nn

from snugpack.diffusion.examples import Example, Examples
from snugpack.diffusion.loss import Denoising, ImageBatch
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.plan.superbatches import Leftovers, split_evenly, superbatches
from snugpack.runner import BudgetBounds, Planner, Schedule
from snugpack.settings.packing import Packing


class ImagePlanner(Planner):
    """``step_size`` is the images of a full step. From ``cpu_budget`` on, a CPU's passes get no faster."""

    unit = "pixels"

    def __init__(
        self,
        loss: Denoising,
        packing: Packing,
        train: Examples,
        *,
        step_size: int,
        cpu_budget: int,
        leftovers: Leftovers = "mix",
    ) -> None:
        super().__init__(loss, packing)
        self._leftovers, self._cpu_budget = leftovers, cpu_budget
        self._full = step_size if leftovers == "resample" else min(step_size, len(train))
        self._extremes = min(train, key=_pixels), max(train, key=_pixels)

    def schedule(self, dataset: Examples, size: int, seed: int) -> Schedule:
        sizes = [example.size for example in dataset]

        def steps(epoch: int) -> list[list[int]]:
            draws: Counter[int] = Counter()

            def row(index: int) -> int:
                draws[index] += 1
                return index + len(sizes) * (draws[index] - 1)

            planned = superbatches(sizes, size, seed=seed, epoch=epoch, leftovers=self._leftovers)
            return [[row(index) for one in step for index in one] for step in planned]

        return steps

    def fit(self, model: nn.Module) -> None:
        """Any UNet takes a batch of one size as it is, so there is nothing to probe."""

    def largest(self, samples: Sequence[Example]) -> int:
        return max(map(_pixels, samples), default=0)

    def plan(self, step: Step) -> StepPlan:
        mine = _deal(step.samples, step.process, step.processes)
        share = 1 / len(step.samples)
        epoch, weight = (step.epoch, 1 / self._full) if step.training else (None, share)
        passes = []
        for (width, height), bucket in groupby(mine, key=lambda example: example.size):
            most = 1 if self.packing.mode == "off" else max(1, step.budget // (width * height))
            for part in split_evenly(list(bucket), most):
                passes.append(_as_pass(ImageBatch(examples=part, epoch=epoch, share=share, weight=weight)))
        pixels = sum(map(_pixels, mine))
        return StepPlan(passes=passes, real=pixels, computed=pixels)

    def filler(self, size: int = 1, largest: int = 1) -> Pass:
        smallest, biggest = self._extremes
        example = biggest if largest >= biggest.pixels else smallest
        examples = [example] * max(1, round(size / example.pixels))
        return _as_pass(ImageBatch(examples=examples, epoch=None, share=0.0, weight=0.0))

    def _measure(self, dataset: Examples, device: str) -> BudgetBounds:
        largest = max(dataset, key=_pixels)
        ceiling = largest.pixels * self._full
        if device == "cpu":
            ceiling = min(ceiling, max(largest.pixels, self._cpu_budget))
        return BudgetBounds(largest=largest.pixels, where=str(largest.photo.path), ceiling=ceiling)


class _Stacked:
    """The layout of a bucket: the model is left as it is, and the loss stacks the images as it adds their noise."""

    def inputs(self, model: nn.Module, batch: ImageBatch, paths: Any) -> dict[str, Any]:
        return {"images": batch}

    def attached(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        return nullcontext()


def _as_pass(batch: Any) -> Pass:
    return Pass(layout=_Stacked(), batch=batch, paths=(), weights=np.zeros(0))


def _pixels(example: Example) -> int:
    return example.pixels


def _deal(examples: Sequence[Example], process: int, processes: int) -> list[Example]:
    """Line the step up by bucket and cut it into equal areas, so that each cut splits one bucket at most."""
    total, before, mine = sum(map(_pixels, examples)), 0, []
    for example in sorted(examples, key=lambda example: example.size):
        if (2 * before + example.pixels) * processes // (2 * total) == process:
            mine.append(example)
        before += example.pixels
    return mine
