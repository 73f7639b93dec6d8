"""Which of a source's rows are meant to be trained: not those that are graded as bad, nor those of another split."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from snugpack.data.fields import EMPTY, remark
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import Row, column_name
from snugpack.data.files.source import Source
from snugpack.data.files.splits import role_of
from snugpack.data.grades import Column, grade_of, is_grade_name
from snugpack.data.groups import is_group_name
from snugpack.errors import BadFile, nearest
from snugpack.settings.data import Data

_SPLIT = "split"
_METADATA = frozenset(("metadata", "meta", "info", "extra_info"))
_STREAM_ROWS = 10_000  # that stand for all of a stream
Exchange = Callable[[Row], tuple[Any, Any] | None]
"""Gives a row's prompt and answer as the file has them, or nothing if it has no answer that a column could grade."""


class Selection:
    """The source is read once more, and only if a row has a column that calls for it."""

    def __init__(
        self, source: Source, data: Data, split: str, wanted: Collection[str], exchange: Exchange, *, streaming: bool
    ) -> None:
        self._source, self._data, self._split, self._wanted = source, data, split, wanted
        self._exchange, self._streaming = exchange, streaming
        self._given = {column_name(name): least for name, least in (data.at_least or {}).items()}
        self._own = {column_name(name) for name in vars(data.columns).values() if name}  # which are trained
        self._passing: dict[str, float] | None = None  # the lowest grade to train, for each column that grades
        self._has_splits = False
        self._deciding, self._lifted = lru_cache(256)(self._deciding_among), lru_cache(256)(self._lifted_among)

    def rows(self, findings: Findings) -> Iterator[Row]:
        unseen = set(self._given) if self._split == "train" else set()
        for row in self._all_rows(findings):
            deciding = self._deciding(tuple(row.fields))
            if not deciding:
                yield row
                continue
            unseen -= row.fields.keys()
            with row:
                if self._is_meant(row, deciding, findings):
                    yield row
        if unseen and findings.rows:
            name, columns = min(unseen), row.fields
            raise BadFile(f"data.at_least.{name}: {self._source.name} has no such column.{nearest(name, columns)}")

    def _all_rows(self, findings: Findings) -> Iterator[Row]:
        """A grade or a dialogue's id that is kept among a row's ``metadata`` counts as a column."""
        for row in self._source.rows(self._wanted, self._data.sample_by, findings):
            if not _METADATA.isdisjoint(row.fields):
                boxes = [value for name, value in row.fields.items() if name in _METADATA and isinstance(value, dict)]
                inner = {column_name(name): value for box in boxes for name, value in box.items()}
                lifted = self._lifted(tuple(inner))
                row.fields |= {name: inner[name] for name in lifted if name not in row.fields}
            yield row

    def _lifted_among(self, keys: tuple[str, ...]) -> list[str]:
        named = (key for key in keys if is_grade_name(key) or is_group_name(key) or key in self._given)
        return [key for key in named if key not in self._source.ignored and key not in ("label", "labels")]

    def _deciding_among(self, columns: tuple[str, ...]) -> list[str]:
        return [name for name in columns if name in self._given or name == _SPLIT or self._may_grade(name)]

    def _may_grade(self, column: str) -> bool:
        """Once the user has said which column grades, no other does."""
        return is_grade_name(column) and not self._given and column not in self._own

    def _is_meant(self, row: Row, deciding: list[str], findings: Findings) -> bool:
        is_answered = self._exchange(row) is not None
        if not (is_answered or self._given or _SPLIT in deciding):
            return True
        if self._passing is None:
            self._passing = self._survey() | self._given
            findings.used |= {_SPLIT, *self._passing}
        if self._has_splits and role_of(str(row.fields.get(_SPLIT))) not in (None, self._split):
            remark(row, "skipped rows of another split")
            return False
        for name in (name for name in deciding if name in self._passing and (is_answered or name in self._given)):
            value, least = row.fields[name], self._passing[name]
            grade = None if value in EMPTY else grade_of(value)
            if grade is None and name in self._given:
                row.fail(f"{name} is {value!r:.40}, but data.at_least.{name} needs a number.")
            if grade is not None and grade < least:
                remark(row, f"skipped rows whose {name} marks the answer as bad")
                return False
        return True

    def _survey(self) -> dict[str, float]:
        source, columns, roles = self._source, dict[str, Column](), set[str | None]()
        rows = self._all_rows(Findings(source.name, source.files, skip=True))
        for row in islice(rows, _STREAM_ROWS if self._streaming else None):
            roles.add(role_of(str(row.fields.get(_SPLIT))))
            names = [name for name in self._deciding(tuple(row.fields)) if self._may_grade(name)]
            exchange = self._exchange(row) if names else None
            for name in names:
                if exchange is not None and isinstance(row.fields[name], str | int | float) and row.fields[name] != "":
                    columns.setdefault(name, Column(name)).add(row, *map(str, exchange))
        self._has_splits = roles >= {"train", "eval"}
        passing = {name: column.passing_grade() for name, column in columns.items()}
        doubts = [columns[name].doubt() for name, grade in passing.items() if grade is None]
        if doubts:
            raise BadFile("\n".join(doubts))
        return {name: grade for name, grade in passing.items() if grade is not None}
