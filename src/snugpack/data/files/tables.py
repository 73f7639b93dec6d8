"""Rows from cells under a header: CSV and its kin, and the part that they share with workbooks."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from snugpack.data.files.exported import from_cell
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import MOST_CHARACTERS, TOO_LONG, ZERO_BYTE, Entry, column_name
from snugpack.errors import BadFile, SnugpackError
from snugpack.notices import say_once

TOP = 30  # records among which the header is looked for
_TOTALS = {"total", "totals", "grand total", "sum"}
_FIGURES = re.compile(r"[\d\s.,%-]+")
_HEADING = re.compile(r"([^\W\d]|#)[\w .()/?#-]{0,59}")


def find_header(top: Sequence[Sequence[str]], wanted: Collection[str]) -> int | None:
    """The first record, unless it cannot head what follows: a title is narrower, and notes do not read as headings."""
    header, gap = None, False
    held: list[str] = []
    for index, record in enumerate(top):
        indexed = header is not None and not top[header][0] and "".join(record[:1]).isdecimal()  # as pandas writes
        cells = [name for cell in record[indexed:] if (name := column_name(cell))]
        if not cells:
            gap = header is not None
            continue
        known, before = (sum(cell in wanted for cell in own) for own in (cells, held))
        if header is None:
            displaces = True
        elif before:
            displaces = before < len(held) < len(cells) and known > before
        elif not all(map(_HEADING.fullmatch, held)):
            displaces = known > 0 or (len(held) < len(cells) and all(map(_HEADING.fullmatch, cells)))
        else:
            wider = len(held) < len(cells) and (known > 0 or len(held) == 1)
            displaces = wider or (gap and known >= min(2, len(cells)) and len(held) <= len(cells))
        if displaces:
            header, held, gap = index, cells, False
    return header


class Header:
    """The headings on one line of a table, which give names to the cells below."""

    def __init__(
        self, cells: Sequence[str], above: Iterable[Sequence[str]], name: str, number: int, findings: Findings
    ):
        self.columns, self.file, self.findings = [column_name(cell) for cell in cells], name, findings
        while not self.columns[-1]:
            self.columns.pop()
        self.named = [column for column in self.columns if column]
        if len(set(self.named)) < len(self.named):
            raise BadFile(f"{name}, row {number}: two columns have the same name. Rename one.")
        if any(cell.strip() and not cell.startswith("sep=") for record in above for cell in record):
            say_once(f"{name}: the header is on line {number}; what stands above it is not data.")

    def fields(self, cells: Sequence[str], number: int) -> dict[str, Any]:
        """Nothing for an empty row, or for the header again."""
        if not any(map(str.strip, cells)):
            return {}
        first = column_name(cells[0].lstrip("\ufeff"))
        if first in _TOTALS and _FIGURES.fullmatch("".join(cells[1:])):
            self.findings.remark("rows that look like a table's totals, and are read as data", (self.file, number))
        if len(self.named) > 1 and first == self.columns[0] and self._is_repeated(cells):
            say_once(f"{self.file}: the header appears again further down, and is skipped there.")
            return {}
        fields, doubt = {}, partial(self.findings.doubt, place=(self.file, number))
        for place, cell in enumerate(cells):
            column = self.columns[place] if place < len(self.columns) else ""
            if column:
                fields[column] = from_cell(column, cell, doubt) if cell.startswith(("[", "{")) else cell
            elif cell.strip() and not (place == 0 and cell.isdecimal()):  # pandas writes its index with no heading
                self.findings.leave_unused(f"column {place + 1}, which has no heading", (self.file, number))
        return fields

    def _is_repeated(self, cells: Sequence[str]) -> bool:
        return [column_name(cell) for cell in cells[1 : len(self.columns)]] == self.columns[1:]


def read_csv(stream: IO[str], name: str, wanted: Collection[str], findings: Findings) -> Iterator[Entry]:
    """Every cell stays text. ``stream`` must leave line ends as they are."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = _lines(stream, name)
    top = list(islice(lines, TOP))
    separator = _separator(top, wanted, "\t,;|" if ".tsv" in name.lower() else ",\t;|")
    records, ends = _records(top, separator)
    index = find_header(records, wanted)
    if index is None:
        return
    end = ends[index]
    header = Header(records[index], records[:index], name, end, findings)
    rest: Iterable[str] = chain(top[end:], lines)
    if top[end - 1].endswith(("\r", "\r\n")):  # what changed the ends of the rows has changed those in the cells too
        rest = (line.rstrip("\r\n") + "\n" for line in rest)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=f"{separator} " in top[end - 1], strict=True)
    while True:
        number = end + 1 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f'{error}. A cell that starts with " must end with it, and double those inside.'
            if end + reader.line_num > number:  # it may have swallowed any number of rows
                raise BadFile(f"{name}, row {number}: {problem}") from None
            yield number, SnugpackError(problem)
            continue
        if cells is None:
            return
        width = len(header.columns)
        if (len(cells) < width or any(cells[width:])) and any(map(str.strip, cells)):
            problem = f"{len(cells)} cells under {width} headings ({', '.join(header.named)})."
            yield number, SnugpackError(f"{problem} Put quotes around a cell that holds {separator!r} or a line break.")
        else:
            yield number, header.fields(cells, number)


def _lines(stream: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS or "\0" in line:
            raise BadFile(f"{name}, row {number}: {ZERO_BYTE if chr(0) in line else TOO_LONG}")
        yield line.removeprefix("\ufeff") if number == 1 else line


def _records(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The records in some lines, and the line on which each ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records, ends = [], []
    with suppress(csv.Error):  # the reading proper reports it
        for record in reader:
            records.append(record)
            ends.append(reader.line_num)
    return records, ends


def _separator(top: list[str], wanted: Collection[str], choices: str) -> str:
    """The one under which the first line names wanted columns, or else the most lines have the same width."""

    def merit(separator: str) -> tuple[int, int, int]:
        records = [record for record in _records(top, separator)[0] if any(record)]
        first = {column_name(cell) for cell in records[0]} if records else set()
        known = len(first.intersection(wanted))
        if known:
            return known, len(first), 0
        widths = Counter(len(record) for record in records if len(record) > 1)
        return 0, 0, max(widths.values(), default=0)

    return max(choices, key=merit)
