"""Sample pictures, from the same noise each time so that only the training shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDIMScheduler
from PIL import Image

from snugpack.diffusion.denoiser import Denoiser
from snugpack.diffusion.examples import Examples
from snugpack.diffusion.loss import describe
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Ids, Prompts
from snugpack.settings.diffusion import Pictures
from snugpack.vision.pixels import Frame, Size

_GAP = 4
_COLUMNS = 8


@dataclass(frozen=True, kw_only=True)
class Painter:
    source: Pretrained
    vae: Any
    prompts: Prompts | None
    settings: Pictures

    def sheet(self, model: Denoiser, train: Examples, seed: int) -> Image.Image:
        """Return the pictures side by side, in the sizes of the fullest buckets."""
        sizes = [size for size, _ in Counter(example.size for example in train).most_common()]
        texts = self.settings.prompts or list(dict.fromkeys(each.caption for each in train if not each.prior))
        count = max(self.settings.count, len(self.settings.prompts or ()))
        room = self.prompts.room if self.prompts else None
        return _tile(
            [
                self.paint(model, texts[at % len(texts)], sizes[at % len(sizes)], seed + at, room=room)
                for at in range(count)
            ]
        )

    @torch.no_grad()
    def paint(
        self, model: Denoiser, text: str, size: Size, seed: int, negative: str = "", room: int | None = None
    ) -> Image.Image:
        """Texts take as many chunks as the longer one needs, and are cut only at ``room`` tokens."""
        device, side = model.unet.device, self.source.latent_side
        config = self.source.scheduler_config
        scheduler = DDIMScheduler.from_config(config, clip_sample=self.vae is None and config.get("clip_sample", True))
        scheduler.set_timesteps(min(self.settings.steps, scheduler.config.num_train_timesteps - 1))
        shape = 1, model.unet.config.in_channels, size[1] // side, size[0] // side
        noisy = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
        rows: list[Ids] = [()]
        prompts = self.prompts
        if prompts:
            longest = max(map(prompts.length, (negative, text)))
            rows = [prompts.ids(each, min(longest, room or longest)) for each in (negative, text)]
        ids = torch.tensor(rows, dtype=torch.long, device=device)
        frames = describe(Frame(size, size, size)).to(device).expand(len(rows), -1)
        for timestep in scheduler.timesteps:
            guesses = model(noisy.expand(len(rows), -1, -1, -1), timestep.to(device), ids, frames).float()
            guess = guesses[:1].lerp(guesses[-1:], self.settings.guidance)
            noisy = scheduler.step(guess, timestep, noisy).prev_sample
        if self.vae is not None:
            try:
                noisy = self.vae.to(device).decode(noisy / self.vae.config.scaling_factor).sample
            finally:
                self.vae.cpu()
        levels = ((noisy[0].nan_to_num() + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
        return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())


def _tile(pictures: Sequence[Image.Image]) -> Image.Image:
    rows = [pictures[start : start + _COLUMNS] for start in range(0, len(pictures), _COLUMNS)]
    heights = [max(picture.height for picture in row) + _GAP for row in rows]
    width = max(sum(picture.width + _GAP for picture in row) for row in rows)
    sheet = Image.new("RGB", (width - _GAP, sum(heights) - _GAP), "white")
    for at, row in enumerate(rows):
        for column, picture in enumerate(row):
            sheet.paste(picture, (sum(left.width + _GAP for left in row[:column]), sum(heights[:at])))
    return sheet
