"""Where a run writes, and what it goes on from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.notices import say_once
from snugpack.run import folder as folders
from snugpack.run.checkpoint import STATE, checkpoints, first_whole, opens, up_to
from snugpack.run.defaults import begun_course
from snugpack.run.finding import folder_to_resume
from snugpack.run.folder import RESULTS, InUseError, holding, is_used
from snugpack.run.note import Identity, read_note
from snugpack.run.results import read_results
from snugpack.settings.recipe import Recipe

_ANOTHER = "Choose another training.output_dir"


@dataclass(frozen=True, kw_only=True)
class Start:
    folder: Path
    new: bool = False  # whether the folder was free
    checkpoint: Path | None = None
    saved: Path | None = None  # the checkpoint, or else the folder of a finished run
    first: Identity | None = None  # the identity of the run that goes on, if it is known
    kept: dict[str, Any] = field(default_factory=dict)  # the ``training.*`` defaults that it began with
    results: dict[str, Any] | None = None  # its summary, if it has finished
    planned: int = 0  # the steps that it had to take for that


@contextmanager
def starting(recipe: Recipe) -> Iterator[Start]:
    """Hold the folder for as long as the block lasts. Only the first process calls this."""
    resume = str(recipe.training.get("resume_from_checkpoint") or "false")
    if resume.lower() == "false":
        with ExitStack() as stack:
            yield Start(folder=_hold_free(recipe, stack), new=True)
        return
    asked = None if resume.lower() == "true" else Path(resume).expanduser()
    if asked is not None:
        _check_is_checkpoint(asked)
    named = recipe.training.get("output_dir")
    folder = asked.parent if asked and not named else folder_to_resume(recipe)
    _refuse_foreign(folder, asked)
    with holding(folder):
        _refuse_foreign(folder, asked)  # a run may have ended there in between
        yield _going_on(recipe, folder, asked)


def _check_is_checkpoint(asked: Path) -> None:
    """A damaged one counts, since the one before it may serve."""
    key = "training.resume_from_checkpoint"
    if checkpoints(asked) or folders.stored_recipe(asked) is not None:
        raise SnugpackError(
            f"{key}={asked} is a run's folder, not a checkpoint. Set training.output_dir={asked} {key}=true."
        )
    if not (asked / STATE).is_file() and asked not in checkpoints(asked.parent):
        raise SnugpackError(f"{key}={asked} is not a checkpoint folder.")


def _hold_free(recipe: Recipe, stack: ExitStack) -> Path:
    named = folders.named_folder(recipe)
    for folder in [named] if named else folders.in_turn(folders.default_folder(recipe)):
        if is_used(folder):
            continue
        try:
            stack.enter_context(holding(folder))
        except InUseError:
            if named:
                raise
            continue
        if not is_used(folder):
            folders.clear(folder)
            return folder
        stack.close()
    raise SnugpackError(
        f"{named} already exists and is not empty. {_ANOTHER}, "
        "or go on with that run by adding training.resume_from_checkpoint=true."
    )


def _refuse_foreign(folder: Path, asked: Path | None) -> None:
    if not is_used(folder) or (asked is not None and folder.samefile(asked.parent)):
        return
    if asked is not None:
        raise SnugpackError(
            f"{folder} is not empty, and {asked} is not in it. {_ANOTHER}, "
            "or go on with the run that is there with training.resume_from_checkpoint=true."
        )
    if folders.stored_recipe(folder) is not None or any(_is_ours(one) for one in checkpoints(folder)):
        return
    found = checkpoints(folder)
    if found:
        raise SnugpackError(
            f"{folder} holds no run of snugpack train, so its data and model are unknown. {_ANOTHER}. "
            f"To go on from it unchecked, set training.resume_from_checkpoint={found[0]}."
        )
    raise SnugpackError(f"{folder} is not empty, and has no checkpoint. {_ANOTHER}.")


def _is_ours(checkpoint: Path) -> bool:
    with suppress(SnugpackError):
        return read_note(checkpoint).run is not None
    return False


def _results(folder: Path, checkpoint: Path | None) -> dict[str, Any] | None:
    """Return the summary of a run that has finished, unless what it saved has to be made again from the checkpoint."""
    if not (folder / RESULTS).exists():
        return None
    for file in folder / RESULTS, folder / STATE, *folder.glob("*.safetensors"):
        if not opens(file):
            if checkpoint is None:
                raise SnugpackError(f"{file} is missing or damaged, and no checkpoint can make it again. {_ANOTHER}.")
            say_once(f"{file} is missing or damaged, so the run goes on from {checkpoint}.")
            return None
    return read_results(folder)


def _going_on(recipe: Recipe, folder: Path, asked: Path | None) -> Start:
    new, candidates = not is_used(folder), up_to(asked) if asked else checkpoints(folder)
    checkpoint = first_whole(candidates)
    results = _results(folder, checkpoint)
    if results and asked and asked.name != f"checkpoint-{results['steps']}":
        results = None  # an earlier checkpoint was asked for, to train from there again
    if checkpoint is None and results is None:
        if asked or (candidates and recipe.training.get("save_only_model")):
            raise SnugpackError(
                f"{candidates[0]} cannot be resumed, and no checkpoint before it can. "
                "If its weights are whole, a new run can begin from them with model.name."
            )
        missing = "whole checkpoint" if candidates else "checkpoint"
        say_once(f"{folder} has no {missing} yet, so the run starts from the beginning.")
    saved = checkpoint or (folder if results else None)
    first = read_note(saved).run if saved else None
    if checkpoint and first is None:
        say_once(
            f"{checkpoint} does not say which data, model and settings it was trained with, so those are not checked. "
            "The run goes on with the samples and the order that this release gives."
        )
    kept = begun_course(saved if saved == folder else saved.parent) if saved else {}
    kept |= first.kept if first else {}
    if checkpoint and (checkpoint / "scheduler.pt").exists():
        rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs")
        kept |= {"learning_rate": rates[0]} if rates else {}
    planned = read_json(folder / STATE)["max_steps"] if results else 0
    return Start(
        folder=folder,
        new=new,
        checkpoint=checkpoint,
        saved=saved,
        first=first,
        kept=kept,
        results=results,
        planned=planned,
    )
