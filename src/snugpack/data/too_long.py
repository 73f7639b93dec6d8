"""What becomes of a sample over ``data.max_length``. The policy and its account are one; each task says how to cut."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

import numpy as np

from snugpack.errors import SnugpackError
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.settings.data import TooLong

T = TypeVar("T", bound=Sized)


@dataclass
class Account:
    """``tokens_in + tokens_repeated == tokens kept + tokens_removed``."""

    samples_touched: int = 0
    samples_dropped: int = 0
    tokens_in: int = 0
    tokens_removed: int = 0
    tokens_repeated: int = 0


@dataclass(frozen=True)
class LengthPolicy:
    limit: int | None
    action: TooLong
    source: str = ""  # names the limit, if it is not data.max_length
    account: Account = field(default_factory=Account)

    def fits(self, paths: Sequence[Sized]) -> bool:
        return self.limit is None or all(len(path) <= self.limit for path in paths)

    def apply(
        self,
        paths: list[T],
        truncate: Callable[[list[T], int], list[T]],
        split: Callable[[list[T], int], tuple[list[list[T]], int]] | None = None,
    ) -> list[list[T]]:
        """The samples, each a list of paths, that stand for the sample with these ``paths``.

        ``truncate`` gives what is left of the paths. ``split`` gives the pieces, and the tokens that none could hold.
        """
        if any(getattr(path, "pictures", ()) for path in paths):
            split = None  # later pieces would ask about a picture that they do not show
        size, account = sum(map(len, paths)), self.account
        account.tokens_in += size
        if self.limit is None or self.fits(paths):
            return [paths]
        samples: list[list[T]] = []
        lost = 0
        if self.action == "truncate":
            samples = [kept] if (kept := truncate(paths, self.limit)) else []
        elif self.action == "split" and split is not None:
            samples, lost = split(paths, self.limit)
        elif self.action != "drop":
            raise SnugpackError(
                f"{max(map(len, paths)):,} tokens, over {self._limit_name}. "
                f"{'Set' if self.source else 'Raise it, or set'} data.too_long="
                f"{'truncate or drop' if split is None else 'truncate, drop or split'}."
            )
        change = sum(len(path) for sample in samples for path in sample) - size
        removed = max(lost, -change)
        account.samples_touched += 1
        account.samples_dropped += not samples
        account.tokens_removed += removed
        account.tokens_repeated += change + removed
        return samples

    def report(self) -> str:
        account = self.account
        return (
            f"{account.samples_touched:,} samples are over {self._limit_name}. data.too_long={self.action} removes "
            f"{account.tokens_removed:,} of {account.tokens_in:,} tokens, repeats {account.tokens_repeated:,} as "
            f"prompts, and drops {account.samples_dropped:,} samples."
        )

    @property
    def _limit_name(self) -> str:
        return self.source or f"data.max_length={self.limit}"


def truncate_paths(paths: list[TokenPath], length: int) -> list[TokenPath]:
    """The start of each path, if something in it is supervised. It ends before a picture that would not be whole."""
    ends = [min([length, *(one.start for one in path.pictures if one.end > length)]) for path in paths]
    return [start for path, end in zip(paths, ends, strict=True) if len((start := path.take(slice(end))).at)]


def split_paths(paths: list[TokenPath], length: int) -> tuple[list[list[TokenPath]], int]:
    """Pieces of at most ``length``, and how many tokens were lost with prompts that leave no room for an answer.

    At length 4, with supervised tokens in capitals, ``p q A B C r D`` gives ``p q A B``, ``p q C`` and ``r D``.
    """
    pieces, lost = [], 0
    for path in paths:
        supervised = path.labels != IGNORE
        edges = [0, *(np.flatnonzero(supervised[:-1] & ~supervised[1:]) + 1).tolist(), len(supervised)]
        for start, end in pairwise(edges):
            answer = start + int(supervised[start:end].argmax())
            room = length - (answer - start)
            if room < 1 or not supervised[answer]:
                lost += end - start
                continue
            for first in range(answer, end, room):
                pieces.append([path.take(np.r_[start:answer, first : min(first + room, end)])])
    return pieces, lost
