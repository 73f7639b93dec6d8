"""From a file's rows to a language model's samples."""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from snugpack.data.chat.endings import USUAL_ENDS
from snugpack.data.chat.splitting import Episode, halves, is_episode
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.files.parse import File
from snugpack.data.files.row import Row
from snugpack.data.formats import (
    Format,
    answer_columns,
    column_names,
    exchange_in,
    recognise_pairs,
    recognise_samples,
    with_formats,
)
from snugpack.data.preferences import without_common_end
from snugpack.data.reading import BATCH, Reading
from snugpack.data.samples import Facts
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.too_long import split_paths, truncate_paths
from snugpack.data.usage import Usage
from snugpack.errors import SnugpackError
from snugpack.plan.sample import Sample, TokenPath
from snugpack.settings.data import Data

_PLAIN = "Prompts and answers are joined as plain text, without a chat template; data.chat=true uses the template."
_TEMPLATED = "Prompts and answers go through the chat template; data.chat=false joins them as plain text."
_CHATS = "The rows are chats, which always go through the chat template."
_WRITTEN = "Prompts already hold the chat template, and are trained as they are."
_WHOLE = "The rows are chats that have been through the chat template already."
_LOOKED_AT = 100
_MIXED = "Some rows go through the chat template and others are plain text; data.chat=true uses it for all."
_USUAL_LAST = frozenset(string.ascii_letters + string.digits + ".?!}")  # characters, which settle it quickly
_INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff"
_SAYS_NOTHING = re.compile(rf"(?s)\A<think>.*</think>|{'|'.join(map(re.escape, USUAL_ENDS))}")
_LEFT_OUT = (
    "episodes with a turn that is left out, since it does not fit in data.max_length={} with the system prompt, the "
    "tools, the task and the result that it answers"
)


