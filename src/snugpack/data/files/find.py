"""Rows from a file, a folder or a data set on the hub."""

import hashlib
import os
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from snugpack.data.files import parse
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import Row, column_name
from snugpack.errors import SnugpackError, nearest
from snugpack.notices import say_once

_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "table", ".tsv": "table"}
_KINDS |= {".txt": "text", ".text": "text", ".md": "text", ".parquet": "parquet"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_SPLITS = {"train": ("train", "training"), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
_NOT_DATA = re.compile(r"(readme|license|licence|notice|dataset_infos?)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """Files that we read ourselves, by name and location; or else a ``datasets`` table."""

    name: str
    files: dict[str, str]
    table: Any = None

    def rows(
        self, wanted: Collection[str] = (), sample_by: str = "line", findings: Findings | None = None
    ) -> Iterator[Row]:
        """``wanted`` holds the column names that the caller could use, by which a table's header is found."""
        for row in self._rows(wanted, sample_by):
            if findings is not None:
                findings.rows += 1
                row.findings = findings
            yield row

    def _rows(self, wanted: Collection[str], sample_by: str) -> Iterator[Row]:
        names = {column_name(name) for name in wanted}
        for number, fields in enumerate(() if self.table is None else self.table, 1):
            yield Row.of(parse.without_nulls(fields), self.name, number)
        for name, location in self.files.items():
            rows = _file_rows(name, location, names, sample_by)
            yield from (row for row in rows if any(value not in (None, "") for value in row.fields.values()))

    def fingerprint(self) -> str:
        """Changes whenever the content does. Not for a stream."""
        digest = hashlib.sha256(b"" if self.table is None else self.table._fingerprint.encode())
        locations = [*self.files.values(), *(entry["filename"] for entry in getattr(self.table, "cache_files", ()))]
        digest.update(repr([_kind(name) for name in self.files]).encode())
        for location in locations:
            with open(location, "rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


def read_rows(name: str, *, wanted: Collection[str] = (), split: str = "train") -> Iterator[Row]:
    return find_source(name, split=split).rows(wanted)


def find_source(name: str, *, split: str = "train", streaming: bool = False, config_name: str | None = None) -> Source:
    """``split`` is ``train`` or ``eval``. It chooses among a folder's or a data set's parts, if they are so named."""
    path = Path(name).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        import datasets

        saved = datasets.load_from_disk(str(path))
        return Source(name, {}, saved[_choose_split(name, saved, split)] if isinstance(saved, dict) else saved)
    if path.is_dir():
        return Source(name, {os.path.join(name, file): str(path / file) for file in _folder_files(path, split)})
    if path.exists():
        if not _kind(name):
            raise SnugpackError(f"{name} does not end in one of {', '.join(_KINDS)}. Save it as one of those.")
        return Source(name, {name: str(path)})
    if _kind(name) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        neighbours = [str(path.with_name(file)) for file in os.listdir(path.parent)] if path.parent.is_dir() else []
        raise SnugpackError(f"There is no file or folder {name}.{nearest(str(path), neighbours)}")
    return _hub_source(name, split, streaming, config_name)


def _hub_source(name: str, split: str, streaming: bool, config_name: str | None) -> Source:
    """``datasets`` finds and fetches the files, but its JSON and CSV loaders retype values, so we parse those."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config_name)
        chosen = _choose_split(name, builder.config.data_files, split)
        urls = list(builder.config.data_files[chosen])
        if not all(map(_kind, urls)):
            return Source(name, {}, datasets.load_dataset(name, config_name, split=chosen, streaming=streaming))
        locations = urls if streaming else datasets.DownloadManager().download(urls)
    except SnugpackError:
        raise
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise SnugpackError(f"{name} is no file or folder, and cannot be loaded from the hub: {reason}") from None
    return Source(name, dict(zip(urls, map(str, locations), strict=True)))


def _choose_split(name: str, available: Collection[str], split: str) -> str:
    names = [str(part) for part in available]
    for word in _SPLITS[split]:
        if matches := [part for part in names if word in re.split(r"[^a-z]+", part.lower())]:
            return matches[0]
    if len(names) > 1:
        raise SnugpackError(f"{name} has no {_SPLITS[split][0]} split, only {', '.join(names)}.")
    return names[0]


def _folder_files(folder: Path, split: str) -> list[str]:
    everything = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [
        file.as_posix()
        for file in everything
        if not any(part.startswith((".", "__MACOSX")) for part in file.parts) and not _NOT_DATA.match(file.name)
    ]
    files = [file for file in visible if _kind(file)]
    if not files:
        raise SnugpackError(f"{folder} holds no file that ends in one of {', '.join(_KINDS)}.")

    def part_of(file: str) -> str | None:
        """As in ``train.csv``, ``train-00001.parquet`` or ``train/a.txt``; but ``train_times.txt`` is no split."""
        parts = (re.fullmatch(r"([a-z]+)([-_.]?\d[-\dof]*)?(\..*)?", part) for part in file.lower().split("/"))
        return next((part[1] for part in parts if part and any(part[1] in words for words in _SPLITS.values())), None)

    parts = {file: part_of(file) for file in files}
    if set(parts.values()) & set(_SPLITS["train"]):
        word = next((word for word in _SPLITS[split] if word in parts.values()), None)
        files = [file for file in files if parts[file] == word] or files
    if unread := sorted(set(visible) - set(files)):
        say_once(f"{folder}: reading {len(files):,} of {len(visible):,} files, and not, for example, {unread[0]}.")
    return files


def _suffixes(name: str) -> tuple[str, str | None]:
    path = PurePosixPath(name.lower())
    compression = _COMPRESSIONS.get(path.suffix)
    return (path.with_suffix("") if compression else path).suffix, compression


def _kind(name: str) -> str | None:
    return _KINDS.get(_suffixes(name)[0])


def _file_rows(name: str, location: str, wanted: Collection[str], sample_by: str) -> Iterator[Row]:
    kind, remote = _kind(name), "://" in location
    system, path = fsspec.url_to_fs(location) if remote else (fsspec.filesystem("file"), location)
    if kind == "parquet":
        from snugpack.data.files.packs import check_packs_version

        if not remote:
            check_packs_version(Path(path))
        with system.open(path, "rb") as binary:
            yield from parse.read_parquet(binary, name)
        return
    try:
        with system.open(path, "rt", compression=_suffixes(name)[1], encoding="utf-8-sig") as stream:
            if kind == "text":
                yield from parse.read_text(stream, name, sample_by)
            else:
                yield from (parse.read_json if kind == "json" else parse.read_table)(stream, name, wanted)
    except UnicodeDecodeError:
        with system.open(path, "rb", compression=_suffixes(name)[1]) as binary:
            number = next(n for n, line in enumerate(binary, 1) if line.decode(errors="ignore").encode() != line)
        raise SnugpackError(
            f"{name}, row {number}: not UTF-8 text. Save the file as UTF-8 (in Excel, CSV UTF-8)."
        ) from None
    except (EOFError, OSError, zlib.error) as error:
        raise SnugpackError(f"Cannot read {name}: {error}") from None
