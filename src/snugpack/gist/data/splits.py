"""The cases that a recipe trains on and is scored on."""

from pathlib import Path

from snugpack.data.held_out import hold_out
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.records import read_record
from snugpack.gist.data.sgd import SPLITS, VARIANTS
from snugpack.gist.data.sources import Cases, converted_file, read_cases, some, with_seen
from snugpack.gist.data.toy import toy_records
from snugpack.notices import say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe

_TOY = {"train": 8192, "dev": 128, "test": 128}


def training_cases(recipe: Recipe, seed: int, *, evaluating: bool) -> tuple[list[Case], list[Case]]:
    """The second list is empty unless the recipe names evaluation samples, or ``evaluating`` asks for dev or test."""
    data = recipe.data
    train = _training(recipe, seed)
    questions = [case.where for case in train if case.category]
    if questions:
        raise SnugpackError(f'{questions[0]}: a question with "accepted" is for scoring only. Give it as data.eval.')
    if data.eval_share:
        kept, sets = hold_out(Cases(train), data, seed)
        train = list(kept)
        held = with_seen(sets[""].rows, train)
    else:
        held = _held(recipe, seed)[1] if data.eval or evaluating else []
    return train, some(held, recipe.gist.eval_samples)


def evaluation_cases(recipe: Recipe, seed: int) -> tuple[str, list[Case]]:
    """The cases, and a name for them such as ``dev`` or ``v5-test``."""
    if recipe.data.eval_share:
        return "held-out", training_cases(recipe, seed, evaluating=True)[1]
    name, cases = _held(recipe, seed)
    cases = some(cases, recipe.gist.eval_samples)
    if any(case.seen is None and case.service for case in cases):
        train = _given(recipe.data, "train")
        known = converted_file(train or _given(recipe.data, "eval"), "train", recipe.data.config_name)
        source = str(known) if known and known.is_file() else None if known else train
        if source:
            cases = with_seen(cases, read_cases(source, recipe.data, split="train", seed=seed, gist=recipe.gist))
    return name, cases


def _training(recipe: Recipe, seed: int) -> list[Case]:
    data = recipe.data
    given = _given(data, "train")
    if not given:
        if not recipe.gist.toy:
            raise SnugpackError("Set data.train to what `snugpack gist convert` wrote, or to messages with tool calls.")
        say_once("There is no data.train, so this run learns a small generated task.")
        return _toy("train", recipe)
    file = Path(data.paths()[0]).expanduser()
    # A file that is named is used as it is, unless a variant of SGD-X is asked for.
    found = converted_file(given, file.stem if file.is_file() else "train", data.config_name)
    if found and found.parent.name in VARIANTS:
        say_once(f"Training on {found}, although SGD-X is meant for evaluation only.")
    return read_cases(str(found) if found else given, data, split="train", seed=seed, gist=recipe.gist)


def _held(recipe: Recipe, seed: int) -> tuple[str, list[Case]]:
    data, split = recipe.data, "test" if recipe.gist.eval_on_test else "dev"
    source = _given(data, "eval") or _given(data, "train")
    if not source:
        if not recipe.gist.toy:
            raise SnugpackError(
                "Set data.train to the folder that `snugpack gist convert` wrote, or data.eval to a file."
            )
        return f"toy-{split}", _toy(split, recipe)
    path = Path(source if isinstance(source, str) else source[0]).expanduser()
    if path.is_file() and path.stem in SPLITS and not recipe.gist.eval_on_test and (data.eval or path.stem != "train"):
        split = path.stem
    found = converted_file(source, split, data.config_name)
    if found:
        name = f"{found.parent.name}-{split}" if found.parent.name in VARIANTS else split
        return name, read_cases(str(found), data, split="eval", seed=seed, gist=recipe.gist)
    if path.exists() and (not data.eval or recipe.gist.eval_on_test):
        raise SnugpackError(
            f"{path} comes with no {split}.json. Set data.eval to the file to score, or data.eval_share."
        )
    return Data(train=source).stem, read_cases(source, data, split="eval", seed=seed, gist=recipe.gist)


def _given(data: Data, split: str) -> str | list[str]:
    given = data.train if split == "train" else data.eval
    if isinstance(given, dict) or data.weights:
        raise SnugpackError("Gists take neither data.weights nor names below data.train and data.eval. Give a list.")
    return given or ""


def _toy(split: str, recipe: Recipe) -> list[Case]:
    records, keep_names = enumerate(toy_records(_TOY[split], split), 1), bool(recipe.gist.keep_names)
    return [read_record(record, f"generated sample {n}", n, keep_names=keep_names) for n, record in records]
