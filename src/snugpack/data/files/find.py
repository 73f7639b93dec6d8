"""From what ``data.train`` or ``data.eval`` names to a source: files, folders, globs and data sets on the hub."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from snugpack.data.files.folder import folder_files, glob_matches
from snugpack.data.files.parse import ENDINGS, File, kind_of
from snugpack.data.files.row import Row
from snugpack.data.files.source import Source, Table
from snugpack.data.files.splits import choose, some
from snugpack.errors import SnugpackError, nearest
from snugpack.notices import say_once
from snugpack.settings.data import Data


def read_rows(name: str, *, wanted: Collection[str] = (), split: str = "train") -> Iterator[Row]:
    return find_source(name, split=split).rows(wanted)


def find_source(name: str, *, split: str = "train", streaming: bool = False, config_name: str | None = None) -> Source:
    return source_of(Data(config_name=config_name, **{split: name}), split, streaming=streaming)  # type: ignore[arg-type]


def source_of(data: Data, split: str = "train", *, streaming: bool = False) -> Source:
    """``split`` is ``train`` or ``eval``. It also chooses among the parts of a folder or a data set."""
    if not data.paths(split):
        raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
    parts: dict[str, File | Table] = {}
    owners: dict[str, str] = {}
    named = data.sources() if split == "train" else {}
    for owner, names in (named or {"": data.paths(split)}).items():
        for name in map(os.path.expanduser, names):
            found = _parts(name, data, split, streaming)
            for part in _without_evaluation(found, name, data) if split == "train" else found:
                if isinstance(part, File):
                    part = replace(part, encoding=data.encoding, split=split, sheet=data.config_name)
                first = owners.setdefault(real := os.path.realpath(part.name), owner)
                if first != owner:
                    raise SnugpackError(f"{part.name} is in two sources, {first} and {owner}. Keep it in one.")
                if parts.setdefault(real, part) is not part:
                    say_once(f"data.{split} names {part.name} more than once, and it is read once.")
    if split == "eval":
        _check_held_out(data, parts)
    return Source(data.name(split), list(parts.values()), list(owners.values()) if named else [])


def _check_held_out(data: Data, parts: dict[str, File | Table]) -> None:
    """A file named under both keys is meant so. A folder or a glob in ``data.eval`` may only happen to hold it."""
    named = {os.path.realpath(os.path.expanduser(name)) for name in data.paths("eval")}
    unnamed = [real for real in parts if real not in named]
    if not unnamed:
        return
    try:
        local = [name for name in map(os.path.expanduser, data.paths("train")) if _local(name)]
        trained = {os.path.realpath(file) for file in source_of(replace(data, train=local, weights=None)).files}
    except SnugpackError:  # a command that only evaluates does not need the training data
        return
    both = [parts[real].name for real in unnamed if real in trained and kind_of(real) != "workbook"]
    if both:
        raise SnugpackError(
            f"data.eval={data.name('eval')} includes {some(both)}, which data.train trains on. "
            "Name the file to evaluate on, or hold some rows out with data.eval_share."
        )


def _without_evaluation(parts: list[File | Table], name: str, data: Data) -> list[File | Table]:
    """A folder or a glob does not mean what ``data.eval`` names inside it."""
    held = {Path(path).resolve() for given in data.paths("eval") for path in _local(os.path.expanduser(given))}
    held -= {Path(name).resolve(), *Path(name).resolve().parents}
    if not held:
        return parts
    kept = [part for part in parts if held.isdisjoint((real := Path(part.name).resolve(), *real.parents))]
    if 0 < len(kept) < len(parts):
        say_once(f"{name}: {len(parts) - len(kept):,} of its files are in data.eval, and are left out of training.")
    return kept or parts


def _local(name: str) -> list[str]:
    return [name] if os.path.exists(name) else glob_matches(name, "eval") if re.search(r"[*?[]", name) else []


def _parts(name: str, data: Data, split: str, streaming: bool) -> list[File | Table]:
    path = Path(name)
    if os.path.isdir(name):
        if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
            return [_saved(name, split)]
        return [File(file, file) for file in folder_files(name, split)]
    if os.path.exists(name):
        if not kind_of(name):
            raise SnugpackError(f"{name} does not end in one of {ENDINGS}. Save it as one of those.")
        return [File(name, name)]
    matches = "://" not in name and _local(name) and glob_matches(name, split)
    if matches:
        return [part for match in matches for part in _parts(_existing(match), data, split, streaming)]
    if kind_of(name) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.isdir(path.parent):
        raise _missing(name)
    return _on_hub(name, data, split, streaming)


def _existing(name: str) -> str:
    if not os.path.exists(name):
        raise SnugpackError(f"{name} is a broken link.")
    return name


def _missing(name: str) -> SnugpackError:
    parent = os.path.dirname(name)
    try:
        neighbours = [os.path.join(parent, file) for file in os.listdir(parent or ".")]
    except (OSError, ValueError):
        neighbours = []
    return SnugpackError(f"There is no file or folder {name}.{nearest(name, neighbours)}")


def _saved(name: str, split: str) -> Table:
    import datasets

    try:
        saved = datasets.load_from_disk(name)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise SnugpackError(f"{name} is not a whole saved data set: {error}") from None
    return Table(name, saved[_choose_split(name, saved, split)] if isinstance(saved, dict) else saved)


def _on_hub(name: str, data: Data, split: str, streaming: bool) -> list[File | Table]:
    """``datasets`` finds and fetches the files, but its JSON and CSV loaders retype values, so we parse those."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, data.config_name)
        available = list(builder.config.data_files)
        # The hub calls any lone split "train", so it is refused only to the run that also trains on it.
        lone = len(available) == 1 and (split == "train" or name not in data.paths("train"))
        chosen = str(available[0]) if lone else _choose_split(name, available, split)
        urls = list(builder.config.data_files[chosen])
        if not all(map(kind_of, urls)):
            return [Table(name, datasets.load_dataset(name, data.config_name, split=chosen, streaming=streaming))]
        locations = urls if streaming else datasets.DownloadManager().download(urls)
    except SnugpackError:
        raise
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise SnugpackError(f"{name} is no file or folder, and cannot be loaded from the hub: {reason}") from None
    return [File(url, str(location)) for url, location in zip(urls, locations, strict=True)]


def _choose_split(name: str, available: Collection[str], split: str) -> str:
    names = [str(part) for part in available]
    first, *others = choose(names, split, name)
    if (
        others
        and len(others) == len(names) - 1
        and not re.search("train" if split == "train" else "val|test|dev", first)
    ):
        raise SnugpackError(f"{name} has no {split} split, only {', '.join(names)}.")
    if others:
        say_once(f"{name}: reading the split {first}, and not {', '.join(others)}.")
    return first
