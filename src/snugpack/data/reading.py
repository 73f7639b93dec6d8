"""One reading of a source: into the cached store, or as a stream."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from snugpack.data.cache import cached
from snugpack.data.files.find import source_of
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import Row, column_name
from snugpack.data.files.source import Source
from snugpack.data.groups import NO_GROUP, group_column
from snugpack.data.parser import as_row
from snugpack.data.samples import Facts
from snugpack.data.selection import Exchange, Selection
from snugpack.data.store import Record, Store, write_store
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.too_long import LengthPolicy
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.notices import notice_scope, say_once
from snugpack.plan.sample import Sample
from snugpack.settings.data import Data

_FIRST_READING = "reading.json"
BATCH = 256  # rows tokenised in one call
_STREAM_LOOKAHEAD = 10_000  # rows of a stream searched for more bad ones, once it has to stop


@dataclass(frozen=True)
class _FirstReading:
    """What the cache keeps of the reading that filled it."""

    notices: list[str]
    names: list[str]  # of the source and its files
    origin: list[str]
    watched: dict[str, str]  # the state of each picture's file that a bad row names


def findings_for(source: Source, data: Data) -> Findings:
    return Findings(source.name, source.files, skip=data.bad_rows == "skip", as_stored=data.as_stored)


class Reading(ABC):
    """``split`` is ``train`` or ``eval``. A subclass turns the source's rows into samples."""

    def __init__(self, data: Data, tokenizer: ExampleTokenizer, split: str = "train") -> None:
        self.streaming = data.streaming and split == "train"
        self.source = source_of(data, split, streaming=self.streaming)
        self.files = self.source.files
        self.data, self.tokenizer = data, tokenizer
        self.policy = LengthPolicy(data.max_length, data.too_long)
        self.formats: dict[str, None] = {}
        self._which = split
        self.findings = findings_for(self.source, data)

    @abstractmethod
    def samples(self) -> Iterator[tuple[Row, list[Sample]]]:
        """What to train on as one row (a sample, or the samples of a pack), after the source's row that gave it."""

    @abstractmethod
    def key(self) -> object:
        """What else decides the result, beside the content, the tokenizer and the settings."""

    def facts(self) -> Facts:
        return Facts(
            format=", ".join(self.formats),
            too_long=self.policy.account,
            skipped_rows=self.findings.bad,
            content=self._content,
        )

    @cached_property
    def _content(self) -> str:
        return self.source.digest(streaming=self.streaming)

    def rows(self, wanted: Collection[str], exchange: Exchange = lambda row: None) -> Iterator[Row]:
        """Yield the rows that are meant. Work on each inside ``with row:``, so that a bad one is noted."""
        selection = Selection(self.source, self.data, self._which, wanted, exchange, streaming=self.streaming)
        for row in selection.rows(self.findings):
            if not self.data.split_by:
                yield row
                continue
            with row:
                self._group(row)
                yield row

    def _group(self, row: Row) -> int:
        column = group_column(row, self.data.split_by)
        if column is None:
            return NO_GROUP
        self.findings.used.add(column)
        return row.group(column)

    def records(self) -> Iterator[Record]:
        self.policy = LengthPolicy(self.data.max_length, self.data.too_long)
        self.findings = findings = findings_for(self.source, self.data)
        places, empty, searched = {name: place for place, name in enumerate(self.files)}, True, 0
        for row, samples in self.samples():
            if findings.skip or not findings.bad:
                empty = False
                yield Record(samples, places[row.file], row.number, self._group(row))
            elif self.streaming and (searched := searched + 1) > _STREAM_LOOKAHEAD:
                raise findings.refusal(whole=False)
        if findings.bad and (empty or not findings.skip):
            raise findings.refusal()
        self.report()
        if empty:
            raise SnugpackError(f"{self.source.name} has no samples{' left' if self.formats else ''} to train on.")

    def remark(self, remark: str, row: Row) -> None:
        self.findings.remark(remark, (row.file, row.number))

    def report(self) -> None:
        if self.policy.account.samples_touched:
            say_once(f"{self.source.name}: {self.policy.report()}")
        for notice in self.findings.notices(("label", "labels", column_name(self.data.columns.label or ""))):
            say_once(notice)

    def store(self) -> Store:
        """Tokenise once. The key does not cover the name, so a renamed file is still known."""
        stamps, self._content = self.source.stamps(), self.source.digest()
        arguments = dict(sorted(self.data.template_args.items()))
        unread: dict[str, Any] = {"train": None, "weights": None, "eval": None, "eval_share": 0.0, "split_by": None}
        settings = replace(self.data, **unread, streaming=False, template_args=arguments), self.data.split_by
        content = self._content, self.source.kinds(), self._which
        key: object = (content, self.tokenizer.fingerprint(), settings, type(self).__name__, self.key())
        names = [self.source.name, *self.files]
        origin = [os.path.abspath(place) for place in (*self.files, "")]  # where a picture's path may start

        def write(folder: Path) -> None:
            with notice_scope() as notices:
                write_store(folder, self.records(), self.facts)
            first = _FirstReading(notices, names, origin, _states(self.findings.watched))
            (folder / _FIRST_READING).write_text(json.dumps(asdict(first)))
            if self.source.stamps() != stamps or self.source.digest() != self._content:
                raise SnugpackError(
                    f"{self.source.name} changed while it was being read. Start again once it is whole."
                )

        with notice_scope():
            while True:
                store = Store(cached(key, write), self.files, names=self.source.names)
                first = _FirstReading(**read_json(store.folder / _FIRST_READING))
                changed = _changed_files(store, first, origin)
                if not changed:
                    break
                key = (key, changed)  # the key covers the rows, but not the files that they name
            for notice in first.notices:
                say_once(_renamed(notice, dict(zip(first.names, names, strict=True))))
        return store


def _states(paths: Collection[str]) -> dict[str, str]:
    states = dict.fromkeys(sorted(paths), "missing")
    for path in states:
        with suppress(OSError, ValueError):
            stat = os.stat(path)
            states[path] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_mode}"
    return states


def _changed_files(store: Store, first: _FirstReading, origin: list[str]) -> object:
    """Return what differs in the files that the rows name, if anything. Rows name them relative to their own file."""
    if origin != first.origin and (store.facts.pictures or first.watched):
        return origin
    states = _states(first.watched)
    return store.changed_pictures() or (states if states != first.watched else None)


def _renamed(notice: str, names: dict[str, str]) -> str:
    """Return a stored notice, with the names that its files have today."""
    before = "|".join(re.escape(old) for old, new in names.items() if old != new)
    return re.sub(rf"(?<!\S)({before})(?=:|, row )", lambda match: names[match[1]], notice) if before else notice


class Stream(IterableDataset):
    """Rows in file order, tokenised as they are needed."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        next(reading.records())  # a wrong layout shows before any weights are loaded
        unused = reading.findings.unused()
        if unused:
            say_once(unused)

    @property
    def facts(self) -> Facts:
        """What the rows have shown so far."""
        return self.reading.facts()

    def fingerprint(self) -> None:
        """A stream's tokens are not known in advance."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Training seldom reaches a stream's end, so the findings are also told when it is left."""
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        try:
            for record in islice(self.reading.records(), first, None, stride):
                yield as_row(record.samples)
        except GeneratorExit:
            if not first:
                self.reading.report()
            raise
