"""Samples in flat files, which are memory-mapped."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from snugpack.data.groups import NO_GROUP, found_groups
from snugpack.data.parser import as_row
from snugpack.data.samples import Facts, Samples
from snugpack.data.too_long import Account
from snugpack.plan.sample import NOTHING, Sample, TokenPath
from snugpack.vision.table import PictureTable, PictureWriter


class Record(NamedTuple):
    """One row to train on: a sample, or the samples of a pack, which have one path each."""

    samples: list[Sample]
    file: int
    number: int
    group: int = NO_GROUP  # for its value in the column that ties rows together


class Store(Samples):
    """Rows of tokens. ``files`` names their sources.

    ``extras`` is for a task to fill: arrays with an entry for each row, which the row's samples then carry.
    ``names`` has the named source of each file, if there are any.
    """

    def __init__(
        self,
        folder: Path,
        files: Sequence[str],
        chosen: np.ndarray | None = None,
        extras: dict[str, np.ndarray] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.folder, self.files, self.extras, self._chosen = folder, files, extras or {}, chosen
        self._names = names
        stored = json.loads((folder / "facts.json").read_text())
        self._shift, facts = stored["shift"], stored["facts"]
        self.facts = Facts(**facts | {"too_long": Account(**facts["too_long"])})
        self._columns = {name: self._map(name, np.int32) for name in stored["columns"]}  # one value a token
        self._offsets = self._map("offsets", np.int64)  # where each path starts, and the last ends
        self._all_rows = self._map("rows", np.int64).reshape(-1, 5)  # first path, paths, samples, file, number
        self._rows = self._all_rows if chosen is None else self._all_rows[chosen]
        self._pictures = PictureTable(folder) if self.facts.pictures else None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        paths, extras = self.paths(index), {name: values[index] for name, values in self.extras.items()}
        groups = [tuple(paths)] if self._rows[index, 2] == 1 else [(path,) for path in paths]
        return as_row([Sample(group, extras) for group in groups])

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker maps the files itself."""
        return Store, (self.folder, self.files, self._chosen, self.extras, self._names)

    def paths(self, index: int) -> list[TokenPath]:
        first, count = self._rows[index, :2].tolist()
        return [self._path(number) for number in range(first, first + count)]

    def picture_paths(self) -> list[TokenPath]:
        """Return a path with the smallest picture and one with the largest, if there are pictures."""
        return [self._path(number) for number in self._pictures.extremes()] if self._pictures else []

    def changed_pictures(self) -> object:
        """Return what has happened to the pictures' files since they were stored, if anything."""
        return self._pictures and self._pictures.changes()

    def where(self, index: int) -> str:
        file, number = self._rows[index, 3:].tolist()
        return f"{self.files[file]}, row {number}"

    @property
    def sources(self) -> np.ndarray:
        """For each row, the file (by place in ``files``) and the row number that it came from."""
        return self._rows[:, 3:]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each row's longest path."""
        longest = np.maximum.reduceat(np.diff(self._offsets), self._all_rows[:, 0])
        return longest if self._chosen is None else longest[self._chosen]

    def totals(self) -> dict[str, int]:
        first, count, samples = self._rows[:, :3].T
        supervised = np.r_[0, np.cumsum(self._map("supervised", np.int64))]
        return {
            "samples": int(samples.sum()),
            "tokens": int((self._offsets[first + count] - self._offsets[first]).sum()),
            "supervised_tokens": int((supervised[first + count] - supervised[first]).sum()),
        }

    def fingerprint(self) -> str:
        """It covers the tokens and the rows chosen, however they came to be. Stored DPO scores depend on it."""
        digest = hashlib.sha256(self._rows[:, :2].tobytes())
        for values in *self._columns.values(), self._offsets:
            digest.update(values.data)
        digest.update(self._pictures.content() if self._pictures else b"")
        return digest.hexdigest()

    def origins(self) -> np.ndarray:
        """The pieces of a sample that was split count as one."""
        return (self.sources[:, 0] << 40) + self.sources[:, 1]

    def groups(self, split_by: str | None = None) -> np.ndarray:
        values = self._map("groups", np.int64)
        values = values if self._chosen is None else values[self._chosen]
        if split_by is None:
            return found_groups(_LongestPaths(self), values, self.origins())
        return np.unique(self.origins() if (values == NO_GROUP).all() else values, return_inverse=True)[1]

    def shuffled(self, groups: np.ndarray, seed: int) -> np.ndarray:
        return groups[np.argsort(np.random.default_rng(seed).permutation(len(groups)))]

    @property
    def source_names(self) -> list[str]:
        return list(dict.fromkeys(self._names))

    def source_places(self) -> np.ndarray:
        places = [self.source_names.index(name) for name in self._names] or [0] * len(self.files)
        return np.array(places)[self.sources[:, 0]]

    def flat(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return all stored tokens, and where among them each path of these rows starts and ends."""
        first, count = self._rows[:, :2].T
        paths = np.repeat(first - (np.cumsum(count) - count), count) + np.arange(count.sum())
        return self._columns["tokens"], self._offsets[paths], self._offsets[paths + 1]

    def select(self, rows: np.ndarray) -> "Store":
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Store(self.folder, self.files, rows if self._chosen is None else self._chosen[rows], extras, self._names)

    def _path(self, number: int) -> TokenPath:
        span = slice(*self._offsets[number : number + 2].tolist())
        columns = {name: values[span] for name, values in self._columns.items()}
        tokens, labels = columns.pop("tokens"), columns.pop("labels", NOTHING)
        pictures = self._pictures.of(number) if self._pictures else ()
        return TokenPath(tokens, labels, columns=columns, shift=self._shift, pictures=pictures)

    def _map(self, name: str, dtype: type) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype=dtype, mode="r"))


class _LongestPaths(Sequence[TokenPath]):
    """Each row's, read when it is asked for."""

    def __init__(self, rows: Store) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return max(self._rows.paths(index), key=len)


def write_store(folder: Path, records: Iterable[Record], facts: Callable[[], Facts]) -> None:
    """``facts`` is asked once all records have been read. A path that lacks a column of the others gets zeros."""
    offsets, supervised, rows, groups = array("q", [0]), array("q"), array("q"), array("q")
    streams: dict[str, IO[bytes]] = {}
    ends: dict[str, int] = {}  # the tokens written to each; asking the stream would be a system call
    shift, pictures = 1, PictureWriter(folder)
    with ExitStack() as stack:
        for record in records:
            paths = [path for sample in record.samples for path in sample.paths]
            rows.extend((len(supervised), len(paths), len(record.samples), record.file, record.number))
            groups.append(record.group)
            for path in paths:
                columns = {"tokens": path.tokens, **({"labels": path.labels} if len(path.labels) else {})}
                for name, values in {**columns, **path.columns}.items():
                    if name not in streams:
                        streams[name] = stack.enter_context(open(folder / name, "wb"))
                    if ends.get(name, 0) != offsets[-1]:
                        streams[name].seek(4 * offsets[-1])
                    ends[name] = offsets[-1] + len(values)
                    streams[name].write(values.astype(np.int32, copy=False).tobytes())
                for picture in path.pictures:
                    pictures.add(len(supervised), picture)
                offsets.append(offsets[-1] + len(path))
                shift = path.shift
                supervised.append(int(np.count_nonzero(path.labels[shift:] >= 0)))
        for stream in streams.values():
            stream.truncate(4 * offsets[-1])
    for name, numbers in ("offsets", offsets), ("supervised", supervised), ("rows", rows), ("groups", groups):
        (folder / name).write_bytes(numbers.tobytes())
    found = asdict(replace(facts(), pictures=pictures.close()))
    stored = {"columns": list(streams), "shift": shift, "facts": found}
    (folder / "facts.json").write_text(json.dumps(stored))


@contextmanager
def temporary(records: Iterable[Record], facts: Callable[[], Facts], files: Sequence[str]) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_store(Path(folder), records, facts)
        yield Store(Path(folder), files)
