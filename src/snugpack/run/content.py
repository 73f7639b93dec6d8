"""The hash by which a model is known again under another name. Checkpoints store it, so it never changes."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from snugpack.errors import SnugpackError
from snugpack.settings.model import Model

_CONFIGS = ("config.json", "model_index.json")
_SAMPLED = 4096  # values of each tensor


def model_content(name: str, settings: Model) -> str | None:
    """Hash the start of every tensor, which is quick for any size. Return ``None`` if the model is not there."""
    folder = Path(name).expanduser()
    if not folder.exists():
        try:
            found = [try_to_load_from_cache(name, file, settings.cache_dir) for file in _CONFIGS]
        except ValueError:  # a path, and no name on the hub
            return None
        paths = [Path(path) for path in found if isinstance(path, str)]
        if not paths:
            return None
        folder = paths[0].parent
    parts = []
    weights = [folder] if folder.is_file() else [*folder.glob("*.safetensors"), *folder.glob("unet/*.safetensors")]
    for file in [] if settings.init == "random" else weights:
        try:
            with safe_open(file, "pt") as stored:
                parts += [_tensor_start(stored, key) for key in stored.keys()]  # noqa: SIM118
        except SafetensorError as error:
            raise SnugpackError(f"{file} is cut short or damaged: {error}") from None
    configs = [(folder / name).read_bytes() for name in _CONFIGS if (folder / name).is_file()]
    return hashlib.sha256(b"".join(sorted(parts) or configs)).hexdigest()


def _tensor_start(stored: Any, key: str) -> bytes:
    part = stored.get_slice(key)
    start = (part[:1] if len(part.get_shape()) > 1 else stored.get_tensor(key)).flatten()[:_SAMPLED]
    return key.encode() + start.contiguous().view(torch.uint8).numpy().tobytes()
