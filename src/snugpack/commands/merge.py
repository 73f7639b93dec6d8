"""``snugpack merge``: an adapter and its base as one model."""

from pathlib import Path
from typing import Any

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.files import move_entries, replacing
from snugpack.models.opening import open_model
from snugpack.models.source import given_name, refuse_unfinished
from snugpack.run.folder import MERGED, is_used
from snugpack.run.trained import as_trained
from snugpack.settings.recipe import Recipe


def merge(recipe: Recipe, out: str | None) -> dict[str, Any]:
    """Write the model to ``out``, or to ``merged`` in the adapter's folder."""
    if recipe.task == "diffusion":
        raise SnugpackError("snugpack merge serves models of text. For task=diffusion, train with model.lora.merge.")
    adapter = Path(given_name(recipe.model))
    refuse_unfinished(recipe.model)
    if not recipe.model.is_adapter:
        raise SnugpackError(
            f"{recipe.model.name} is not an adapter's folder, so there is nothing to merge. "
            "Give the recipe of a LoRA run that has been trained, or its folder as model.name."
        )
    folder = Path(out) if out else adapter / MERGED
    if is_used(folder):
        raise SnugpackError(
            f"{folder} already exists and is not empty. Remove it, or add model.name={adapter} training.output_dir=NEW."
        )
    # An empty folder is filled, not replaced: it may be a link, a mount point or the working folder.
    target = folder / MERGED if folder.exists() else folder
    with replacing(target) as draft:
        summary = models.save_merged(recipe.model, adapter, draft, _turn_ends(recipe))
    if target != folder:
        move_entries(target, folder)
    return {"merged": str(folder), "adapter": str(adapter), **summary}


def _turn_ends(recipe: Recipe) -> list[int]:
    """Return the tokens that end a turn, for an adapter that was trained on chats but has no generation config."""
    tokenizer = models.load_tokenizer(recipe.model) if models.has_tokenizer(recipe.model) else None
    return open_model(recipe).tokenizing.end_tokens(chat=True) if as_trained(recipe.data, tokenizer).chat else []
