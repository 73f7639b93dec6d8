"""Which run a recipe means. Default folders are named after the data's file, so several recipes may share a name."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.run.checkpoint import checkpoints, first_whole
from snugpack.run.defaults import COURSE, READING
from snugpack.run.earlier import check_base
from snugpack.run.folder import (
    RESULTS,
    as_fields,
    default_folder,
    flat,
    is_used,
    named_folder,
    numbered,
    stored_recipe,
)
from snugpack.settings.recipe import Recipe

_RESUME = "training.resume_from_checkpoint"
_AFTERWARDS = ("prompt", "generate.", "data.eval", "training.output_dir", _RESUME)  # these tell no two runs apart
_SELECTING = ("data.columns.", "data.config_name")  # with these, one file is other data
_FILLED_IN = {f"data.{key}" for key in READING}  # what resuming adds to a run's recipe
_FILLED_IN |= {
    f"training.{key}" for key in (*COURSE, "learning_rate", "num_train_epochs", "per_device_train_batch_size")
}


def folder_to_resume(recipe: Recipe) -> Path:
    """Data may have moved since, which resuming checks by content. Without a run, the next free folder is begun."""
    return named_folder(recipe) or _own_run(recipe) or _own_run(recipe, moved=True) or numbered(default_folder(recipe))


def with_trained_model(recipe: Recipe, *, named: bool) -> Recipe:
    """Return the recipe with what its run has made as the model, unless the command line has ``named`` another."""
    name = recipe.model.name if named else trained_weights(recipe)
    if not name:
        return recipe
    model = replace(recipe.model, name=str(name), init="pretrained")
    check_base(model)
    return replace(recipe, model=model)


def trained_weights(recipe: Recipe) -> Path | None:
    """Return the result of the recipe's run, or else its last checkpoint, or ``None`` if the recipe names no run."""
    folder = named_folder(recipe) or _own_run(recipe)
    if folder is None:
        others = _namesakes(recipe)
        if others:
            raise SnugpackError(
                f"This recipe has not been trained: {others[-1]} began from other data or another model. "
                "Train it, or give the model that you mean as model.name."
            )
        return None
    if (folder / RESULTS).exists():
        return folder
    if stored_recipe(folder) is None:
        if recipe.model.name:
            raise SnugpackError(
                f"No run has trained in {folder}. "
                f"Train it, or add model.name={recipe.model.name} for the untrained model."
            )
        return None
    last = first_whole(checkpoints(folder), weights_only=True)
    if last:
        say_once(f"The run in {folder} has not finished, so this uses {last}.")
        return last
    raise SnugpackError(f"The run in {folder} has not finished, and has no checkpoint. Train it, or set model.name.")


def _namesakes(recipe: Recipe) -> list[Path]:
    """Return the default folders that are in use, with the latest last."""
    base, found = default_folder(recipe), {}
    for folder in base.parent.glob(f"{glob.escape(base.name)}*"):
        number = re.fullmatch(r"(?:-(\d+))?", folder.name.removeprefix(base.name))
        if number and is_used(folder):
            found[int(number[1] or 1)] = folder
    return [found[number] for number in sorted(found)]


def _own_run(recipe: Recipe, *, moved: bool = False) -> Path | None:
    """Of the runs on the recipe's data and model, return the latest of those whose other settings differ least."""
    asked, differences = dict(flat(as_fields(recipe))), {}
    for folder in reversed(_namesakes(recipe)):
        stored = dict(flat(stored_recipe(folder) or {}))
        if not stored and not moved:
            continue
        if not stored or all(_is_same(stored.get(key), asked.get(key), moved) for key in _sources(asked, stored)):
            differences[folder] = _differences(asked, stored)
    return min(differences, key=differences.__getitem__, default=None)


def _sources(asked: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    """Return the keys that name the data, and the model if the recipe names one."""
    keys = [key for key in asked | stored if f"{key}.".startswith("data.train.")]
    if _evaluated(asked) == _evaluated(stored):  # another file to evaluate may have other columns
        keys += [key for key in asked | stored if key.startswith(_SELECTING)]
    return [*keys, "model.name"] if "model.name" in asked else keys


def _evaluated(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if f"{key}.".startswith("data.eval.")}


def _is_same(stored: Any, asked: Any, moved: bool) -> bool:
    if isinstance(stored, list) and isinstance(asked, list):
        return len(stored) == len(asked) and all(_is_same(*pair, moved) for pair in zip(stored, asked, strict=True))
    if not (isinstance(stored, str) and isinstance(asked, str)):
        return stored == asked
    then, now = (os.path.realpath(os.path.expanduser(name)) for name in (stored, asked))
    return then == now or (moved and os.path.exists(now) and not os.path.exists(then))


def _differences(asked: dict[str, Any], stored: dict[str, Any]) -> int:
    filled_in = _FILLED_IN - asked.keys() if stored.get(_RESUME) else set()
    defaults = dict(flat(as_fields(Recipe())))  # for keys that an earlier release did not have
    keys = (key for key in asked | stored if not key.startswith(_AFTERWARDS) and key not in filled_in)
    return sum(asked.get(key) != stored.get(key, defaults.get(key)) for key in keys)
