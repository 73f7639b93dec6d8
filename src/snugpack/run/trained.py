"""The model that a command works on after training, and the form in which it was taught."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.run.folder import named_folder, stored_recipe
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe

PROMPT_STYLE = "snugpack_prompt"
"""The entry of a saved ``tokenizer_config.json`` that tells ``snugpack generate`` how prompts were trained."""


def image_run(path: Path) -> Path | None:
    """Return the folder of the run of ``task=diffusion`` that ``path`` is, or is a checkpoint of."""
    folder = path.parent if re.fullmatch(r"checkpoint-\d+", path.name) else path
    return folder if (stored_recipe(folder) or {}).get("task") == "diffusion" else None


def draws_pictures(recipe: Recipe) -> bool:
    """An image model, or a run of one, gives that away without ``task`` being set."""
    path = Path(recipe.model.name).expanduser() if recipe.model.name else named_folder(recipe)
    if recipe.task != "sft" or path is None:
        return recipe.task == "diffusion"
    single = path.is_file() and path.suffix.lower() in (".safetensors", ".ckpt")
    return single or (path / "model_index.json").is_file() or image_run(path) is not None


def saved_task(recipe: Recipe) -> str:
    """Return the task, which an encoder's head gives away without ``task`` being set."""
    if recipe.task not in ("sft", "classify"):
        return recipe.task
    saved_as = " ".join(models.load_config(recipe.model).architectures or ())
    if "ForSequenceClassification" in saved_as:
        return "classify"
    if recipe.task == "classify":
        raise SnugpackError(f"{recipe.model.name} has no classification head. Name what task=classify saved.")
    return "mlm" if "ForMaskedLM" in saved_as else "sft"


def as_trained(data: Data, tokenizer: Any) -> Data:
    """Unless ``data.chat`` is set, prompts go through the chat template if they did in the model's last run."""
    style = None if tokenizer is None else tokenizer.init_kwargs.get(PROMPT_STYLE)
    if data.chat is not None or not style:
        return data
    check_version(style["format"], 1, "The model's prompt style")
    return replace(data, chat=style["chat"])
