"""The sheets of an Excel workbook, and the rows of one."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import IO, Any

from openpyxl import load_workbook

from snugpack.data.files.findings import Altered, Findings
from snugpack.data.files.merged import Merges, scan_sheet
from snugpack.data.files.row import Entry, column_name
from snugpack.data.files.shown import shown_text
from snugpack.data.files.splits import choose, in_doubt, some
from snugpack.data.files.tables import TOP, Header, find_header
from snugpack.errors import BadFile, SnugpackError, nearest
from snugpack.private.models import sheet_source

MOST_UNPACKED = 1 << 29  # bytes
_MOST_RATIO, _SMALL = 200, 1 << 24  # how much a workbook may grow when unpacked, unless it stays small
_MOST_COLUMNS = 2000
_FULL_CELL = 32_767  # characters, beyond which writers cut a cell
_NOTES = re.compile(
    r"notes?|read ?me|instructions?|info|about|cover|legend|guide|help|summary|meta(data)?|change ?log", re.IGNORECASE
)


def sheets_to_read(stream: IO[bytes], name: str, split: str, given: str | None) -> list[str]:
    """Return the sheets that ``given`` names; or else all that are visible and not empty, and are of this ``split``."""
    with _explained(name), _opened(stream, name) as book:
        if given is not None:
            titles = [given] if given in book.sheetnames else [title.strip() for title in given.split(",")]
            absent = next((title for title in titles if title not in book.sheetnames), None)
            if absent is not None:
                listed = ", ".join(book.sheetnames)
                raise BadFile(f"{name} has no sheet {absent}, only {listed}.{nearest(absent, book.sheetnames)}")
            return titles
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        titles = [sheet.title for sheet in visible if any(map(any, _top(sheet)))] or book.sheetnames[:1]
    tables = [title for title in titles if not _NOTES.fullmatch(title.strip())]
    doubtful = in_doubt(tables) if split == "train" else []
    if doubtful:
        raise BadFile(
            f"{name} has the sheets {some(titles)}, and the names do not tell whether to train on {some(doubtful)}. "
            f"Name the sheets to read, as in data.config_name={','.join(tables[:2])}."
        )
    return choose(titles, split, name) if len(titles) > 1 else titles


def read_sheet(
    stream: IO[bytes], name: str, title: str | None, wanted: Collection[str], findings: Findings, *, alone: bool
) -> Iterator[Entry]:
    """Every cell becomes the text that it shows. A formula gives the value that was saved with it."""
    with _explained(name), _opened(stream, name) as values, _opened(stream, name, formulas=True) as formulas:
        title = title or values.sheetnames[0]
        with sheet_source(values[title]) as source:
            merges = Merges(scan_sheet(source, name))
        top = _top(values[title])
        index = find_header(top, wanted)
        if index is None or not (alone or _holds_samples(top, index, name, title, wanted)):
            return
        header = Header(top[index], name, index + 1, findings)
        if len(header.columns) > _MOST_COLUMNS:
            raise BadFile(f"{name} has over {_MOST_COLUMNS:,} columns, the limit for a sheet.")
        rows = zip(*(_rows(book[title], len(header.columns) + 1) for book in (values, formulas)), strict=True)
        for number, (row, typed) in islice(enumerate(rows, 1), index + 1, None):
            if any(cell.value is not None for cell in typed):
                yield number, _fields(header, merges.filled(number, list(zip(row, typed, strict=True))), number, wanted)


def _holds_samples(top: list[list[str]], index: int, name: str, title: str, wanted: Collection[str]) -> bool:
    """One of several sheets may be notes. A table under headings that are not known may be either."""
    if not wanted or any(column_name(cell) in wanted for cell in top[index]):
        return True
    cells = [sum(map(bool, record)) for record in top if any(record)]
    if (len(cells) > 2 or max(cells) > 1) and not _NOTES.fullmatch(title.strip()):
        raise BadFile(
            f"{name} has no known heading among {', '.join(filter(None, top[index]))}. Give it those of the other "
            "sheets, or name the sheets to read, as in data.config_name=January,February."
        )
    return False


def _fields(header: Header, cells: list[tuple[Any, Any]], number: int, wanted: Collection[str]) -> Any:
    """``cells`` has each one as it was saved, and as it was typed."""
    texts = []
    for column, (cell, typed) in zip([*header.columns, ""], cells, strict=True):
        problem, text = _problem(cell, typed), ""
        try:
            text = shown_text(cell)
        except SnugpackError as error:
            problem = str(error)
        if problem and column in wanted:
            return SnugpackError(f"{column} {problem}.")
        if problem:
            header.findings.doubt(column, Altered(problem), (header.file, number))
        texts.append(text)
    return header.fields(texts, number)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except SnugpackError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip, XML and number parsers raise
        raise BadFile(f"{name} is not a whole .xlsx workbook, or has a password: {error}") from None


def _opened(stream: IO[bytes], name: str, *, formulas: bool = False) -> closing[Any]:
    _check_size(stream, name)
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are nothing to us
        return closing(load_workbook(stream, read_only=True, data_only=not formulas, keep_links=False))


def _rows(sheet: Any, width: int | None = None) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some writers state a wrong size, and rows beyond it would be lost
    return sheet.iter_rows(max_col=width)


def _top(sheet: Any) -> list[list[str]]:
    def text(cell: Any) -> str:
        with suppress(SnugpackError):
            return shown_text(cell)
        return str(cell.value)

    return [list(map(text, row)) for row in islice(_rows(sheet), TOP)]


def _check_size(stream: IO[bytes], name: str) -> None:
    """``zipfile`` never unpacks more than an entry declares."""
    with zipfile.ZipFile(stream) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > min(MOST_UNPACKED, max(_SMALL, _MOST_RATIO * stream.seek(0, 2))):
        raise BadFile(
            f"{name} unpacks to {size >> 20:,} MB. The limit is {MOST_UNPACKED >> 20} MB, and {_MOST_RATIO} times the "
            "file's size. Save it as CSV UTF-8."
        )


def _problem(cell: Any, source: Any) -> str | None:
    if cell.data_type == "e":
        return f"holds the error {cell.value}"
    if cell.value is None and source.data_type == "f" and cell.data_type == "n":
        return "holds a formula whose value was not saved. Open the workbook and save it, or store the cell as text"
    if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
        return f"fills a cell's {_FULL_CELL:,} characters, so its end has been cut off"
    return None
