"""From a file's rows to an encoder's tokens."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np

from snugpack.data.classes import label_text
from snugpack.data.encode import Part
from snugpack.data.row import Row, column_name
from snugpack.data.rows import Source
from snugpack.data.store import Record
from snugpack.data.too_long import Account
from snugpack.errors import SnugpackError, say_once
from snugpack.settings.data import Data

_BATCH = 256  # rows tokenised in one call
_NAMES = {
    "input_ids": ("input_ids",),
    "text": ("text", "sentence"),
    "prompt": ("prompt", "sentence1", "premise", "question"),
    "completion": ("completion", "sentence2", "hypothesis", "answer", "sentence"),
    "label": ("label", "labels"),
}
_LAYOUTS = (("input_ids",), ("prompt", "completion"), ("text",))


@dataclass
class EncoderReading:
    """One reading of a source. Each record is one sample, whose ``Part`` has token types in the place of labels."""

    source: Source
    data: Data
    tokenizer: Any
    vocabulary: int
    labelled: bool
    account: Account = field(default_factory=Account)
    formats: dict[str, None] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return list(self.source.files) or [self.source.name]

    def facts(self) -> dict[str, Any]:
        return {"format": ", ".join(self.formats), "too_long": asdict(self.account), "labels": self.labels}

    def records(self) -> Iterator[Record]:
        wanted = {name for names in _NAMES.values() for name in names} | {
            *filter(None, asdict(self.data.columns).values())
        }
        count = 0
        for file, rows in groupby(self.source.rows(wanted, self.data.sample_by), key=lambda row: row.file):
            place, columns = self.files.index(file), None
            while batch := list(islice(rows, _BATCH)):
                columns = columns or self._columns(batch[0])
                names, label = columns
                for row, whole in zip(batch, self._tokenised(batch, names), strict=True):
                    for part in self._fitted(row, names, whole):
                        if label:
                            self.labels.append(label_text(row, label))
                        count += 1
                        yield Record([part], True, place, row.number)
        if self.account.samples_touched:
            say_once(f"{self.source.name}: {self.account.sentence(self.data.max_length, self.data.too_long)}")
        if not count:
            raise SnugpackError(f"{self.source.name} has no samples{' left' if self.formats else ''} to train on.")

    def _columns(self, first: Row) -> tuple[list[str], str | None]:
        """A file's first row decides which columns hold the text, and which the label."""
        named = {role: column_name(name) for role, name in asdict(self.data.columns).items() if name and role in _NAMES}
        for name in named.values():
            first.value(name)
        usual = {role: name for role, names in _NAMES.items() for name in reversed(names) if name in first.fields}
        found = usual | named
        layouts = [roles for roles in _LAYOUTS if named.keys() & roles] or _LAYOUTS
        names = next(([found[role] for role in roles] for roles in layouts if found.keys() >= set(roles)), None)
        if names is None:
            first.fail(
                f"no known layout has the columns {', '.join(first.fields)}. Use text, or name yours: "
                "data.columns.text for one text, or data.columns.prompt and data.columns.completion for a pair."
            )
        if self.labelled and "label" not in found:
            first.fail(f"there is no column label, only {', '.join(first.fields)}. Name it with data.columns.label.")
        self.formats["/".join(names)] = None
        return names, found["label"] if self.labelled else None

    def _is_tokenised(self, names: list[str]) -> bool:
        return names == [column_name(self.data.columns.input_ids or "input_ids")]

    def _tokenised(self, rows: list[Row], names: list[str]) -> list[Part]:
        if self._is_tokenised(names):
            parts = [self._given(row, names[0]) for row in rows]
        else:
            if self.tokenizer is None:
                rows[0].fail("text needs a tokenizer, and the model has none.")
            texts = [[row.text(name) for row in rows] for name in names]
            for row, *own in zip(rows, *texts, strict=True):
                if not "".join(own).strip():
                    row.fail(f"{names[0]} is empty. Fill it in, or remove the row.")
            parts = self._call(*texts)
        for row, (tokens, _) in zip(rows, parts, strict=True):
            if not len(tokens):
                row.fail("there are no tokens. Remove the row.")
            if tokens.min() < 0 or tokens.max() >= self.vocabulary:
                row.fail(f"a token id is outside the model's vocabulary of {self.vocabulary:,}.")
        return parts

    def _given(self, row: Row, name: str) -> Part:
        for other in "seq_lengths", *["labels"] * (not self.labelled):
            if row.fields.get(other) is not None:
                row.fail(f"an encoder's row is one unmasked sample, so it cannot have {other}. Remove that column.")
        columns = {}
        for own in name, *(own for own in ("token_type_ids", "attention_mask") if row.fields.get(own) is not None):
            values = row.parsed(row.value(own), own)
            if not isinstance(values, list) or any(type(value) is not int or abs(value) >> 31 for value in values):
                row.fail(f"{own} must be a list of whole numbers.")
            columns[own] = np.array(values, dtype=np.int32)
            if len(values) != len(columns[name]):
                row.fail(f"{len(columns[name]):,} {name} but {len(values):,} {own}.")
        tokens = columns[name]
        real = columns.get("attention_mask", np.ones_like(tokens)) != 0
        return Part(tokens[real], columns.get("token_type_ids", np.zeros_like(tokens))[real])

    def _fitted(self, row: Row, names: list[str], whole: Part) -> list[Part]:
        """What ``data.too_long`` makes of a sample. Text is cut by the tokenizer, which keeps the closing token."""
        size, limit, action, account = len(whole.tokens), self.data.max_length, self.data.too_long, self.account
        account.tokens_in += size
        if limit is None or size <= limit:
            return [whole]
        if action == "error":
            choices = "truncate or drop" if self.labelled else "truncate, drop or split"
            row.fail(f"{size:,} tokens, over data.max_length={limit}. Raise it, or set data.too_long={choices}.")
        if action == "drop":
            parts = []
        elif self._is_tokenised(names):
            starts = range(0, size if action == "split" else 1, limit)
            parts = [Part(whole.tokens[start : start + limit], whole.labels[start : start + limit]) for start in starts]
        elif limit <= self.tokenizer.num_special_tokens_to_add(pair=len(names) == 2) + len(names) - 1:
            row.fail(f"data.max_length={limit} leaves no room beside the tokenizer's special tokens. Raise it.")
        elif action == "truncate":
            parts = self._call(*([row.text(name)] for name in names), truncation=True, max_length=limit)
        else:
            texts = [text for name in names if (text := row.text(name)).strip()]
            parts = self._call(texts, truncation=True, max_length=limit, return_overflowing_tokens=True)
        change = sum(len(part.tokens) for part in parts) - size
        account.samples_touched += 1
        account.samples_dropped += not parts
        account.tokens_removed += max(-change, 0)
        account.tokens_repeated += max(change, 0)
        return parts

    def _call(self, *texts: list[str], **options: Any) -> list[Part]:
        encoded = self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)
        ids = encoded["input_ids"]
        types = encoded.get("token_type_ids") or [[0] * len(own) for own in ids]
        return [Part(*np.array(pair, dtype=np.int32)) for pair in zip(ids, types, strict=True)]
