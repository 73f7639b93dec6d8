"""A sheet's merged cells. openpyxl reads those only with the whole sheet in memory, so its XML is searched for them."""

import re
from collections import deque
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from openpyxl.utils.cell import range_boundaries

from snugpack.errors import BadFile

MOST_ROWS = 1_048_576  # the format's own limit
_TAGS = re.compile(
    rb"""<(?:\w+:)?(?:mergeCell\s[^>]*?ref=["']([^"']+)|row\s[^>]*?\br=["']([\d.eE+]{7,}|\d+[.eE][^"']*))"""
)
_LONGEST_TAG = 4096
T = TypeVar("T")


class Span(NamedTuple):
    """A column's cells from row ``first`` to row ``last``, which show the first one's value."""

    first: int
    last: int
    column: int  # from 0


def scan_sheet(xml: IO[bytes], name: str) -> list[Span]:
    """Also refuse a row beyond the format's last, up to which a reader would count."""
    spans, rest = [], b""
    for chunk in iter(partial(xml.read, 1 << 20), b""):
        whole, end, rest = (rest + chunk).rpartition(b">")
        rest = rest[-_LONGEST_TAG:]
        for merged, row in _TAGS.findall(whole + end):
            if row and float(row) > MOST_ROWS:
                raise BadFile(f"{name} has a row {row.decode()[:20]}, but a sheet ends at row {MOST_ROWS:,}.")
            if merged:
                column, first, _, last = range_boundaries(merged.decode())
                spans.append(Span(first, last, column - 1))
    return sorted(span for span in spans if span.last > span.first)


class Merges:
    """A cell that is merged down belongs to each of its rows. One that is merged across stays in its first column."""

    def __init__(self, spans: list[Span]) -> None:
        self._coming = deque(spans)
        self._open: dict[int, tuple[int, Any]] = {}  # for a column: the last row, and what it shows

    def filled(self, number: int, cells: list[T]) -> list[T]:
        """Return a row's cells with those that reach down into it. Rows have to come in order."""
        self._open = {column: held for column, held in self._open.items() if held[0] >= number}
        while self._coming and self._coming[0].first <= number:
            span = self._coming.popleft()
            if span.first == number and span.column < len(cells):
                self._open[span.column] = span.last, cells[span.column]
        for column, (_, cell) in self._open.items():
            cells[column] = cell
        return cells
