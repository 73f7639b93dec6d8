"""What the UNet is trained on, computed once for each image and kept on disk."""

import json
from collections.abc import Iterable
from dataclasses import astuple
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from snugpack.diffusion.images.folder import Photo
from snugpack.errors import SnugpackError
from snugpack.files import replacing

VERSION = 2


class Latents:
    """A file for each image, named by a hash of its content, its frame, the background and the autoencoder.

    It holds the ``mean`` and ``std`` of the latents, so that each epoch can draw its own. For a pixel model it holds
    ``pixels``, which saves decoding a large photograph every epoch. A file that does not match its checksum is missing.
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
        return [photo for photo in photos if self._load(photo) is None]

    def fill(self, photos: Iterable[Photo], device: torch.device) -> None:
        """Encode what is missing. Processes may do this at the same time, and then use each other's files."""
        if self._vae is not None:
            self._vae.to(device)
        for photo in photos:
            if self._load(photo) is None:
                self._write(self._path(photo), self._encode(photo, device))
        if self._vae is not None:
            self._vae.cpu()

    def draw(self, photo: Photo, generator: torch.Generator) -> Tensor:
        """Return [channels, height, width], as the UNet sees a clean image."""
        stored = self._load(photo)
        if stored is None:
            raise SnugpackError(f"The cache in {self._folder} has lost {photo.path}. Start again to resume.")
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

    def _load(self, photo: Photo) -> dict[str, Tensor] | None:
        try:
            with safe_open(path := self._path(photo), "pt") as file:
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return stored if file.metadata() == _checksum(path, stored) else None
        except (OSError, SafetensorError):
            return None

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        with replacing(path, remedy=" Set SNUGPACK_CACHE.") as draft:
            draft.write_bytes(save(tensors, _checksum(path, tensors)))


def _checksum(path: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
    digest = xxhash.xxh3_128(path.name.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.view(torch.uint8).numpy().tobytes())
    return {"checksum": digest.hexdigest()}
