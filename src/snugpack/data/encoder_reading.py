"""From a file's rows to an encoder's tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from snugpack.data.classes import label_text
from snugpack.data.encoding import LONG, TextEncoder
from snugpack.data.fields import Fields
from snugpack.data.files.row import Row, column_name
from snugpack.data.parser import Parser
from snugpack.data.reading import BATCH, Reading
from snugpack.data.samples import Facts
from snugpack.data.side_texts import CONTEXT, INPUT, REASONING, SYSTEM, has_side_texts, take_texts
from snugpack.data.token_rows import read_tokens
from snugpack.data.tokens import ExampleTokenizer
from snugpack.errors import BadFile, SnugpackError
from snugpack.plan.sample import TYPES, Sample, TokenPath
from snugpack.settings.data import Data

_NAMES = {
    "input_ids": ("input_ids",),
    "text": ("text", "sentence"),
    "prompt": ("prompt", "sentence1", "premise", "question", "question1"),
    "completion": ("completion", "sentence2", "hypothesis", "answer", "sentence", "question2"),
    "pair": ("text_pair",),
    "label": ("label", "labels"),
}
_LAYOUTS = (("input_ids",), ("prompt", "completion"), ("text", "pair"), ("text",))
_PARSER = Parser(causal=False, token_labels=False, model_inputs=TYPES)


class _Item(NamedTuple):
    """A row that has been read: its texts, and its tokens if they are known already."""

    row: Row
    texts: list[str] | None
    given: TokenPath | None
    label: str | None


class EncoderReading(Reading):
    """Each record is one sample, without labels for its tokens. If ``labelled``, the facts list each one's class."""

    def __init__(self, data: Data, tokenizer: ExampleTokenizer, split: str = "train", *, labelled: bool) -> None:
        super().__init__(data, tokenizer, split)
        self.labelled = labelled
        self.labels: list[str] = []
        self._class_label = False

    def key(self) -> object:
        return self.labelled, getattr(self.tokenizer.stock, "model_input_names", None)

    def facts(self) -> Facts:
        return replace(super().facts(), labels=self.labels, class_label=self._class_label)

    def samples(self) -> Iterator[tuple[Row, list[Sample]]]:
        wanted = {name for names in _NAMES.values() for name in names}
        wanted |= {*filter(None, asdict(self.data.columns).values())}
        read = self._read(self.rows(wanted))
        while batch := list(islice(read, BATCH)):
            for _, group in groupby(batch, key=lambda item: item.row.file):
                items = list(group)
                for item, whole in zip(items, self._tokenised(items), strict=True):
                    with item.row:
                        for paths in self._fitted(item.texts, whole):
                            if item.label is not None:
                                self.labels.append(item.label)
                            yield item.row, [Sample(tuple(paths))]

    def _read(self, rows: Iterable[Row]) -> Iterator[_Item]:
        layouts: dict[str, tuple[list[str], str | None]] = {}
        for row in rows:
            with row:
                if row.file not in layouts:
                    layouts[row.file] = self._columns(row)
                (names, label), fields = layouts[row.file], Fields(row)
                if names == [column_name(self.data.columns.input_ids or "input_ids")]:
                    texts, given = None, self._given(fields)
                else:
                    texts, given = [row.as_text(fields.need(name)) for name in names], None
                    if not "".join(texts).strip():
                        row.fail(f"{names[0]} is empty. Fill it in, or remove the row.")
                    if has_side_texts(fields) and not self.data.columns.text:
                        texts[0] = self._with_side_texts(fields, texts)
                    if self.tokenizer.stock is None:
                        row.fail_file("text needs a tokenizer, and the model has none.")
                    if max(map(len, texts)) > LONG and self.data.too_long != "split":
                        texts, given = self._bounded(texts)
                fields.left.pop(label or "", None)
                if fields.left:
                    fields.close()
                yield _Item(row, texts, given, label_text(row, label) if label else None)

    def _with_side_texts(self, fields: Fields, texts: list[str]) -> str:
        """Return the first text with those after it, where truncation cuts them first."""
        explaining = next((name for name in REASONING if name in fields.rest()), None) if self.labelled else None
        if explaining:
            fields.row.fail(
                f"{explaining} may give the label away. Write it into the text, or set data.ignore={explaining}."
            )
        return "\n\n".join([texts[0], *take_texts(fields, (*SYSTEM, *INPUT, *CONTEXT, *REASONING), texts)])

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
        self._class_label = self.labelled and self.source.is_class_label(found["label"])
        return names, found["label"] if self.labelled else None

    def _bounded(self, texts: list[str]) -> tuple[list[str], TokenPath | None]:
        """For texts too large to tokenise at once: what truncation could keep, and a path of their whole length."""
        stock, encoder = self.tokenizer.stock, TextEncoder(self.tokenizer.stock, self.data)
        ids = [token for text in texts for token in encoder.opening(text)]
        whole = TokenPath(np.pad(ids, (0, stock.num_special_tokens_to_add(pair=len(texts) == 2))), shift=0)
        if self.policy.fits([whole]):
            return texts, None
        return [text[-LONG:] if stock.truncation_side == "left" else text[:LONG] for text in texts], whole

    def _tokenised(self, items: list[_Item]) -> list[TokenPath]:
        """The items of one file have equally many texts."""
        texts = [item.texts or [] for item in items if item.given is None]
        made = iter(self._call(*map(list, zip(*texts, strict=True))) if texts else ())
        return [next(made) if item.given is None else item.given for item in items]

    def _given(self, fields: Fields) -> TokenPath:
        for other in "seq_lengths", *["labels"] * (not self.labelled):
            if fields.values.get(other) is not None:
                fields.row.fail(
                    f"an encoder's row is one unmasked sample, so it cannot have {other}. Remove that column."
                )
        return read_tokens(fields, self.data, _PARSER)[0]

    def _fitted(self, texts: list[str] | None, whole: TokenPath) -> list[list[TokenPath]]:
        if not len(whole):
            raise SnugpackError("there are no tokens. Remove the row.")
        self.tokenizer.check_ids(whole.tokens)
        split = None if self.labelled else partial(self._split, texts)
        return self.policy.apply([whole], partial(self._truncate, texts), split)

    def _truncate(self, texts: list[str] | None, paths: list[TokenPath], limit: int) -> list[TokenPath]:
        """Text is cut by the tokenizer, which keeps the closing token."""
        if texts is None:
            return [paths[0].take(slice(limit))]
        self._check_room(texts, limit)
        return self._call(*([text] for text in texts), truncation=True, max_length=limit)

    def _split(self, texts: list[str] | None, paths: list[TokenPath], limit: int) -> tuple[list[list[TokenPath]], int]:
        if texts is None:
            return [[paths[0].take(slice(start, start + limit))] for start in range(0, len(paths[0]), limit)], 0
        self._check_room(texts, limit)
        texts = [text for text in texts if text.strip()]
        pieces = self._call(texts, truncation=True, max_length=limit, return_overflowing_tokens=True)
        return [[piece] for piece in pieces], 0

    def _check_room(self, texts: list[str], limit: int) -> None:
        if limit < self.tokenizer.stock.num_special_tokens_to_add(pair=len(texts) == 2) + len(texts):
            raise BadFile(f"data.max_length={limit} leaves no room beside the special tokens. Raise it.")

    def _call(self, *texts: list[str], **options: Any) -> list[TokenPath]:
        encoded = self.tokenizer.stock(*texts, return_attention_mask=False, verbose=False, **options)
        ids = encoded["input_ids"]
        types = encoded.get("token_type_ids") or [()] * len(ids)
        return [
            TokenPath(np.array(tokens), columns={"token_type_ids": np.array(own)} if any(own) else {}, shift=0)
            for tokens, own in zip(ids, types, strict=True)
        ]
