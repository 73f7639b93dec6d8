"""The output folder: never overwritten, written by one run at a time, and never left holding half a model."""

import dataclasses
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from snugpack.errors import SnugpackError
from snugpack.files import replacing
from snugpack.notices import say_once
from snugpack.run.checkpoint import checkpoints, step_of
from snugpack.settings.recipe import Recipe
from snugpack.settings.yaml_values import as_yaml

RECIPE, RESULTS = "recipe.yaml", "results.json"  # written when training begins, and last of all
MERGED, SET_ASIDE, LOCK = "merged", "set-aside", ".snugpack.lock"
_WHILE_LOADING = re.compile(rf"{LOCK}|base|\.(base|{RECIPE})\.\w+")


class InUseError(SnugpackError):
    """A live run holds the folder."""


def named_folder(recipe: Recipe) -> Path | None:
    if recipe.training.get("output_dir"):
        return Path(recipe.training["output_dir"]).expanduser()
    if recipe.wandb.group or recipe.wandb.run:
        return Path("exp", recipe.wandb.group or "default", recipe.wandb.run or "default")
    return None


def default_folder(recipe: Recipe) -> Path:
    return Path("runs", "-".join(filter(None, (recipe.data.stem, recipe.task))))


def numbered(base: Path) -> Path:
    """Return the first unused of ``base``, ``base-2``, ..."""
    return next(itertools.filterfalse(is_used, in_turn(base)))


def in_turn(base: Path) -> Iterator[Path]:
    yield base
    yield from (base.with_name(f"{base.name}-{number}") for number in itertools.count(2))


def is_used(folder: Path) -> bool:
    """A run that was killed while it loaded has left its lock, and perhaps its base model. Those do not count."""
    if not folder.is_dir():
        return folder.exists()
    names = [entry.name for entry in folder.iterdir()]
    return any(LOCK not in names or not _WHILE_LOADING.fullmatch(name) for name in names)


def run_around(file: Path) -> Path | None:
    """Return the folder of the run that wrote this file as its recipe. A copy elsewhere has none."""
    folder = file.parent
    if file.name != RECIPE or stored_recipe(folder) is None:
        return None
    return folder if (folder / RESULTS).exists() or checkpoints(folder) else None


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The system frees the lock however the process ends. A folder that was made for nothing goes again."""
    made, lock = not folder.exists(), FileLock(folder / LOCK, timeout=0)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
        except Timeout:
            raise InUseError(
                f"Another run is writing {folder}. Wait for it or stop it, or choose another training.output_dir."
            ) from None
        except OSError as error:
            raise SnugpackError(f"{folder} cannot be written: {error.strerror}.") from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes the file only once it is closed, which filelock sees to
                (folder / LOCK).unlink()
            stack.close()
            if made:
                with suppress(OSError):
                    folder.rmdir()


def clear(folder: Path) -> None:
    """Remove what a run that never began has written."""
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != LOCK:
            entry.unlink()


def set_aside(folder: Path, *, since: int) -> None:
    """Move away the checkpoints from that step on, which a run that has gone back would otherwise resume from."""
    later = [checkpoint for checkpoint in checkpoints(folder) if step_of(checkpoint) >= since]
    if later:
        aside = numbered(folder / SET_ASIDE)
        aside.mkdir(exist_ok=True)
        for checkpoint in later:
            checkpoint.rename(aside / checkpoint.name)
        say_once(f"The run goes on from before {later[-1].name}, so that and any later ones are now in {aside}.")


def as_fields(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as plain values, without the keys that are unset or secret."""

    def shown(section: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in section.items() if value not in (None, {}) and name != "hub_token"}

    fields = json.loads(json.dumps(dataclasses.asdict(recipe), default=str), object_hook=shown)
    for section, name in ("model", "config"), ("data", "template_args"):  # in these, null is a value
        given = getattr(getattr(recipe, section), name)
        if given:
            fields[section][name] = given
    return fields


def flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested sections under its dotted key."""
    for name, value in fields.items():
        yield from flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def write_recipe(folder: Path, recipe: Recipe) -> None:
    fields = as_fields(recipe)
    fields.setdefault("training", {})["output_dir"] = str(folder)
    with replacing(folder / RECIPE) as draft:
        draft.write_text(as_yaml(fields), encoding="utf-8")


def stored_recipe(folder: Path) -> dict[str, Any] | None:
    """Return ``None`` unless a run wrote one. A user's own file of that name does not spell out every section."""
    try:
        fields = yaml.safe_load((folder / RECIPE).read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return fields if isinstance(fields, dict) and fields.keys() >= {"task", "model", "dpo", "mlm", "pack"} else None
