"""Tokenised rows in flat files, which are memory-mapped."""

import copy
import hashlib
import json
import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from snugpack.data.encode import Part

FORMAT = 1
"""Part of every cache key, so raise it whenever the files or the tokenisation change."""


class Record(NamedTuple):
    """One row to train on: the paths of a sample (``branches``), or the samples of a pack."""

    parts: list[Part]
    branches: bool
    file: int
    number: int


def as_row(parts: Sequence[Part], branches: bool) -> dict[str, Any]:
    if len(parts) == 1:
        return {"input_ids": parts[0].tokens, "labels": parts[0].labels}
    tokens, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    return {"input_ids": tokens, "labels": labels, "seq_lengths": [len(p.tokens) for p in parts], "branches": branches}


class Store:
    """A data set of rows for the trainer. ``files`` names the sources, and ``facts`` is what was stored with it."""

    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        self.folder, self.files = folder, files
        self.facts = json.loads((folder / "facts.json").read_text())
        self._tokens, self._labels = self._map("tokens", np.int32), self._map("labels", np.int32)
        self._offsets = self._map("offsets", np.int64)  # where each part starts, and the last ends
        self._rows = self._map("rows", np.int64).reshape(-1, 5)  # first part, parts, branches, file, number

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return as_row(self.parts(index), bool(self._rows[index, 2]))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.folder, self.files, np.array(self._rows)  # a loader's worker maps the files for itself

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Store.__init__(self, *state[:2])
        self._rows = state[2]

    def parts(self, index: int) -> list[Part]:
        first, count = self._rows[index, :2].tolist()
        spans = map(slice, self._offsets[first : first + count], self._offsets[first + 1 : first + count + 1])
        return [Part(self._tokens[span], self._labels[span]) for span in spans]

    def where(self, index: int) -> str:
        file, number = self._rows[index, 3:].tolist()
        return f"{self.files[file]}, row {number}"

    @property
    def sources(self) -> np.ndarray:
        """For each row, the file (by place in ``files``) and the row number that it came from."""
        return self._rows[:, 3:]

    @property
    def lengths(self) -> np.ndarray:
        """Each row's longest path."""
        longest = np.maximum.reduceat(np.diff(self._offsets), self._all_firsts())
        return longest[np.searchsorted(self._all_firsts(), self._rows[:, 0])]

    def totals(self) -> dict[str, int]:
        first, count, branches = self._rows[:, :3].T
        supervised = np.r_[0, np.cumsum(self._map("supervised", np.int64))]
        return {
            "samples": int(np.where(branches, 1, count).sum()),
            "tokens": int((self._offsets[first + count] - self._offsets[first]).sum()),
            "supervised_tokens": int((supervised[first + count] - supervised[first]).sum()),
        }

    def fingerprint(self) -> str:
        """Of the tokens and the rows chosen, however they came to be."""
        digest = hashlib.sha256(self._rows[:, :2].tobytes())
        for values in self._tokens, self._labels, self._offsets:
            digest.update(values.data)
        return digest.hexdigest()

    def select(self, chosen: np.ndarray) -> Self:
        subset = copy.copy(self)
        subset._rows = self._rows[chosen]
        return subset

    def _all_firsts(self) -> np.ndarray:
        return np.array(self._map("rows", np.int64)[::5])

    def _map(self, name: str, dtype: type) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype=dtype, mode="r"))


def write_store(folder: Path, records: Iterable[Record], facts: Callable[[], dict[str, Any]]) -> None:
    """``facts`` is asked once all records have been read."""
    offsets, supervised, rows = array("q", [0]), array("q"), array("q")
    with open(folder / "tokens", "wb") as tokens, open(folder / "labels", "wb") as labels:
        for record in records:
            rows.extend((len(supervised), len(record.parts), record.branches, record.file, record.number))
            for part in record.parts:
                tokens.write(part.tokens.astype(np.int32, copy=False).tobytes())
                labels.write(part.labels.astype(np.int32, copy=False).tobytes())
                offsets.append(offsets[-1] + len(part.tokens))
                supervised.append(int(np.count_nonzero(part.labels[1:] >= 0)))
    for name, values in ("offsets", offsets), ("supervised", supervised), ("rows", rows):
        (folder / name).write_bytes(values.tobytes())
    (folder / "facts.json").write_text(json.dumps(facts()))


@contextmanager
def temporary(records: Iterable[Record], facts: Callable[[], dict[str, Any]], files: Sequence[str]) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_store(Path(folder), records, facts)
        yield Store(Path(folder), files)


def cache_folder() -> Path:
    return Path(os.environ.get("SNUGPACK_CACHE") or user_cache_path("snugpack"))


def cached(key: str, write: Callable[[Path], None]) -> Path:
    """The folder for ``key``. One process writes it while the others wait, and it appears only when whole."""
    folder = cache_folder() / "text" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            staging = folder.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                write(staging)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return folder
