"""What becomes of a sample over ``data.max_length``."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from snugpack.data.encode import Encoder, Part
from snugpack.data.formats import Chat, Example
from snugpack.errors import SnugpackError
from snugpack.plan.sample import IGNORE
from snugpack.settings.data import TooLong


@dataclass
class Account:
    """``tokens_in + tokens_repeated == tokens kept + tokens_removed``."""

    samples_touched: int = 0
    samples_dropped: int = 0
    tokens_in: int = 0
    tokens_removed: int = 0
    tokens_repeated: int = 0

    def sentence(self, limit: int | None, action: TooLong) -> str:
        return (
            f"{self.samples_touched:,} samples are over data.max_length={limit}. data.too_long={action} removes "
            f"{self.tokens_removed:,} of {self.tokens_in:,} tokens, repeats {self.tokens_repeated:,} as prompts, "
            f"and leaves nothing of {self.samples_dropped:,} samples."
        )


@dataclass(frozen=True)
class Limit:
    length: int | None
    action: TooLong
    encoder: Encoder
    account: Account

    def apply(self, example: Example, parts: list[Part]) -> list[list[Part]]:
        """The samples, each a list of paths, that stand for the sample with these ``parts``."""
        size = _size(parts)
        self.account.tokens_in += size
        if self._fits(parts):
            return [parts]
        assert self.length is not None
        if self.action == "error":
            raise SnugpackError(
                f"{max(len(part.tokens) for part in parts):,} tokens, over data.max_length={self.length}. "
                "Raise it, or set data.too_long=truncate, drop or split."
            )
        samples: list[list[Part]] = []
        removed = size
        if self.action == "truncate":
            cut = [Part(part.tokens[: self.length], part.labels[: self.length]) for part in parts]
            kept = [part for part in cut if (part.labels[1:] != IGNORE).any()]
            samples, removed = [kept] if kept else [], size - _size(kept)
        elif self.action == "split":
            samples, removed = self._split(example, parts)
        change = sum(map(_size, samples)) - size
        removed = max(removed, -change)
        self.account.samples_touched += 1
        self.account.samples_dropped += not samples
        self.account.tokens_removed += removed
        self.account.tokens_repeated += change + removed
        return samples

    def _fits(self, parts: list[Part]) -> bool:
        return self.length is None or all(len(part.tokens) <= self.length for part in parts)

    def _split(self, example: Example, parts: list[Part]) -> tuple[list[list[Part]], int]:
        """The pieces, and the tokens that none could hold. A chat is halved between exchanges while it has several."""
        if self._fits(parts):
            return [parts], 0
        assert self.length is not None
        if isinstance(example, Chat) and (halves := _halves(example)):
            results = [self._split(half, self.encoder.parts(half)) for half in halves]
            return [sample for samples, _ in results for sample in samples], sum(lost for _, lost in results)
        pieces = [split_path(part, self.length) for part in parts]
        return [[piece] for own, _ in pieces for piece in own], sum(lost for _, lost in pieces)


def split_path(part: Part, length: int) -> tuple[list[Part], int]:
    """Pieces of at most ``length``, and how many tokens were lost with prompts that leave no room for an answer.

    At length 4, with supervised tokens in capitals, ``p q A B C r D`` gives ``p q A B``, ``p q C`` and ``r D``.
    """
    supervised = part.labels != IGNORE
    edges = [0, *(np.flatnonzero(supervised[:-1] & ~supervised[1:]) + 1).tolist(), len(supervised)]
    pieces, lost = [], 0
    for start, end in pairwise(edges):
        answer = start + int(supervised[start:end].argmax())
        room = length - (answer - start)
        if room < 1 or not supervised[answer]:
            lost += end - start
            continue
        for first in range(answer, end, room):
            places = np.r_[start:answer, first : min(first + room, end)]
            pieces.append(Part(part.tokens[places], part.labels[places]))
    return pieces, lost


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


def _size(parts: list[Part]) -> int:
    return sum(len(part.tokens) for part in parts)
