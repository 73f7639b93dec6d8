"""What the UNet is trained on, computed once for each image and kept on disk."""

import json
from collections.abc import Iterable
from dataclasses import astuple
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from snugpack.data.images.folder import Photo
from snugpack.errors import SnugpackError
from snugpack.files import replacing

VERSION = 1


class Latents:
    """A file for each image, named by a hash of its content, its frame, the background and the autoencoder.

    It holds the ``mean`` and ``std`` of the latents, so that each epoch can draw its own. For a pixel model it holds
    ``pixels``, which saves decoding a large photograph every epoch.
    """

    def __init__(self, cache: Path, vae: Any, channels: int) -> None:
        self._folder, self._vae, self._channels = cache / f"v{VERSION}", vae, channels
        maker = sha256(f"{channels} channels".encode())
        if vae is not None:
            config = {key: value for key, value in vae.config.items() if not key.startswith("_")}
            maker.update(json.dumps(config, sort_keys=True).encode())
            for name, weight in sorted(vae.state_dict().items()):
                if not name.startswith("decoder."):
                    maker.update(weight.contiguous().cpu().numpy().data)
        self._maker = maker.hexdigest()

    def missing(self, photos: Iterable[Photo]) -> list[Photo]:
        return [photo for photo in photos if not self._has(photo)]

    def fill(self, photos: Iterable[Photo], device: torch.device) -> None:
        """Encode what is missing. Processes may do this at the same time, and then use each other's files."""
        if self._vae is not None:
            self._vae.to(device)
        for photo in photos:
            if not self._has(photo):
                self._write(self._path(photo), save(self._encode(photo, device)))
        if self._vae is not None:
            self._vae.cpu()

    def draw(self, photo: Photo, generator: torch.Generator) -> Tensor:
        """[channels, height, width], as the UNet sees a clean image."""
        try:
            stored = load_file(self._path(photo))
        except (OSError, SafetensorError) as error:
            raise SnugpackError(f"The cache in {self._folder} has lost {photo.path}. Start again to resume.") from error
        if "pixels" in stored:
            return stored["pixels"] / 127.5 - 1
        return stored["mean"] + stored["std"] * torch.randn(stored["mean"].shape, generator=generator)

    @torch.no_grad()
    def _encode(self, photo: Photo, device: torch.device) -> dict[str, Tensor]:
        image = photo.render().convert("L" if self._channels == 1 else "RGB")
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        if self._vae is None:
            return {"pixels": pixels}
        # One at a time: in a batch, rounding would depend on the neighbours.
        try:
            latents = self._vae.encode(pixels[None].to(device) / 127.5 - 1).latent_dist
        except torch.OutOfMemoryError as error:
            raise SnugpackError(f"{photo.path} is too large to encode on {device}. Lower data.max_pixels.") from error
        scale = self._vae.config.scaling_factor
        return {
            "mean": (latents.mean[0] * scale).cpu().contiguous(),
            "std": (latents.std[0] * scale).cpu().contiguous(),
        }

    def _path(self, photo: Photo) -> Path:
        key = sha256(
            json.dumps([self._maker, photo.digest, astuple(photo.frame), photo.background]).encode()
        ).hexdigest()
        return self._folder / key[:2] / f"{key}.safetensors"

    def _has(self, photo: Photo) -> bool:
        try:
            with safe_open(self._path(photo), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def _write(self, path: Path, content: bytes) -> None:
        with replacing(path, remedy=" Set SNUGPACK_CACHE.") as draft:
            draft.write_bytes(content)
