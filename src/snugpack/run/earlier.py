"""The run that made a model: whether its base is still the same, and which rows it has seen."""

from pathlib import Path
from typing import Any

from snugpack.data.files.find import source_of
from snugpack.errors import SnugpackError
from snugpack.models.source import base_name, given_name
from snugpack.run.checkpoint import checkpoints
from snugpack.run.content import model_content
from snugpack.run.folder import MERGED, as_fields, stored_recipe
from snugpack.run.note import read_note
from snugpack.settings.model import ADAPTER_CONFIG, Model
from snugpack.settings.recipe import Recipe


def check_base(settings: Model) -> None:
    """Refuse an adapter whose base has been trained on, or replaced, since the adapter was made for it."""
    if not (settings.name and settings.is_adapter):
        return
    begun, base = read_note(Path(given_name(settings))).run, base_name(settings)
    if begun is None or begun.base is None or not Path(base).is_dir():  # the hub's cache gains files over time
        return
    if model_content(base, Model()) != begun.base:
        raise SnugpackError(
            f"The weights in {base} are not those that {settings.name} was trained on. Put those back, or name a "
            f"folder that has them in its {ADAPTER_CONFIG}, as base_model_name_or_path."
        )


def run_on_its_data(recipe: Recipe) -> Path | None:
    """Return the folder of the run that made the recipe's model, if it trained on the recipe's ``data.train``."""
    run = _run_of(recipe.model)
    return run if run is not None and _is_its_data(recipe, run) else None


def check_held_out(recipe: Recipe) -> None:
    """A run that goes on from another's result, on the same rows, can hold out only what that one did."""
    run = _run_of(recipe.model) if recipe.data.eval_share and recipe.model.name else None
    then, now = (run and stored_recipe(run)) or {}, as_fields(recipe)
    if run is None or then["task"] != recipe.task or not _is_its_data(recipe, run):
        return
    if recipe.data.eval_share > then["data"].get("eval_share", 0):
        raise trained_rows(recipe.data.eval_share, then["data"].get("eval_share"), run)
    for key, (before, given) in _draw(then, now).items():
        if before != given:
            raise SnugpackError(
                f"data.eval_share would take rows that the run in {run} trained on, since {key} was "
                f"{'not set' if before is None else before} there. Keep that, or give other rows as data.eval."
            )


def trained_rows(asked: float, share: float | None, run: Path) -> SnugpackError:
    held = f"held out data.eval_share={share}. Use that" if share else "trained on all of those rows. Remove it"
    return SnugpackError(
        f"data.eval_share={asked} would take rows that were trained on: the run in {run} {held}, "
        "or give other rows as data.eval."
    )


def _draw(*recipes: dict[str, Any]) -> dict[str, list[object]]:
    """Return each recipe's values for the keys that decide which rows a share takes."""
    trainings = [recipe.get("training", {}) for recipe in recipes]
    seed = "data_seed" if any("data_seed" in training for training in trainings) else "seed"
    return {
        f"training.{seed}": [training.get("data_seed", training.get("seed", 42)) for training in trainings],
        "data.split_by": [recipe["data"].get("split_by") for recipe in recipes],
    }


def _run_of(settings: Model) -> Path | None:
    """The model may be a run's result, a checkpoint, or either of those merged."""
    folder = Path(given_name(settings)).absolute()
    while folder.name == MERGED or folder.name.startswith("checkpoint-"):
        if stored_recipe(folder) is not None:
            break
        folder = folder.parent
    return folder if stored_recipe(folder) is not None else None


def _is_its_data(recipe: Recipe, run: Path) -> bool:
    """If the data has changed under its name, nobody knows which rows the run held out."""
    begun = next(filter(None, (read_note(folder).run for folder in (run, *checkpoints(run)))), None)
    stored = (stored_recipe(run) or {})["data"]
    if begun is None or begun.data.content is None:
        return as_fields(recipe)["data"]["train"] == stored.get("train")
    if begun.data.content == source_of(recipe.data, "train").digest(streaming=bool(stored.get("streaming"))):
        return True
    if begun.data.name == recipe.data.name():
        raise SnugpackError(
            f"{begun.data.name} has changed since the run in {run}, so its held-out rows cannot be found again. "
            "Give rows that it has not seen as data.eval."
        )
    return False
