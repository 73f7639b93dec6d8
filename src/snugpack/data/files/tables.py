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
from snugpack.data.files.findings import Altered, Findings
from snugpack.data.files.quoting import literal_unless_quoted
from snugpack.data.files.row import MOST_CHARACTERS, TOO_LONG, ZERO_BYTE, Entry, column_name
from snugpack.errors import BadFile, SnugpackError

TOP = 30  # records among which the header is looked for
_TOTALS = re.compile(r"((grand|sub)[ -]?)?totals?( \(.*\))?:?|(sum|average):?|(zwischen|gesamt)?summe:?|gesamt:?")
_FIGURES = re.compile(r"[\W\d]*\d[\W\d]*")
_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#ERROR!")  # of a spreadsheet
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

    def __init__(self, cells: Sequence[str], name: str, number: int, findings: Findings) -> None:
        self.columns, self.file, self.findings = [column_name(cell) for cell in cells], name, findings
        while not self.columns[-1]:
            self.columns.pop()
        self.named = [column for column in self.columns if column]
        if len(set(self.named)) < len(self.named):
            raise BadFile(f"{name}, row {number}: two columns have the same name. Rename one.")

    def fields(self, cells: Sequence[str], number: int) -> dict[str, Any] | SnugpackError:
        """Return nothing for an empty row or for the header again, and the fault of a line of totals."""
        filled = [cell for cell in cells if cell.strip()]
        if not filled:
            return {}
        if (
            len(filled[0]) < 30
            and _TOTALS.fullmatch(column_name(filled[0]))
            and _FIGURES.fullmatch("".join(filled[1:]))
        ):
            return SnugpackError("this is a line of totals, not a sample. Remove it.")
        if (
            len(self.named) > 1
            and column_name(cells[0].lstrip("\ufeff")) == self.columns[0]
            and self._is_repeated(cells)
        ):
            return {}
        fields, doubt = {}, partial(self.findings.doubt, place=(self.file, number))
        for place, cell in enumerate(cells):
            column = self.columns[place] if place < len(self.columns) else ""
            if column:
                if cell.startswith("#") and cell in _ERRORS:
                    doubt(column, Altered(f"holds the error {cell}"))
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
    header = Header(records[index], name, end, findings)
    rest: Iterable[str] = chain(top[end:], lines)
    if top[end - 1].endswith(("\r", "\r\n")):  # what changed the ends of the rows has changed those in the cells too
        rest = (line.rstrip("\r\n") + "\n" for line in rest)
    width = len(header.columns)
    if separator == "\t" and '"' not in top[end - 1]:
        rest = literal_unless_quoted(rest, top[end - 1].count("\t") + 1)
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
