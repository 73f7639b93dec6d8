"""A few prompts, answered by the model before and after training."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile, zip_longest
from typing import Any

import numpy as np

from snugpack.attach.model import stock_model
from snugpack.attach.trial import inspecting
from snugpack.data.samples import Splits
from snugpack.data.store import Store
from snugpack.models import length_limit
from snugpack.models.answering import answer, text_of
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.trainer import Trainer

_ROWS_SEARCHED = 200
_LONGEST_PROMPT, _LONGEST_ANSWER = 2048, 64  # tokens
_SLACK = 8  # tokens beyond the expected answer, enough to show a model that does not stop
_OPENING = 16  # tokens that serve as the prompt of a text that has none
_PROMPT_SHOWN = 160  # characters


@dataclass(frozen=True)
class _Question:
    where: str
    prompt: TokenPath
    expected: list[int]


class BeforeAndAfter:
    """Asks when it is made, and again in ``compared``. Without held-out rows it asks rows that are trained on."""

    def __init__(self, data: Splits, trainer: Trainer, count: int) -> None:
        self._trainer, self._tokenizer = trainer, trainer.processing_class
        self._limit = length_limit(stock_model(trainer.model).config) or _LONGEST_PROMPT + _LONGEST_ANSWER
        unseen = (
            rows.select(np.setdiff1d(np.arange(len(rows)), data.trained_too.get(name, [])))
            for name, rows in data.held.items()
        )
        held = [rows for rows in unseen if len(rows)]
        self.held_out = bool(held)
        stores = [rows for rows in held or data.held.values() or [data.train] if isinstance(rows, Store)]  # no stream
        distinct: dict[tuple[object, ...], _Question] = {}
        for question in filter(None, chain(*zip_longest(*map(self._candidates, stores)))):  # the sets take turns
            digests = (picture.digest for picture in question.prompt.pictures)
            distinct.setdefault((question.prompt.tokens.tobytes(), *digests), question)
        self._questions = list(distinct.values())[:count]
        self._before = self._answers()

    def compared(self) -> list[dict[str, str]]:
        shown = []
        for question, before, after in zip(self._questions, self._before, self._answers(), strict=True):
            prompt = self._prompt_text(question.prompt)
            expected = [token for token in question.expected if token not in self._ends(question)]
            cut = len(expected) > _LONGEST_ANSWER
            shown.append(
                {
                    "row": question.where,
                    "prompt": _end_of(prompt),
                    "expected": text_of(self._tokenizer, expected[:_LONGEST_ANSWER]) + ("…" if cut else ""),
                    "before": before,
                    "after": after,
                }
            )
        return shown

    def _candidates(self, rows: Store) -> Iterator[_Question]:
        for index in range(min(len(rows), _ROWS_SEARCHED)):
            prompt, expected = _split(rows.paths(index)[0])
            if expected and len(prompt) <= min(_LONGEST_PROMPT, self._limit - 1):
                yield _Question(rows.where(index), prompt, expected)

    def _prompt_text(self, prompt: TokenPath) -> str:
        edges = [0, *(edge for picture in prompt.pictures for edge in (picture.start, picture.end)), len(prompt)]
        stretches = (prompt.tokens[start:end].tolist() for start, end in zip(edges[::2], edges[1::2], strict=True))
        return "[picture]".join(text_of(self._tokenizer, ids) for ids in stretches)

    def _ends(self, question: _Question) -> list[int]:
        """The model's own settings may not name the token that ends a turn of this data."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        return [token for token in question.expected[-1:] if token in added and added[token].special]

    def _answers(self) -> list[str]:
        model, answers = self._trainer.model, []
        with inspecting(model, self._trainer.args.device), self._trainer.accelerator.autocast():
            for question in self._questions:
                most = min(len(question.expected) + _SLACK, _LONGEST_ANSWER, self._limit - len(question.prompt))
                ids, ends = question.prompt.tokens.tolist(), self._ends(question)
                given = answer(model, self._tokenizer, ids, most=most, ends=ends, **self._pictures(question.prompt))
                answers.append(given.completion if given.finished else given.completion + "…")
        return answers

    def _pictures(self, prompt: TokenPath) -> dict[str, Any]:
        processor = self._trainer.planner.parser.processor
        return processor.stock_inputs(prompt) if processor and prompt.pictures else {}


def _split(path: TokenPath) -> tuple[TokenPath, list[int]]:
    """Return the tokens before the first answer, and that answer."""
    start = 1 + int(np.argmax(np.r_[path.labels[1:] != IGNORE, True]))
    if start == 1:
        start = max(1, min(_OPENING, len(path) // 2))
    return path.take(slice(start)), list(takewhile(lambda label: label != IGNORE, path.labels[start:].tolist()))


def _end_of(prompt: str) -> str:
    """A long prompt is shown from the start of a word near its end, if one is there."""
    if len(prompt) <= _PROMPT_SHOWN:
        return prompt
    return "…" + re.sub(r"^\S{0,20}\s", "", prompt[-_PROMPT_SHOWN:])
