"""What one reading finds wrong with rows, and what it leaves unused, each told in one go."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from snugpack.errors import SnugpackError

_MOST_NAMED = 100  # rows named for one cause, and unused fields named
_MOST_CAUSES = 20
_MOST_BAD = 10_000  # unless bad rows are skipped, reading stops after so many
_MOST_BAD_AT_START = 256  # or after so many without a good one
_LONGEST_PROBLEM = 600  # characters
_PARTICULARS = re.compile(r"\d[\d,.]*|'[^']*'")

Place = tuple[str, int]


class BadRow(SnugpackError):
    """A fault of one row, which leaves the others fit to train on."""

    def __init__(self, file: str, number: int, problem: str) -> None:
        super().__init__(file, number, problem)
        self.file, self.number, self.problem = file, number, problem

    def __str__(self) -> str:
        cut = len(self.problem) > _LONGEST_PROBLEM
        problem = f"{self.problem[:400]} ... {self.problem[-195:]}" if cut else self.problem
        return f"{self.file}, row {self.number}: {problem}"


class BadFile(SnugpackError):
    """A fault of the whole file or of the settings, though a row revealed it. It is never listed or skipped."""


@dataclass
class _Group:
    """Rows with the same thing to say about them."""

    first: str
    count: int = 0
    places: list[Place] = field(default_factory=list)

    def add(self, place: Place) -> None:
        self.count += 1
        if self.count <= _MOST_NAMED:
            self.places.append(place)

    def named(self, start: int, with_files: bool) -> str:
        rows = (f"{file}, row {number}" if with_files else f"row {number}" for file, number in self.places[start:])
        more = f" and {self.count - _MOST_NAMED:,} more" if self.count > _MOST_NAMED else ""
        return ("; " if with_files else ", ").join(rows) + more


class Findings:
    """``name`` and ``files`` are the source's. With ``skip``, bad rows are counted and do not stop the reading."""

    def __init__(self, name: str, files: Sequence[str], *, skip: bool = False) -> None:
        self.name, self.skip, self._with_files = name, skip, len(files) > 1
        self.rows = self.bad = 0
        self._causes: dict[str, _Group] = {}
        self._remarks: dict[str, _Group] = {}
        self._unused: dict[str, Place] = {}

    def reject(self, error: BadRow) -> None:
        self.bad += 1
        cause = _PARTICULARS.sub("#", error.problem[:_LONGEST_PROBLEM])
        if cause in self._causes or len(self._causes) < _MOST_CAUSES:
            self._causes.setdefault(cause, _Group(str(error))).add((error.file, error.number))
        if not self.skip and (self.bad >= _MOST_BAD or self.bad >= max(self.rows, _MOST_BAD_AT_START)):
            raise self.refusal(whole=False)

    def remark(self, remark: str, place: Place) -> None:
        self._remarks.setdefault(remark, _Group(remark)).add(place)

    def leave_unused(self, what: str, place: Place) -> None:
        if len(self._unused) <= _MOST_NAMED:
            self._unused.setdefault(what, place)

    def refusal(self, *, whole: bool = True) -> BadFile:
        """The error that lists the bad rows. ``whole`` says that the source was read to its end."""
        first = next(iter(self._causes.values()))
        if first.count >= self.rows:
            others = (
                "" if self.rows == 1 else f" The same holds for {'all' if whole else 'the first'} {self.rows:,} rows."
            )
            return BadFile(first.first + others)
        if self.bad == 1:
            return BadFile(f"{first.first} To train without that row, set data.bad_rows=skip.")
        remedy = "" if self.bad >= self.rows else " Mend them, or set data.bad_rows=skip to train without them."
        among = f"{'its' if whole else 'the first'} {self.rows:,}"
        return BadFile(f"{self.name} has {self.bad:,} bad rows among {among}.{remedy}{self._listing()}")

    def notices(self) -> list[str]:
        notices = [
            f"{self.name}: {remark} ({group.count:,}): {group.named(0, self._with_files)}."
            for remark, group in self._remarks.items()
        ]
        if self._unused:
            notices.append(f"{self.name}: not used: {self._unused_line()}.")
        if self.bad and self.skip:
            notices.append(f"{self.name}: skipped {self.bad:,} of {self.rows:,} rows as bad.{self._listing()}")
        return notices

    def _listing(self) -> str:
        lines = [
            group.first + (f" Likewise {group.named(1, self._with_files)}." if group.count > 1 else "")
            for group in self._causes.values()
        ]
        if others := self.bad - sum(group.count for group in self._causes.values()):
            lines.append(f"And {others:,} rows for other causes.")
        return "".join(f"\n  {line}" for line in lines)

    def _unused_line(self) -> str:
        by_place: dict[Place, list[str]] = {}
        for what, place in list(self._unused.items())[:_MOST_NAMED]:
            by_place.setdefault(place, []).append(what[:80])
        groups = [
            f"{', '.join(names)} (first in {f'{file}, ' * self._with_files}row {number})"
            for (file, number), names in by_place.items()
        ]
        return "; ".join(groups) + "; and more" * (len(self._unused) > _MOST_NAMED)
