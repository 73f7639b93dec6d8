"""The output folder: never overwritten, and never left holding half a model."""

import dataclasses
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from accelerate import PartialState
from transformers.trainer_utils import get_last_checkpoint

from snugpack.errors import SnugpackError
from snugpack.files import move_entries
from snugpack.notices import say_once
from snugpack.settings.recipe import Recipe
from snugpack.trainer.checkpoint import STAGING

RECIPE, RESULTS = "recipe.yaml", "results.json"  # the first thing that a run writes, and the last


def output_folder(recipe: Recipe, *, fresh: bool) -> Path:
    """The folder that the recipe names; or else the next free default one, or without ``fresh`` the latest."""
    if given := recipe.training.get("output_dir"):
        return Path(given).expanduser()
    if recipe.wandb.group or recipe.wandb.run:
        return Path("exp", recipe.wandb.group or "default", recipe.wandb.run or "default")
    return numbered(Path("runs", "-".join(filter(None, (recipe.data.stem, recipe.task)))), fresh=fresh)


def trained_weights(recipe: Recipe) -> Path | None:
    """What the recipe's run has made so far: its result, or else its last checkpoint. ``None`` if it never began."""
    folder = output_folder(recipe, fresh=False)
    if (folder / RESULTS).exists():
        return folder
    if not (folder / RECIPE).exists():
        return None
    if last := get_last_checkpoint(str(folder)):
        say_once(f"The run in {folder} has not finished, so this uses {last}.")
        return Path(last)
    raise SnugpackError(f"The run in {folder} has not finished, and has no checkpoint. Train it, or set model.name.")


def numbered(base: Path, *, fresh: bool = True) -> Path:
    """The first unused of ``base``, ``base-2``, ...; or without ``fresh``, the one before it."""
    latest = folder = base
    number = 1
    while is_used(folder):
        number += 1
        latest, folder = folder, base.with_name(f"{base.name}-{number}")
    return folder if fresh else latest


def is_used(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def starting_point(recipe: Recipe) -> tuple[Path, str | None]:
    """The output folder, and the checkpoint to resume from."""
    resume = str(recipe.training.get("resume_from_checkpoint") or "false")
    if resume.lower() == "false":
        folder = output_folder(recipe, fresh=True)
        if is_used(folder):
            raise SnugpackError(
                f"{folder} already exists and is not empty. Choose another training.output_dir, "
                "or go on with that run by adding training.resume_from_checkpoint=true."
            )
        return folder, None
    folder = output_folder(recipe, fresh=False)
    if resume.lower() != "true":
        checkpoint = Path(resume).expanduser()
        if not (checkpoint / "trainer_state.json").is_file():
            raise SnugpackError(f"training.resume_from_checkpoint={resume} is not a checkpoint folder.")
        if "output_dir" not in recipe.training:
            folder = checkpoint.parent
        if is_used(folder) and not folder.samefile(checkpoint.parent):
            raise SnugpackError(f"{folder} is not empty, and holds another run. Choose another training.output_dir.")
        return folder, str(checkpoint)
    if folder.is_dir() and (last := get_last_checkpoint(str(folder))):
        return folder, last
    if is_used(folder) and ((folder / RESULTS).exists() or not (folder / RECIPE).exists()):
        raise SnugpackError(f"{folder} is not empty, and has no checkpoint. Choose another training.output_dir.")
    say_once(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return folder, None


def claim(folder: Path, recipe: Recipe, *, new: bool) -> None:
    """Write the recipe into the folder. ``new`` says that the folder was free when the run began to load."""
    if new and (folder / RECIPE).exists():
        raise SnugpackError(f"Another run has just begun in {folder}. Choose another training.output_dir.")

    def without_unset(section: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in section.items() if value is not None and value != {}}

    fields = json.loads(json.dumps(dataclasses.asdict(recipe), default=str), object_hook=without_unset)
    fields.setdefault("training", {})["output_dir"] = str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RECIPE).write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), encoding="utf-8")


@contextmanager
def whole_files(folder: Path) -> Iterator[Path]:
    """Yields a folder to write in; each file then moves into ``folder`` whole. All processes call this together."""
    state, staging = PartialState(), folder / STAGING
    if state.is_main_process:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    state.wait_for_everyone()
    yield staging
    state.wait_for_everyone()
    if state.is_main_process:
        move_entries(staging, folder)
    state.wait_for_everyone()
