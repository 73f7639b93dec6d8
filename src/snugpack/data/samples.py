"""The data of any task: text, calls with their tools, or images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np

from snugpack.data.too_long import Account

Row = TypeVar("Row")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What reading the data has found."""

    format: str = ""
    content: str | None = None  # a hash by which a resumed run knows its data again
    too_long: Account = field(default_factory=Account)
    skipped_rows: int = 0
    pictures: int = 0
    # For a language model and its tokenizer.
    chat: bool = False  # whether any row goes through the chat template
    form: str | None = None  # a sentence on that
    end_tokens: Sequence[int] = ()
    special_tokens: Sequence[int] = ()  # those that are learnt
    largest_id: int = 0
    amendments: Sequence[str] = ()  # what the saved template needs, to write what was trained
    template_args: dict[str, Any] = field(default_factory=dict)  # those that every chat has
    chat_template: Any = None  # the one that wrote the rows, if they are packs that name it
    # For a classifier.
    labels: Sequence[str] = ()  # each row's, as it is written
    class_label: bool = False  # whether the file declares its labels as classes


class Samples(ABC):
    """A data set for the trainer, whose rows can be named, held out and chosen from."""

    facts = Facts()
    counted_as = "samples"  # what a message calls the things that ``origins`` tells apart

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """Return the row, as the task's loss parses it."""

    @abstractmethod
    def where(self, index: int) -> str:
        """Name the row for a message, as in "train.jsonl, row 812"."""

    @abstractmethod
    def select(self, rows: np.ndarray) -> Self: ...

    def groups(self, split_by: str | None = None) -> np.ndarray:
        """Return, for each row, a number from 0 that it shares with those that have to be held out with it."""
        return np.arange(len(self))

    def origins(self) -> np.ndarray:
        """Return, for each row, a number that it shares with those that count as one in ``data.eval_share``."""
        return self.groups()

    def shuffled(self, groups: np.ndarray, seed: int) -> np.ndarray:
        """Return the groups in the order in which they are held out.

        A run that is resumed or evaluated has to hold out the same rows, so no kind of data ever changes its order.
        """
        return np.random.default_rng(seed).permutation(groups)

    @property
    def source_names(self) -> list[str]:
        return []

    def source_places(self) -> np.ndarray:
        """Return each row's place in ``source_names``; or 0, if there are none."""
        return np.zeros(len(self), dtype=np.int64)

    def by_source(self) -> dict[str, Self]:
        """Return the named sources that have rows, or else all rows under the empty name."""
        places = self.source_places()
        own = {name: np.flatnonzero(places == place) for place, name in enumerate(self.source_names)}
        return {name: self.select(rows) for name, rows in own.items() if len(rows)} or {"": self}

    def fingerprint(self) -> str | None:
        """Return a hash of the tokens, if the rows are stored as tokens."""
        return None


class InMemory(Samples, Generic[Row]):
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def select(self, rows: np.ndarray) -> Self:
        chosen = copy(self)
        chosen.rows = [self.rows[row] for row in rows]
        return chosen


@dataclass(frozen=True)
class Splits:
    """What a run trains on, and what it is evaluated on. A set that has no name has the empty one."""

    train: Any  # Samples, or a stream
    held: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)  # figures on each named source, for the summary
    trained_too: dict[str, list[int]] = field(default_factory=dict)  # of each set, the rows that are not held out

    @property
    def facts(self) -> Facts:
        return self.train.facts

    @property
    def eval_dataset(self) -> Any:
        """The held-out sets as a trainer takes them: nothing, one data set, or several by name."""
        return self.held.get("", self.held or None)
