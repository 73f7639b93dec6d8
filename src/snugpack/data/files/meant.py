"""Which of the data files in a folder, or among a glob's matches, their owner means to be read."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from snugpack.data.files.findings import Findings
from snugpack.data.files.parse import File, kind_of, suffixes
from snugpack.data.files.source import Source
from snugpack.data.files.splits import choose, in_doubt, some
from snugpack.errors import BadFile, SnugpackError
from snugpack.settings.data import Data

_NOTES = re.compile(
    r"(.*[ _-])?(notes?|to-?do|change ?log|changes|contributing|scratch|log)([ _\d-]*| to self)", re.IGNORECASE
)
_BY_FIDELITY = ("json", "parquet", "workbook", "csv")  # a copy is read from the first of these that holds it
_ROLES = {"user", "human", "assistant", "gpt"}
_REMEDY = "List the files that you mean, or set data.every_file=true to read all."


def meant_files(
    folder: str, names: Sequence[str], split: str, whole: str, data: Data, *, named: bool = False
) -> list[str]:
    """``names`` are paths within ``folder``. If they were ``named`` by a glob, they may all be of another split."""
    if data.every_file:
        return list(names)
    texts = [name for name in names if kind_of(name) == "text"]
    is_mixed = len(texts) < len(names)
    notes = {name for name in texts if (found := _NOTES.fullmatch(_stem(name))) and (is_mixed or not found[1])}
    names = [name for name in names if name not in notes] or names
    doubtful = in_doubt(names) if split == "train" else []
    if doubtful:
        raise SnugpackError(
            f"{whole} holds {some(doubtful)}, and the names do not tell whether to train on that. "
            f"Give what is held out as data.eval. {_REMEDY}"
        )
    try:
        names = choose(names, split, whole)
    except BadFile:
        if not named:
            raise
    texts = [name for name in names if kind_of(name) == "text"]
    if texts and any(kind_of(name) not in ("text", None) for name in names):
        raise SnugpackError(f"{whole} holds plain text beside its rows: {some(texts)}. It may be notes. {_REMEDY}")
    names = _without_equal_files(folder, names)
    copies = set(_copies(folder, names, whole, data))
    return [name for name in names if name not in copies]


def _without_equal_files(folder: str, names: Sequence[str]) -> list[str]:
    """Of files with the very same bytes, such as ``data.csv`` and ``data (1).csv``, the shortest name stays."""
    by_size: dict[int, list[str]] = {}
    for name in sorted(names, key=len):
        path = os.path.join(folder, name)
        if os.path.isfile(path) and kind_of(name) != "text":
            by_size.setdefault(os.path.getsize(path), []).append(name)
    copies = set()
    for alike in (own for own in by_size.values() if len(own) > 1):
        digests = {name: Source(name, [File(name, os.path.join(folder, name))]).digest() for name in reversed(alike)}
        copies |= set(alike) - set({digest: name for name, digest in digests.items()}.values())
    return [name for name in names if name not in copies]


def _copies(folder: str, names: Sequence[str], whole: str, data: Data) -> Iterator[str]:
    """Yield the files all of whose rows are also in files of a more faithful format."""
    tables = [name for name in names if kind_of(name) in _BY_FIDELITY and os.path.isfile(os.path.join(folder, name))]
    endings = sorted({suffixes(name) for name in tables}, key=_fidelity)
    if len(endings) < 2:
        return
    rows = {name: _Fingerprints(os.path.join(folder, name), data) for name in tables}
    kept: list[str] = []
    for ending in endings:
        earlier = list(kept)
        for name in (name for name in tables if suffixes(name) == ending):
            share = rows[name].share_within([rows[other] for other in earlier])
            namesakes = [other for other in earlier if _stem(other).lower() == _stem(name).lower()]
            if share == 1:
                yield name
            elif share > 0.5 or any(len(rows[other]) == len(rows[name]) and not share for other in namesakes):
                raise SnugpackError(
                    f"{whole}: {name} may be a copy of {some(namesakes or earlier)}, but their rows differ. {_REMEDY}"
                )
            else:
                kept.append(name)


def _fidelity(ending: tuple[str, str | None]) -> tuple[int, bool, str]:
    return _BY_FIDELITY.index(str(kind_of(f"a{ending[0]}"))), ending[0] != ".jsonl", str(ending[1] or "") + ending[0]


def _stem(name: str) -> str:
    return os.path.basename(name).partition(".")[0]


class _Fingerprints:
    """For each row of a file, a hash of the words in each cell. Exports change all but the words."""

    def __init__(self, path: str, data: Data) -> None:
        source = Source(path, [File(path, path, data.encoding)])
        self._columns: dict[str, dict[int, int]] = {}
        self._wholes: list[int] = []  # of all a row's words but its keys and roles, which differ from layout to layout
        self._count = 0
        with suppress(BadFile):  # the reading proper reports it
            for row in source.rows(findings=Findings(path, [path], skip=True)):
                for column, value in row.fields.items():
                    self._columns.setdefault(column, {})[self._count] = hash(tuple(sorted(_words(value))))
                self._wholes.append(hash(tuple(sorted(set(_words(row.fields, keys=False)) - _ROLES))))
                self._count += 1

    def __len__(self) -> int:
        return self._count

    def share_within(self, others: Sequence["_Fingerprints"]) -> float:
        """Return the share of the rows that some other file has too, by the columns that both have."""
        found: set[int] = set()
        for other in others:
            common = sorted(self._columns.keys() & other._columns.keys())
            if 2 * len(common) > min(len(self._columns), len(other._columns)):
                theirs = set(other._rows(common))
                found |= {number for number, row in enumerate(self._rows(common)) if row in theirs}
            else:
                wholes = set(other._wholes)
                found |= {number for number, row in enumerate(self._wholes) if row in wholes}
        return len(found) / max(1, len(self))

    def _rows(self, columns: Sequence[str]) -> Iterator[tuple[int, ...]]:
        blank = hash(())
        return (tuple(self._columns[name].get(number, blank) for name in columns) for number in range(len(self)))


def _words(value: Any, *, keys: bool = True) -> list[str]:
    waiting, words = [value], []
    while waiting:
        one = waiting.pop()
        if isinstance(one, dict):
            waiting += [part for pair in one.items() if pair[1] is not None for part in pair[not keys :]]
        elif isinstance(one, list):
            waiting += one
        elif one is not None:
            words += re.findall(r"\w+", str(one).lower())
    return words
