"""Rows from a sheet of an Excel workbook."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain, islice
from typing import IO, Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from snugpack.data.files.findings import Findings
from snugpack.data.files.reprs import time_text
from snugpack.data.files.row import Entry, json_text
from snugpack.data.files.splits import choose
from snugpack.data.files.tables import TOP, Header, find_header
from snugpack.errors import BadFile, SnugpackError, nearest

MOST_UNPACKED = 1 << 29  # bytes
_MOST_RATIO, _SMALL = 200, 1 << 24  # how much a workbook may grow when unpacked, unless it stays small
_FULL_CELL = 32_767  # characters, beyond which writers cut a cell
_PLAIN = ("General", "@", "0")
_FORMATTED = "has formatted numbers or dates, which are trained as their values and not as they are shown"


def read_workbook(
    stream: IO[bytes], name: str, wanted: Collection[str], findings: Findings, *, split: str, sheet: str | None
) -> Iterator[Entry]:
    """Every cell becomes text. A formula gives the value that was saved with it."""
    try:
        _check_size(stream, name)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are nothing to us
            books = [load_workbook(stream, read_only=True, data_only=only, keep_links=False) for only in (True, False)]
        with closing(books[0]), closing(books[1]):
            title = _choose_sheet(books[0], name, wanted, findings, split, sheet)
            yield from _entries(_rows(books[0][title]), _rows(books[1][title]), name, wanted, findings)
    except SnugpackError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip, XML and number parsers raise
        raise BadFile(f"{name} is not a whole .xlsx workbook, or has a password: {error}") from None


def _check_size(stream: IO[bytes], name: str) -> None:
    """``zipfile`` never unpacks more than an entry declares."""
    with zipfile.ZipFile(stream) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > min(MOST_UNPACKED, max(_SMALL, _MOST_RATIO * stream.seek(0, 2))):
        raise BadFile(
            f"{name} unpacks to {size >> 20:,} MB. The limit is {MOST_UNPACKED >> 20} MB, and {_MOST_RATIO} times the "
            "file's size. Save it as CSV UTF-8."
        )


def _choose_sheet(
    book: Any, name: str, wanted: Collection[str], findings: Findings, split: str, given: str | None
) -> str:
    if given is not None:
        if given not in book.sheetnames:
            raise BadFile(
                f"{name} has no sheet {given}, only {', '.join(book.sheetnames)}.{nearest(given, book.sheetnames)}"
            )
        return given
    tops = {sheet.title: [list(map(_text, row)) for row in islice(_rows(sheet), TOP)] for sheet in book.worksheets}
    headers = {title: top[index] for title, top in tops.items() if (index := find_header(top, wanted)) is not None}
    shown = [title for title in headers if book[title].sheet_state == "visible"] or book.sheetnames[:1]
    titles = choose(shown, split, name) if len(shown) > 1 else shown
    chosen = max(titles, key=lambda title: any(cell.strip().casefold() in wanted for cell in headers.get(title, ())))
    for title in headers:
        if title != chosen:
            findings.leave_unused(f"the sheet {title}, which data.config_name can choose", (name, 1))
    return chosen


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some writers state a wrong size, and rows beyond it would be lost
    return sheet.iter_rows()


def _entries(
    values: Iterator[Any], formulas: Iterator[Any], name: str, wanted: Collection[str], findings: Findings
) -> Iterator[Entry]:
    top = list(islice(values, TOP))
    records = [list(map(_text, row)) for row in top]
    index = find_header(records, wanted)
    if index is None:
        return
    header = Header(records[index], records[:index], name, index + 1, findings)
    rows = enumerate(zip(chain(top, values), formulas, strict=True), 1)
    for number, (row, typed) in islice(rows, index + 1, None):
        fault = None
        for column, cell, source in zip(header.columns, row, typed, strict=False):
            problem = _problem(cell, source)
            if problem and column in wanted:
                fault = SnugpackError(f"{column} {problem}.")
            elif problem:
                findings.doubt(column, problem, (name, number))
            elif cell.value is not None and cell.data_type in "nd" and cell.number_format not in _PLAIN:
                findings.doubt(column, _FORMATTED, (name, number))
        cells = [*map(_text, row), *[""] * (len(header.columns) - len(row))]
        yield number, fault or header.fields(cells, number)


def _problem(cell: Any, source: Any) -> str | None:
    if cell.data_type == "e":
        return f"holds the error {cell.value}"
    if cell.value is None and source.data_type == "f" and cell.data_type == "n":
        return "holds a formula whose value was not saved. Open the workbook and save it, or store the cell as text"
    if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
        return f"fills a cell's {_FULL_CELL:,} characters, so its end has been cut off"
    return None


def _text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case str(text):
            return unescape(text)
        case datetime() as moment:
            return time_text(moment)
        case float(number):
            return f"{number:.15g}"  # all that Excel shows: 0.1 + 0.2 is 0.3
        case int(number):
            return json_text(number)
    return str(cell.value)
