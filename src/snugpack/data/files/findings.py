"""What one reading finds wrong with rows, and what it leaves unused, each told in one go."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from snugpack.errors import BadFile, SnugpackError

_MOST_NAMED = 100  # runs of rows named for one cause, and unused fields named
_MOST_REMARKED = 20
_MOST_CAUSES = 20
_MOST_BAD = 10_000  # unless bad rows are skipped, reading stops after so many
_MOST_BAD_AT_START = 256  # or after so many without a good one
_LONGEST_PROBLEM = 600  # characters
_PARTICULARS = re.compile(r"\d[\d,.]*|'[^']*'")

# Columns that nobody expects to be trained.
_BOOKKEEPING = re.compile(r"(\w+[_ ])?(id|uid|uuid|idx|index)|turn|source|dataset|url|timestamp|created_at|updated_at")
Place = tuple[str, int]


class Altered(str):
    """A doubt about a value that must not be learnt as an answer unless the user says so."""


class BadRow(SnugpackError):
    """A fault of one row, which leaves the others fit to train on."""

    def __init__(self, file: str, number: int, problem: str) -> None:
        super().__init__(file, number, problem)
        self.file, self.number, self.problem = file, number, problem

    def __str__(self) -> str:
        cut = len(self.problem) > _LONGEST_PROBLEM
        problem = f"{self.problem[:400]} ... {self.problem[-195:]}" if cut else self.problem
        return f"{self.file}, row {self.number}: {problem}"


@dataclass
class _Group:
    """Rows with the same thing to say about them, as runs of neighbours: a file, its first row and its last."""

    count: int = 0
    runs: list[tuple[str, int, int]] = field(default_factory=list)
    last: Place | None = None

    def add(self, place: Place) -> None:
        if place == self.last:
            return
        self.count, self.last = self.count + 1, place
        file, number = place
        if self.runs and self.runs[-1][0] == file and self.runs[-1][2] == number - 1:
            self.runs[-1] = (file, self.runs[-1][1], number)
        elif len(self.runs) < _MOST_NAMED:
            self.runs.append((file, number, number))


class Findings:
    """``name`` and ``files`` are the source's. With ``skip``, bad rows are counted and do not stop the reading.

    With ``as_stored``, a value that an export may have changed is trained as it is.
    """

    def __init__(self, name: str, files: Sequence[str], *, skip: bool = False, as_stored: bool = False) -> None:
        self.name, self.skip, self.as_stored, self._with_files = name, skip, as_stored, len(files) > 1
        self.used: set[str] = set()  # columns that serve a purpose, whether or not they are trained
        self.rows = self.bad = 0
        self.watched: set[str] = set()  # files, such as a missing picture, whose change may mend a bad row
        self._causes: dict[str, tuple[BadRow, _Group]] = {}  # the first row, and the others
        self._remarks: dict[str, _Group] = {}
        self._doubts: dict[tuple[str, str], _Group] = {}
        self._unused: dict[str, Place] = {}

    def reject(self, error: BadRow) -> None:
        self.bad += 1
        cause = _PARTICULARS.sub("#", error.problem[:_LONGEST_PROBLEM])
        if cause in self._causes:
            self._causes[cause][1].last = None  # a line may hold several rows
            self._causes[cause][1].add((error.file, error.number))
        elif len(self._causes) < _MOST_CAUSES:
            self._causes[cause] = BadRow(*error.args), _Group()  # a copy, which holds on to no traceback
        if not self.skip and (self.bad >= _MOST_BAD or self.bad >= max(self.rows, _MOST_BAD_AT_START)):
            raise self.refusal(whole=False)

    def remark(self, remark: str, place: Place) -> None:
        self._remarks.setdefault(remark, _Group()).add(place)

    def doubt(self, column: str, loss: str, place: Place) -> None:
        """The file cannot tell what a value was before it was saved. That matters only if the column is trained."""
        self._doubts.setdefault((column, loss), _Group()).add(place)

    def alteration(self, columns: Collection[str], place: Place) -> str | None:
        """Return how one of these columns may have been changed in the row that was read last, if that is so."""
        for (column, loss), group in self._doubts.items():
            if isinstance(loss, Altered) and column in columns and group.last == place:
                return f"{column} {loss}"
        return None

    def leave_unused(self, what: str, place: Place) -> None:
        if len(self._unused) <= _MOST_NAMED and what not in self.used and not _BOOKKEEPING.fullmatch(what):
            self._unused.setdefault(what, place)

    def refusal(self, *, whole: bool = True) -> BadFile:
        """The error that lists the bad rows. ``whole`` says that the source was read to its end."""
        first, others = next(iter(self._causes.values()))
        if self.bad == self.rows == 1:
            return BadFile(str(first))
        if others.count + 1 >= self.rows:
            return BadFile(f"{first} The same holds for {'all' if whole else 'the first'} {self.rows:,} rows.")
        if self.bad == 1:
            return BadFile(f"{first} To go on without that row, set data.bad_rows=skip.")
        remedy = "" if self.bad >= self.rows else " Mend them, or set data.bad_rows=skip to go on without them."
        among = f"{'its' if whole else 'the first'} {self.rows:,}"
        return BadFile(f"{self.name} has {self.bad:,} bad rows among {among}.{remedy}{self._listing()}")

    def notices(self, labels: Collection[str] = ()) -> list[str]:
        """``labels`` are the columns that are read for their value, whatever its spelling."""
        notices = [
            f"{self.name}: {remark} ({group.count:,}): {self._rows_of(group, _MOST_REMARKED)}."
            for remark, group in self._remarks.items()
        ]
        notices += [
            f"{self.name}: {column} {loss} ({group.count:,}, first in {self._named(group.runs[0][:2])})."
            for (column, loss), group in self._doubts.items()
            if not (column in self._unused or column in (*labels, *self.used) or _BOOKKEEPING.fullmatch(column))
            and not (self.as_stored and isinstance(loss, Altered))
        ]
        unused = self.unused()
        if unused:
            notices.append(unused)
        if self.bad and self.skip:
            notices.append(f"{self.name}: skipped {self.bad:,} of {self.rows:,} rows as bad.{self._listing()}")
        return notices

    def _named(self, place: Place) -> str:
        return f"{place[0]}, row {place[1]}" if self._with_files else f"row {place[1]}"

    def _rows_of(self, group: _Group, most: int) -> str:
        named, left = [], group.count
        for file, first, last in group.runs[:most]:
            rows = [f"rows {first}-{last}"] if last > first + 1 else [f"row {n}" for n in range(first, last + 1)]
            named += [f"{file}, {own}" if self._with_files else own for own in rows]
            left -= last + 1 - first
        return ("; " if self._with_files else ", ").join(named) + f" and {left:,} more" * (left > 0)

    def _listing(self) -> str:
        causes = sorted(self._causes.values(), key=lambda cause: cause[0].args)
        lines = [
            f"{first} Likewise {self._rows_of(group, _MOST_NAMED)}." if group.count else str(first)
            for first, group in causes
        ]
        others = self.bad - sum(1 + group.count for _, group in causes)
        if others:
            lines.append(f"And {others:,} rows for other causes.")
        return "".join(f"\n  {line}" for line in lines)

    def unused(self) -> str:
        """One line, or nothing."""
        by_place: dict[Place, list[str]] = {}
        for what, place in [entry for entry in self._unused.items() if entry[0] not in self.used][:_MOST_NAMED]:
            by_place.setdefault(place, []).append(what[:80])
        groups = [f"{', '.join(names)} (first in {self._named(place)})" for place, names in by_place.items()]
        more = "; and more" * (len(self._unused) > _MOST_NAMED)
        return f"{self.name}: not used: {'; '.join(groups)}{more}." if groups else ""