class CausalReading(Reading):
    """``pairs`` reads preferences, as samples of two paths."""

    def __init__(self, data: Data, tokenizer: ExampleTokenizer, split: str = "train", *, pairs: bool = False) -> None:
        super().__init__(tokenizer.with_chat_default(data), tokenizer, split)
        self.pairs, self.usage = pairs, Usage()
        self._forms: set[str] = set()
        self._pictures, self._looked_at = False, 0

    def key(self) -> object:
        return self.pairs

    def facts(self) -> Facts:
        chat = bool(self._forms - {_PLAIN})
        form = _MIXED if chat and _PLAIN in self._forms else min(self._forms, default=None)
        facts = replace(super().facts(), chat=chat, form=form, pictures=self._pictures)
        facts = self.usage.added_to(facts, self.tokenizer.stock)
        wording = self._wording() if "packs" in self.formats else None
        if wording:
            ends = sorted({*facts.end_tokens, *wording.end_tokens})
            return replace(facts, chat=True, form=_WHOLE, end_tokens=ends, chat_template=wording.chat_template)
        if _WHOLE in self._forms:
            ends = sorted({*facts.end_tokens, *self.usage.supervised.intersection(self.tokenizer.chats.end_ids)})
            return replace(facts, end_tokens=ends)
        return facts

    def _wording(self) -> Any:
        """Return what the packs say of their chats, if anything."""
        from snugpack.data.files.packs import wording_of

        files = [part for part in self.source.parts if isinstance(part, File) and not part.remote]
        found = [(file.name, wording_of(file.location)) for file in files]
        stated = [(name, wording) for name, wording in found if wording]
        for name, wording in stated:
            if wording.chat_template != stated[0][1].chat_template:
                raise SnugpackError(
                    f"{stated[0][0]} and {name} were written by different chat templates, and a model can keep only "
                    "one. Pack their sources together."
                )
        return stated[0][1] if stated else None

    def examples(self) -> Iterator[tuple[Row, tuple[Example, ...]]]:
        wanted, answers = column_names(self.data), answer_columns(self.data)
        rows = self.rows(wanted) if self.pairs else self.rows(wanted, exchange_in(self.data))
        for row, layout in with_formats(rows, self.data, recognise_pairs if self.pairs else recognise_samples):
            self.formats[layout.name] = None
            with row:
                own = layout.read(row)
                altered = self.findings.alteration(answers, (row.file, row.number))
                if altered and altered.partition(" ")[0] not in layout.reported:
                    row.doubt(altered)
                if isinstance(own[0], Plain) and own[0].prompt is None and not own[0].completion.strip():
                    continue  # as empty as a row without cells
                if not self.data.blank_answers and any(map(self._has_blank_answer, own)):
                    row.fail("an answer is empty. Fill it in, remove the row, or set data.blank_answers=true.")
                yield row, self._in_form(own, layout)

    def _has_blank_answer(self, example: Example) -> bool:
        if isinstance(example, Chat):
            answers = [example.messages[place] for place in example.answers]
            return any("tool_calls" not in answer and self._is_blank(str(answer["content"])) for answer in answers)
        return isinstance(example, Plain) and self._is_blank(example.completion)

    def _is_blank(self, answer: str) -> bool:
        """An end token alone says nothing, nor does reasoning that leads to no answer."""
        if answer[-1:] in _USUAL_LAST:
            return False
        answer = answer.strip().strip(_INVISIBLE)
        if answer.endswith(">"):
            answer = _SAYS_NOTHING.sub("", answer.removesuffix(self.tokenizer.tokenizer.eos_token))
        return not answer.strip()

    def _in_form(self, own: tuple[Example, ...], layout: Format) -> tuple[Example, ...]:
        """Note whether the row goes through the chat template. A text that has been through one does not again."""
        first = own[0]
        if isinstance(first, Chat):
            written = list(filter(None, map(self.tokenizer.written_out, own))) if layout.switchable else []
            if len(written) == len(own):
                self._forms.add(_WRITTEN if self.tokenizer.chats.is_templated(written[0].prompt or "") else _PLAIN)
                return tuple(written)
            self._forms.add(_TEMPLATED if layout.switchable else _CHATS)
            self._pictures = self._pictures or bool(first.pictures)
        elif isinstance(first, Plain) and first.prompt is not None:
            self._forms.add(_PLAIN)
        elif self._is_written_chat(first):
            self._forms.add(_WHOLE)
        return own

    def _is_written_chat(self, example: Plain | Tokens) -> bool:
        """Only the first rows are looked at, since tokens have to be decoded for it."""
        self._looked_at += 1
        if self._looked_at > _LOOKED_AT or not self.tokenizer.has_template:
            return False
        if isinstance(example, Plain):
            return self.tokenizer.chats.holds_turn(example.completion)
        self.tokenizer.check_ids(example.paths[0].tokens)
        return self.tokenizer.chats.holds_turn(self.tokenizer.stock.decode(example.paths[0].tokens))

    def samples(self) -> Iterator[tuple[Row, list[Sample]]]:
        examples = self.examples()
        while batch := list(islice(examples, BATCH)):
            self.tokenizer.read_ahead(example for _, own in batch for example in own)
            for row, own in batch:
                made: list[list[Sample]] = []
                with row:
                    made = self._pair(row, *own) if self.pairs else self._single(row, own[0])
                if not any(made):
                    self._watch_pictures(own)
                if self.usage.remarks or self.usage.unused:
                    self._note_usage(row)
                for samples in filter(None, made):
                    yield row, samples

    def _watch_pictures(self, examples: Iterable[Example]) -> None:
        """The cache has to notice when a broken picture is mended."""
        pictures = (picture for chat in examples if isinstance(chat, Chat) for picture in chat.pictures)
        self.findings.watched.update(picture for picture in pictures if isinstance(picture, str))

    def _note_usage(self, row: Row) -> None:
        for remark in sorted(self.usage.remarks):
            self.remark(remark, row)
        for what in self.usage.unused:
            row.leave_unused(what)
        self.usage.remarks.clear()
        self.usage.unused.clear()

    def _paths(self, examples: Iterable[Example]) -> list[TokenPath]:
        return [path for example in examples for path in self.tokenizer.paths(example, self.usage)]

    def _single(self, row: Row, example: Example) -> list[list[Sample]]:
        paths = self.tokenizer.paths(example, self.usage)
        if isinstance(example, Chat) and example.messages[-1]["role"] in ("user", "system"):
            row.leave_unused("a message after the last answer")
        if isinstance(example, Tokens) and (len(paths) > 1 or row.fields.get("seq_lengths") is not None):
            return [[sample for path in paths for sample in self._fitted(row, example, [path])]]
        return [[sample] for sample in self._fitted(row, example, paths)]

    def _pair(self, row: Row, *pair: Example) -> list[list[Sample]]:
        chats = [side for side in pair if isinstance(side, Chat)]
        if not all(chat.answers for chat in chats):
            raise SnugpackError("one side has no answer. Fill it in, or remove the row.")
        paths = self._paths(pair)
        if len(paths) > 2:
            shorter = without_common_end(*chats)
            if not all(chat.answers for chat in shorter) or len(paths := self._paths(shorter)) > 2:
                raise SnugpackError(
                    "the two sides differ in several turns, which cannot be scored as one answer since the chat "
                    "template rewrites earlier turns. Make a pair for each turn, or set another data.chat_template."
                )
            self.remark("pairs scored only up to their last difference, since the template rewrites turns", row)
        kept = self._fitted(row, pair[0], paths)[:1]
        if kept and (len(own := kept[0].paths) == 1 or _are_equal(*own)):
            self.remark("skipped pairs whose answers are identical, or cut off by data.max_length", row)
            return []
        return [kept]

    def _fitted(self, row: Row, example: Example, paths: list[TokenPath]) -> list[Sample]:
        split = partial(self._split, row, example)
        return [Sample(tuple(own)) for own in self.policy.apply(paths, truncate_paths, split)]

    def _split(
        self, row: Row, example: Example, paths: list[TokenPath], length: int
    ) -> tuple[list[list[TokenPath]], int]:
        if self.policy.fits(paths):
            return [paths], 0
        if isinstance(example, Chat) and is_episode(example):
            pieces, lost = Episode(example, lambda chat: self._paths([chat])).split(length)
            if lost:
                self.remark(_LEFT_OUT.format(length), row)
            return pieces, lost
        if isinstance(example, Chat) and (parts := halves(example)):
            results = [self._split(row, half, self._paths([half]), length) for half in parts]
            return [sample for samples, _ in results for sample in samples], sum(lost for _, lost in results)
        return split_paths(paths, length)


def _are_equal(first: TokenPath, second: TokenPath) -> bool:
    digests = [[picture.digest for picture in path.pictures] for path in (first, second)]
    return np.array_equal(first.tokens, second.tokens) and digests[0] == digests[1]
