"""One reading of a source: into the cached store, or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from snugpack.data.cache import cached
from snugpack.data.files.find import find_source
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import Row
from snugpack.data.samples import as_row
from snugpack.data.store import Record, Store, write_store
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.too_long import LengthPolicy
from snugpack.errors import SnugpackError
from snugpack.notices import notice_scope, say_once
from snugpack.plan.sample import Sample
from snugpack.settings.data import Data

BATCH = 256  # rows tokenised in one call
_STREAM_LOOKAHEAD = 10_000  # rows of a stream searched for more bad ones, once it has to stop


class Reading(ABC):
    """``split`` is ``train`` or ``eval``. A subclass turns the source's rows into samples."""

    def __init__(self, data: Data, tokenizer: ExampleTokenizer, split: str = "train") -> None:
        name = data.train if split == "train" else data.eval
        if not name:
            raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
        self.streaming = data.streaming and split == "train"
        self.source = find_source(name, split=split, streaming=self.streaming, config_name=data.config_name)
        self.files = list(self.source.files) or [self.source.name]
        self.data, self.tokenizer = data, tokenizer
        self.policy = LengthPolicy(data.max_length, data.too_long)
        self.formats: dict[str, None] = {}
        self.findings = Findings(self.source.name, self.files)

    @abstractmethod
    def samples(self) -> Iterator[tuple[Row, list[Sample]]]:
        """What to train on as one row (a sample, or the samples of a pack), after the source's row that gave it."""

    @abstractmethod
    def key(self) -> object:
        """What else decides the result, beside the content, the tokenizer and the settings."""

    def facts(self) -> dict[str, Any]:
        account = asdict(self.policy.account)
        return {"format": ", ".join(self.formats), "too_long": account, "skipped_rows": self.findings.bad}

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        """The source's rows. Work on each inside ``with row:``, so that a bad one is noted and the next is read."""
        return self.source.rows(wanted, self.data.sample_by, self.findings)

    def records(self) -> Iterator[Record]:
        self.policy = LengthPolicy(self.data.max_length, self.data.too_long)
        self.findings = findings = Findings(self.source.name, self.files, skip=self.data.bad_rows == "skip")
        places, empty, searched = {name: place for place, name in enumerate(self.files)}, True, 0
        for row, samples in self.samples():
            if findings.skip or not findings.bad:
                empty = False
                yield Record(samples, places[row.file], row.number)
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
        for notice in self.findings.notices():
            say_once(notice)

    def store(self) -> Store:
        """Tokenise once. The key does not cover the name, so a renamed file is still known."""
        settings = replace(self.data, train=None, eval=None, eval_share=0.0, streaming=False)
        key = (self.source.fingerprint(), self.tokenizer.fingerprint(), settings, type(self).__name__, self.key())
        name = self.source.name

        def write(folder: Path) -> None:
            with notice_scope() as notices:
                write_store(folder, self.records(), lambda: {**self.facts(), "notices": notices, "name": name})

        with notice_scope():
            store = Store(cached(key, write), self.files)
            for notice in store.facts["notices"]:
                before = store.facts["name"]
                say_once(name + notice.removeprefix(before) if notice.startswith(before) else notice)
        return store


class Stream(IterableDataset):
    """Rows in file order, tokenised as they are needed."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        next(reading.records())  # a wrong layout shows before any weights are loaded

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        for record in islice(self.reading.records(), first, None, stride):
            yield as_row(record.samples)
