"""A file of weights that a user names: what it holds, told from its header alone."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.private.models import single_file_tools

# The names that diffusers looks for when it is given a folder.
LORA = "pytorch_lora_weights.safetensors"
EMBEDDING = "learned_embeds.safetensors"
UNET = "model.diffusion_model."

A_LORA, AN_EMBEDDING, A_CHECKPOINT = "a LoRA", "an embedding", "a Stable Diffusion checkpoint"
_KINDS = {
    A_LORA: r"^lora_(unet|te\d?)_|[._]lora[._]|\.lora_(down|up|A|B|linear_layer)\.|\.(hada|lokr)_w1",
    "a Flux model": r"(^|\.)(double_blocks|single_blocks|single_transformer_blocks)\.",
    "a Stable Diffusion 3 model": r"(^|\.)joint_blocks\.",
    A_CHECKPOINT: rf"^{UNET}input_blocks\.",
    "a ControlNet": r"^(control_model|controlnet_cond_embedding|input_hint_block)\.",
    "a UNet without its autoencoder and text encoder": r"^(down_blocks\.\d+\.resnets|input_blocks)\.",
    "an autoencoder (VAE)": r"^(first_stage_model\.)?decoder\.conv_in\.weight",
    "a text encoder": r"^(text_model\.)?embeddings\.token_embedding\.",
}
_PICKLES = (".ckpt", ".pt", ".pth", ".bin", ".pkl")


@dataclass(frozen=True)
class TensorFile:
    path: Path
    named: str  # the setting, as in ``model.name=FILE``
    shapes: dict[str, tuple[int, ...]]
    metadata: dict[str, str]

    @classmethod
    def open(cls, key: str, name: str, inside: str | None = None) -> Self:
        """If ``name`` is a folder, this is its file called ``inside``."""
        path, named = Path(name).expanduser(), f"{key}={name}"
        if inside and path.is_dir() and not (path := path / inside).is_file():
            raise SnugpackError(f"{named} is a folder without {inside}. Name a .safetensors file, or a run's folder.")
        if not path.is_file():
            raise SnugpackError(f"{named} does not exist. Paths are relative to {Path.cwd()}.")
        try:
            with safe_open(path, "pt") as file:
                shapes = {each: tuple(file.get_slice(each).get_shape()) for each in file.keys()}  # noqa: SIM118
                return cls(path, named, shapes, file.metadata() or {})
        except SafetensorError as error:
            raise SnugpackError(f"{named} {_not_safetensors(path, error)}") from None

    @property
    def kind(self) -> str:
        """Words that can follow "is"."""
        for kind, pattern in _KINDS.items():
            if any(map(re.compile(pattern).search, self.shapes)):
                return kind
        family = self.detected()
        if family != "v1":
            return f"a model of the family {family}"
        if set(self.shapes) == {"clip_l", "clip_g"} or [len(shape) for shape in self.shapes.values()] in ([1], [2]):
            return AN_EMBEDDING
        return f"of an unknown kind, with tensors such as {min(self.shapes)}" if self.shapes else "empty"

    def detected(self) -> str:
        """diffusers' name for the family. It says ``v1`` of all that it does not know."""
        with suppress(LookupError, RuntimeError, UnboundLocalError):  # it takes one tensor as a promise of others
            return single_file_tools().infer_diffusers_model_type(
                {key: torch.empty(shape, device="meta") for key, shape in self.shapes.items()}
            )
        return "v1"

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        with safe_open(self.path, "pt") as file:
            return {key: file.get_tensor(key) for key in keys}


def is_file_name(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix.lower() in (".safetensors", *_PICKLES) and not path.is_dir())


def _not_safetensors(path: Path, error: SafetensorError) -> str:
    with open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(b"GGUF"):
        return "is a quantised GGUF file, which cannot be trained. Use the .safetensors file that it was made from."
    if start[8:] != b"{" and (path.suffix.lower() in _PICKLES or start.startswith((b"PK\3\4", b"\x80"))):
        return (
            "is a pickle, which can run code and so is never loaded. Download its .safetensors version, or convert it "
            "if you trust it."
        )
    return f"is cut short, damaged, or not a safetensors file ({error}). Download it again."
