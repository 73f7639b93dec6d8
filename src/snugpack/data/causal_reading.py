"""From a file's rows to a language model's samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.files.row import Row
from snugpack.data.formats import (
    column_names,
    recognise_pairs,
    recognise_samples,
    with_formats,
)
from snugpack.data.reading import BATCH, Reading
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.too_long import split_paths, truncate_paths
from snugpack.errors import SnugpackError
from snugpack.plan.sample import Sample, TokenPath
from snugpack.settings.data import Data


class CausalReading(Reading):
    """``pairs`` reads preferences, as samples of two paths."""

    def __init__(self, data: Data, tokenizer: ExampleTokenizer, split: str = "train", *, pairs: bool = False) -> None:
        super().__init__(data, tokenizer, split)
        self.pairs, self.chat = pairs, False

    def key(self) -> object:
        return self.pairs

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "chat": self.chat}

    def examples(self) -> Iterator[tuple[Row, tuple[Example, ...]]]:
        rows = self.source.rows(column_names(self.data), self.data.sample_by)
        for row, form in with_formats(rows, self.data, recognise_pairs if self.pairs else recognise_samples):
            self.formats[form.name] = None
            yield row, form.read(row)

    def samples(self) -> Iterator[tuple[Row, list[Sample]]]:
        examples = self.examples()
        while batch := list(islice(examples, BATCH)):
            self.tokenizer.read_ahead(example for _, own in batch for example in own)
            for row, own in batch:
                self.chat |= isinstance(own[0], Chat)
                try:
                    made = self._pair(row, own) if self.pairs else self._single(row, own[0])
                except SnugpackError as error:
                    row.fail(str(error))
                yield from ((row, samples) for samples in made if samples)

    def _single(self, row: Row, example: Example) -> list[list[Sample]]:
        paths = self.tokenizer.paths(example)
        if _is_empty(example):
            self.remark("empty answers, which teach the model to say nothing", row)
        if isinstance(example, Tokens) and (len(paths) > 1 or row.fields.get("seq_lengths") is not None):
            return [[sample for path in paths for sample in self._fitted(example, [path])]]
        return [[sample] for sample in self._fitted(example, paths)]

    def _pair(self, row: Row, pair: tuple[Example, ...]) -> list[list[Sample]]:
        if any(map(_is_empty, pair)):
            self.remark("skipped pairs with an empty answer", row)
            return []
        paths = [path for example in pair for path in self.tokenizer.paths(example)]
        if len(paths) != 2:
            raise SnugpackError("the chat template rewrites earlier turns, so each answer must be a single turn.")
        kept = self._fitted(pair[0], paths)[:1]
        if kept and (len(own := kept[0].paths) == 1 or np.array_equal(own[0].tokens, own[1].tokens)):
            self.remark("skipped pairs whose answers are identical, or cut off by data.max_length", row)
            return []
        return [kept]

    def _fitted(self, example: Example, paths: list[TokenPath]) -> list[Sample]:
        return [Sample(tuple(own)) for own in self.policy.apply(paths, truncate_paths, partial(self._split, example))]

    def _split(self, example: Example, paths: list[TokenPath], length: int) -> tuple[list[list[TokenPath]], int]:
        """A chat is halved between exchanges while it has several."""
        if self.policy.fits(paths):
            return [paths], 0
        if isinstance(example, Chat) and (halves := _halves(example)):
            results = [self._split(half, self.tokenizer.paths(half), length) for half in halves]
            return [sample for samples, _ in results for sample in samples], sum(lost for _, lost in results)
        return split_paths(paths, length)


def _is_empty(example: Example) -> bool:
    if isinstance(example, Chat):
        last = example.messages[-1] if example.messages else {}
        return last.get("role") == "assistant" and not last["content"].strip() and "tool_calls" not in last
    return isinstance(example, Plain) and not example.completion.strip()


def _halves(chat: Chat) -> list[Chat]:
    """Both keep the system message and the tools."""
    messages = chat.messages
    answers = [
        n
        for n, m in enumerate(messages)
        if m["role"] == "assistant" and n >= max(1, chat.context) and m.get("weight") != 0
    ]
    starts = [n for n in range(answers[0] + 1, answers[-1]) if messages[n]["role"] == "user"]
    if not starts:
        return []
    middle = starts[len(starts) // 2]
    system = messages[:1] if messages[0]["role"] == "system" else []
    return [replace(chat, messages=messages[:middle]), Chat(system + messages[middle:], chat.tools)]
