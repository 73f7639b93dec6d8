"""From ``data.*`` to the rows that a text task trains on."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from snugpack.data import store
from snugpack.data.encode import Encoder, Part
from snugpack.data.formats import (
    Chat,
    Example,
    Plain,
    Tokens,
    column_names,
    recognise_pairs,
    recognise_samples,
    with_formats,
)
from snugpack.data.row import Row
from snugpack.data.rows import Source, find_source
from snugpack.data.store import Record, Store
from snugpack.data.too_long import Account, Limit
from snugpack.errors import SnugpackError, recording_notices, say_once
from snugpack.settings.data import Data

_BATCH = 256  # rows tokenised in one call
_MOST_NAMED = 100  # rows named in one notice


@dataclass
class Reading:
    """One reading of a source. ``pairs`` reads preferences, as samples of two paths."""

    source: Source
    data: Data
    encoder: Encoder
    pairs: bool = False
    account: Account = field(default_factory=Account)
    formats: dict[str, None] = field(default_factory=dict)
    chat: bool = False
    remarks: dict[str, list[str]] = field(default_factory=dict)

    @property
    def files(self) -> list[str]:
        return list(self.source.files) or [self.source.name]

    def examples(self) -> Iterator[tuple[Row, tuple[Example, ...]]]:
        rows = self.source.rows(column_names(self.data), self.data.sample_by)
        for row, layout in with_formats(rows, self.data, recognise_pairs if self.pairs else recognise_samples):
            self.formats[layout.name] = None
            yield row, layout.read(row)

    def records(self) -> Iterator[Record]:
        self.account, self.remarks = Account(), {}
        limit = Limit(self.data.max_length, self.data.too_long, self.encoder, self.account)
        files = {name: place for place, name in enumerate(self.files)}
        examples, count = self.examples(), 0
        while batch := list(islice(examples, _BATCH)):
            self.encoder.read_ahead(example for _, own in batch for example in own)
            for row, own in batch:
                self.chat |= isinstance(own[0], Chat)
                try:
                    made = self._pair(row, own, limit) if self.pairs else self._samples(row, own[0], limit)
                except SnugpackError as error:
                    row.fail(str(error))
                count += len(made)
                yield from (Record(parts, branches, files[row.file], row.number) for parts, branches in made)
        self.report()
        if not count:
            raise SnugpackError(f"{self.source.name} has no samples{' left' if self.formats else ''} to train on.")

    def report(self) -> None:
        if self.account.samples_touched:
            say_once(f"{self.source.name}: {self.account.sentence(self.data.max_length, self.data.too_long)}")
        for remark, rows in self.remarks.items():
            more = f" and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
            say_once(f"{self.source.name}: {remark} ({len(rows):,}): {', '.join(rows[:_MOST_NAMED])}{more}.")

    def facts(self) -> dict[str, Any]:
        return {"format": ", ".join(self.formats), "chat": self.chat, "too_long": asdict(self.account)}

    def _samples(self, row: Row, example: Example, limit: Limit) -> list[tuple[list[Part], bool]]:
        parts = self.encoder.parts(example)
        if _is_empty(example):
            self._remark("empty answers, which teach the model to say nothing", row)
        if not isinstance(example, Tokens) or example.sizes is None:
            return [(sample, True) for sample in limit.apply(example, parts)]
        pack = [piece for part in parts for (piece,) in limit.apply(example, [part])]
        return [(pack, False)] if pack else []

    def _pair(self, row: Row, pair: tuple[Example, ...], limit: Limit) -> list[tuple[list[Part], bool]]:
        if any(map(_is_empty, pair)):
            self._remark("skipped pairs with an empty answer", row)
            return []
        parts = [part for example in pair for part in self.encoder.parts(example)]
        if len(parts) != 2:
            raise SnugpackError("the chat template rewrites earlier turns, so each answer must be a single turn.")
        kept = next(iter(limit.apply(pair[0], parts)), [])
        if len(kept) == 1 or (kept and np.array_equal(kept[0].tokens, kept[1].tokens)):
            self._remark("skipped pairs whose answers are identical, or cut off by data.max_length", row)
            return []
        return [(kept, True)] if kept else []

    def _remark(self, remark: str, row: Row) -> None:
        self.remarks.setdefault(remark, []).append(f"row {row.number}" if len(self.source.files) < 2 else row.where)


def _is_empty(example: Example) -> bool:
    if isinstance(example, Chat):
        last = example.messages[-1] if example.messages else {}
        return last.get("role") == "assistant" and not last["content"].strip() and "tool_calls" not in last
    return isinstance(example, Plain) and not example.completion.strip()


class Stream(IterableDataset):
    """Rows in file order, tokenised as they are needed."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        next(reading.records())  # a wrong layout shows before any weights are loaded

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        for record in islice(self.reading.records(), first, None, stride):
            yield store.as_row(record.parts, record.branches)


def open_reading(data: Data, encoder: Encoder, *, split: str = "train", pairs: bool = False) -> Reading:
    name = data.train if split == "train" else data.eval
    if not name:
        raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
    streaming = data.streaming and split == "train"
    return Reading(
        find_source(name, split=split, streaming=streaming, config_name=data.config_name), data, encoder, pairs
    )


def load_store(reading: Reading) -> Store:
    """Tokenise once. The key covers the content, the tokenizer and the settings, so a renamed file is still known."""
    settings = replace(reading.data, train=None, eval=None, eval_share=0.0, streaming=False)
    key = repr((store.FORMAT, reading.source.fingerprint(), reading.encoder.fingerprint(), settings, reading.pairs))

    def write(folder: Path) -> None:
        with recording_notices() as notices:
            store.write_store(folder, reading.records(), lambda: {**reading.facts(), "notices": notices, "name": name})

    name = reading.source.name
    result = Store(store.cached(hashlib.sha256(key.encode()).hexdigest()[:32], write), reading.files)
    for notice in result.facts["notices"]:
        say_once(notice.replace(result.facts["name"], name, 1) if notice.startswith(result.facts["name"]) else notice)
    return result


def hold_out(rows: Store, share: float, seed: int) -> tuple[Store, Store]:
    """Training and evaluation rows. The pieces of one split sample stay on one side."""
    _, source = np.unique((rows.sources[:, 0] << 40) + rows.sources[:, 1], return_inverse=True)
    count = int(source.max()) + 1
    held = max(1, round(share * count))
    if held >= count:
        raise SnugpackError(f"data.eval_share={share} of {count:,} samples leaves none to train on.")
    chosen = np.random.default_rng(seed).permutation(count)[source] < held
    return rows.select(~chosen), rows.select(chosen)
