"""The denoising loss of a superbatch."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.data.images.pixels import Frame
from snugpack.devices import to_device
from snugpack.diffusion.captions import varied
from snugpack.diffusion.examples import Example, Examples
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.prompts import Ids, Prompts
from snugpack.losses.base import Outcome
from snugpack.objective import BudgetBounds, Schedule
from snugpack.plan.planner import Step, StepPlan
from snugpack.plan.superbatches import Leftovers, split_evenly, superbatches
from snugpack.settings.diffusion import Diffusion


@dataclass(frozen=True, kw_only=True)
class ImagePass:
    """Images of one size."""

    examples: Sequence[Example]
    epoch: int | None  # None in evaluation, whose noise never changes
    share: float  # of each image in the loss that is logged: the mean over the step
    weight: float  # of each image in the gradient: the same in every step, even a short one


class DiffusionObjective:
    """Every image's loss is its own mean squared error, so a large image weighs no more than a small one.

    Evaluation measures that error plainly: captions as they are written, ordinary noise, and no weights.
    """

    unit = "pixels"

    def __init__(
        self,
        train: Examples,
        latents: Latents,
        scheduler: Any,
        *,
        step_size: int,
        seed: int,
        cpu_budget: int,
        leftovers: Leftovers = "mix",
        one_at_a_time: bool = False,
        settings: Diffusion | None = None,
        prompts: Prompts | None = None,
    ) -> None:
        self._settings, self._prompts = settings or Diffusion(), prompts
        self._latents, self._seed, self._leftovers, self._one_at_a_time = latents, seed, leftovers, one_at_a_time
        self._signal: Tensor = scheduler.alphas_cumprod
        self._velocity = scheduler.config.prediction_type == "v_prediction"
        self._full = step_size if leftovers == "resample" else min(step_size, len(train))
        self._cpu_budget = cpu_budget
        self._extremes = min(train, key=_pixels), max(train, key=_pixels)
        self._device = torch.device("cpu")

    def collate(self, rows: list[Example]) -> list[Example]:
        return rows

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

    def prepare(self, model: nn.Module) -> None:
        self._device = next(model.parameters()).device

    def bounds(self, dataset: Examples, device: str) -> BudgetBounds:
        largest = max(dataset, key=_pixels)
        ceiling = largest.pixels * self._full
        if device == "cpu":
            ceiling = min(ceiling, max(largest.pixels, self._cpu_budget))
        return BudgetBounds(largest=largest.pixels, where=str(largest.photo.path), ceiling=ceiling)

    def plan(self, step: Step) -> StepPlan:
        mine = _deal(step.samples, step.process, step.processes)
        share = 1 / len(step.samples)
        weight = 1 / self._full if step.training else share
        passes = [
            ImagePass(examples=part, epoch=step.epoch if step.training else None, share=share, weight=weight)
            for (width, height), bucket in groupby(mine, key=lambda example: example.size)
            for part in split_evenly([*bucket], 1 if self._one_at_a_time else max(1, step.budget // (width * height)))
        ]
        pixels = sum(map(_pixels, mine))
        return StepPlan(passes=passes, real=pixels, computed=pixels)

    def filler(self, size: int, largest: int) -> ImagePass:
        smallest, biggest = self._extremes
        example = biggest if largest >= biggest.pixels else smallest
        return ImagePass(examples=[example] * max(1, round(size / example.pixels)), epoch=None, share=0.0, weight=0.0)

    def kept_bytes(self, largest: int) -> int:
        return 0

    def attached(self, model: nn.Module, one_pass: ImagePass) -> AbstractContextManager[object]:
        return nullcontext()

    def run(self, model: nn.Module, one_pass: ImagePass) -> Outcome:
        examples, on_device = one_pass.examples, partial(to_device, device=self._device, pin=True)
        drawn = [self.noised(example, one_pass.epoch) for example in examples]
        noisy, timesteps, target = (torch.stack(parts) for parts in zip(*drawn, strict=True))
        ids = torch.tensor([self._caption(example, one_pass.epoch) for example in examples], dtype=torch.long)
        frames = torch.stack([describe(example.photo.frame) for example in examples])
        guess = model(*map(on_device, (noisy, timesteps, ids, frames)))
        errors = (guess.float() - on_device(target)).square().mean((1, 2, 3))
        if one_pass.epoch is not None:
            errors = errors * on_device(self._weights(examples, timesteps))
        total = errors.sum()
        return Outcome(total.detach() * one_pass.share + (total - total.detach()) * one_pass.weight)

    def noised(self, example: Example, epoch: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """The UNet's input, timestep and target. Drawn on the CPU, so that every device and batch size agrees."""
        key = self._key(example, epoch)
        generator = torch.Generator().manual_seed(int.from_bytes(sha256(key.encode()).digest()[:7]))
        timestep = torch.randint(len(self._signal), (), generator=generator)
        clean = self._latents.draw(example.photo, generator)
        noise = torch.randn(clean.shape, generator=generator)
        if self._settings.noise_offset and epoch is not None:
            noise += self._settings.noise_offset * torch.randn((len(clean), 1, 1), generator=generator)
        kept, lost = self._signal[timestep].sqrt(), (1 - self._signal[timestep]).sqrt()
        return kept * clean + lost * noise, timestep, kept * noise - lost * clean if self._velocity else noise

    def _key(self, example: Example, epoch: int | None) -> str:
        """All that a sample's random draws depend on."""
        return f"{self._seed} {epoch} {example.photo.digest} {example.photo.copy} {example.draw}"

    def _caption(self, example: Example, epoch: int | None) -> Ids:
        if epoch is None or self._prompts is None:
            return example.ids
        return varied(example, self._key(example, epoch), self._settings, self._prompts)

    def _weights(self, examples: Sequence[Example], timesteps: Tensor) -> Tensor:
        """Prior preservation, and min-SNR (Hang et al., 2023), which caps the weight of nearly clean inputs."""
        weights = torch.tensor([self._settings.prior_loss_weight if example.prior else 1.0 for example in examples])
        if (gamma := self._settings.min_snr_gamma) is None:
            return weights
        snr = self._signal[timesteps] / (1 - self._signal[timesteps])
        return weights * (snr.clamp(max=gamma) / (snr + 1) if self._velocity else (gamma / snr).clamp(max=1))


def describe(frame: Frame) -> Tensor:
    """What SDXL is told of an image: its source size, the corner of its crop and its size, each height first."""
    return torch.tensor([*frame.source[::-1], *frame.corner[::-1], *frame.size[::-1]], dtype=torch.float32)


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
