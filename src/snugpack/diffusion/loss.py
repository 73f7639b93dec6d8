"""The denoising loss of a superbatch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.devices import to_device
from snugpack.diffusion.captions import varied
from snugpack.diffusion.examples import Example
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.prompts import Ids, Prompts
from snugpack.losses.base import Loss, Outcome
from snugpack.plan.planner import Pass
from snugpack.settings.diffusion import Diffusion
from snugpack.vision.pixels import Frame


@dataclass(frozen=True, kw_only=True)
class ImageBatch:
    """Images of one size."""

    examples: Sequence[Example]
    epoch: int | None  # None in evaluation, whose noise never changes
    share: float  # of each image in the loss that is logged: the mean over the step
    weight: float  # of each image in the gradient: the same in every step, even a short one


class Denoising(Loss):
    """Every image's loss is its own mean squared error, so a large image weighs no more than a small one.

    Evaluation measures that error plainly: captions as they are written, ordinary noise, and no weights.
    """

    can_split = False

    def __init__(
        self,
        latents: Latents,
        scheduler: Any,
        *,
        seed: int,
        settings: Diffusion | None = None,
        prompts: Prompts | None = None,
    ) -> None:
        self._latents, self._seed, self._settings, self._prompts = latents, seed, settings or Diffusion(), prompts
        self._signal: Tensor = scheduler.alphas_cumprod
        self._velocity = scheduler.config.prediction_type == "v_prediction"

    def parse(self, row: Example, parser: Any) -> list[Example]:
        return [row]

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        return nullcontext()

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        batch: ImageBatch = inputs["images"]
        examples, on_device = batch.examples, partial(to_device, device=next(model.parameters()).device, pin=True)
        drawn = [self.noised(example, batch.epoch) for example in examples]
        noisy, timesteps, target = (torch.stack(parts) for parts in zip(*drawn, strict=True))
        ids = torch.tensor([self._caption(example, batch.epoch) for example in examples], dtype=torch.long)
        frames = torch.stack([describe(example.photo.frame) for example in examples])
        guess = model(*map(on_device, (noisy, timesteps, ids, frames)))
        errors = (guess.float() - on_device(target)).square().mean((1, 2, 3))
        if batch.epoch is not None:
            errors = errors * on_device(self._weights(examples, timesteps))
        total = errors.sum()
        return Outcome(total.detach() * batch.share + (total - total.detach()) * batch.weight)

    def noised(self, example: Example, epoch: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the UNet's input, timestep and target. They are drawn on the CPU, so that all devices agree."""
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
        """Return all that a sample's random draws depend on."""
        return f"{self._seed} {epoch} {example.photo.digest} {example.photo.copy} {example.draw}"

    def _caption(self, example: Example, epoch: int | None) -> Ids:
        if epoch is None or self._prompts is None:
            return example.ids
        return varied(example, self._key(example, epoch), self._settings, self._prompts)

    def _weights(self, examples: Sequence[Example], timesteps: Tensor) -> Tensor:
        """Prior preservation, and min-SNR (Hang et al., 2023), which caps the weight of nearly clean inputs."""
        weights = torch.tensor([self._settings.prior_loss_weight if example.prior else 1.0 for example in examples])
        gamma = self._settings.min_snr_gamma
        if gamma is None:
            return weights
        snr = self._signal[timesteps] / (1 - self._signal[timesteps])
        return weights * (snr.clamp(max=gamma) / (snr + 1) if self._velocity else (gamma / snr).clamp(max=1))


def describe(frame: Frame) -> Tensor:
    """Return what SDXL is told of an image: its source size, the corner of its crop and its size, each height first."""
    return torch.tensor([*frame.source[::-1], *frame.corner[::-1], *frame.size[::-1]], dtype=torch.float32)
