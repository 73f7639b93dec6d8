"""From what ``data.train`` or ``data.eval`` names to a source: files, folders, globs and data sets on the hub."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from snugpack.data.files.folder import folder_files, glob_files, glob_matches
from snugpack.data.files.parse import ENDINGS, File, kind_of
from snugpack.data.files.row import Row, column_name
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
            for part in (
                part for found in _parts(name, data, split, streaming) for part in _sheets(found, data, split)
            ):
                real = os.path.realpath(part.label)
                first = owners.setdefault(real, owner)
                if first != owner:
                    raise SnugpackError(f"{part.name} is in two sources, {first} and {owner}. Keep it in one.")
                parts.setdefault(real, part)
    if split == "eval":
        _check_held_out(data, parts)
    return Source(
        data.name(split),
        list(parts.values()),
        list(owners.values()) if named else [],
        [*map(column_name, data.ignored)],
    )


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
    both = [parts[real].name for real in unnamed if real in trained and kind_of(parts[real].name) != "workbook"]
    if both:
        raise SnugpackError(
            f"data.eval={data.name('eval')} includes {some(both)}, which data.train trains on. "
            "Name the file to evaluate on, or hold some rows out with data.eval_share."
        )


class _Evaluated:
    """What ``data.eval`` names. A folder or a glob in ``data.train`` does not mean that, unless it lies inside it."""

    def __init__(self, data: Data, name: str) -> None:
        paths = {Path(path).resolve() for given in data.paths("eval") for path in _local(os.path.expanduser(given))}
        self._paths = paths - {Path(name).resolve(), *Path(name).resolve().parents}

    def __contains__(self, path: object) -> bool:
        real = Path(str(path)).resolve()
        return bool(self._paths) and not self._paths.isdisjoint((real, *real.parents))


def _sheets(part: File | Table, data: Data, split: str) -> list[File | Table]:
    """Return a file with its encoding; or for a workbook, one part for each sheet that is read."""
    if isinstance(part, Table):
        return [part]
    part = replace(part, encoding=data.encoding)
    if kind_of(part.name) != "workbook":
        return [part]
    from snugpack.data.files.workbook import sheets_to_read

    with part.open() as binary:
        titles = sheets_to_read(binary, part.name, split, data.config_name)
    return [replace(part, sheet=title, has_other_sheets=len(titles) > 1) for title in titles]


def _local(name: str) -> list[str]:
    return [name] if os.path.exists(name) else glob_matches(name) if re.search(r"[*?[]", name) else []


def _parts(name: str, data: Data, split: str, streaming: bool) -> list[File | Table]:
    path, held = Path(name), _Evaluated(data, name) if split == "train" else ()
    if os.path.isdir(name):
        if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
            return [_saved(name, split)]
        return [File(file, file) for file in folder_files(name, split, data, held)]
    if os.path.exists(name):
        if not kind_of(name):
            raise SnugpackError(f"{name} does not end in one of {ENDINGS}. Save it as one of those.")
        return [File(name, name)]
    matches = "://" not in name and _local(name) and glob_files(name, split, data, held)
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
    chosen = choose(names, split, name)
    first, *others = sorted(chosen, key=lambda one: "train" not in one) if split == "train" else chosen
    if (
        others
        and len(others) == len(names) - 1
        and not re.search("train" if split == "train" else "val|test|dev", first)
    ):
        raise SnugpackError(f"{name} has no {split} split, only {', '.join(names)}.")
    if others:
        say_once(f"{name}: reading the split {first}, and not {', '.join(others)}.")
    return first
