"""Where a model's files are: in a folder, on the hub, or behind an adapter."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from snugpack.errors import SnugpackError, first_line
from snugpack.models.adapter_files import adapter_config
from snugpack.private.models import optional_file
from snugpack.settings.model import ADAPTER_CONFIG, Model

BASE = "base"
"""The folder in which a run of an adapter keeps its base, where it has to."""


def given_name(settings: Model) -> str:
    if not settings.name:
        raise SnugpackError("Name a model, as in model.name=HuggingFaceTB/SmolLM2-135M.")
    return os.path.expanduser(settings.name)


def base_name(settings: Model) -> str:
    name = given_name(settings)
    if settings.is_adapter:
        return _base_of(Path(name))
    # An adapter records this name, and has to find its base from any folder.
    return os.path.abspath(name) if os.path.exists(name) else name


def _base_of(adapter: Path) -> str:
    """If the folder that an adapter names is gone, the base that its run keeps takes that place."""
    named = os.path.expanduser(adapter_config(adapter)["base_model_name_or_path"])
    if os.path.isabs(named) and not os.path.exists(named):
        run = adapter.absolute().parent if adapter.name.startswith("checkpoint-") else adapter.absolute()
        if (run / BASE / CONFIG_NAME).exists():
            return str(run / BASE)
    return named


def as_stored(settings: Model) -> Model:
    """Return the settings of the base model, with no adapter and no change to its configuration."""
    return Model(name=base_name(settings), cache_dir=settings.cache_dir, trust_remote_code=settings.trust_remote_code)


def hub_options(settings: Model) -> dict[str, Any]:
    return {"cache_dir": settings.cache_dir, "trust_remote_code": settings.trust_remote_code}


def base_file(settings: Model, name: str) -> Path | None:
    """A file of the base model, if it has one of that name."""
    with explained(settings):
        found = optional_file(base_name(settings), name, settings.cache_dir)
    return Path(found) if found else None


def tensor_names(path: Path) -> list[str]:
    """Empty if there is no such file."""
    if not path.exists():
        return []
    with safe_open(path, "pt") as stored:
        return list(stored.keys())


def weight_files(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor of a saved model. Empty for an adapter."""
    single, index = folder / SAFE_WEIGHTS_NAME, folder / SAFE_WEIGHTS_INDEX_NAME
    if single.exists() or not index.exists():
        return dict.fromkeys(tensor_names(single), single)
    return {name: folder / file for name, file in json.loads(index.read_text())["weight_map"].items()}


def base_weight_files(settings: Model) -> dict[str, Path]:
    """Return the file that holds each tensor of the base model. Those on the hub are downloaded."""
    found = base_file(settings, SAFE_WEIGHTS_NAME) or base_file(settings, SAFE_WEIGHTS_INDEX_NAME)
    with explained(settings):
        if found is None:
            raise OSError(f"it has no {SAFE_WEIGHTS_NAME}.")
        files = weight_files(found.parent)
        for file in set(files.values()):
            if not file.exists() and base_file(settings, file.relative_to(found.parent).as_posix()) is None:
                raise OSError(f"its {file.name} is missing.")
    return files


def refuse_unfinished(settings: Model) -> None:
    """Until a run ends, its folder holds its recipe and checkpoints, but no model."""
    folder = Path(given_name(settings))
    if not settings.is_adapter and not os.path.exists(folder / CONFIG_NAME) and any(folder.glob("checkpoint-*")):
        raise SnugpackError(
            f"The run in {settings.name} has not finished. Resume it, or name one of its checkpoints as model.name."
        )


@contextmanager
def explained(settings: Model) -> Iterator[None]:
    try:
        yield
    except SnugpackError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own. Set model.trust_remote_code=true if you trust it."
        if os.path.isfile(place := base_name(settings)):
            reason = "it is a file. Name a language model's folder, or set task=diffusion for Stable Diffusion."
        elif (Path(place).is_absolute() or len(Path(place).parts) > 2) and not os.path.exists(place):
            reason = "there is no such folder."
            reason += f" Put its new place in {ADAPTER_CONFIG}, as base_model_name_or_path." * settings.is_adapter
        refuse_unfinished(settings)
        base = f", an adapter for {base_name(settings)}" if settings.is_adapter else ""
        raise SnugpackError(f"Cannot load model.name={settings.name}{base}: {reason}") from None
