"""Tab-separated files are of two kinds: quoted as a spreadsheet writes them, and with quotes that are only text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

_SHOWN = 20_000  # lines, from the first quote on, that tell the kinds apart
_QUOTED_CELL = re.compile(r' *"([^"]|"")*"')


def literal_unless_quoted(lines: Iterable[str], width: int) -> Iterator[str]:
    """Yield the lines for ``csv.reader``. If their quotes are only text, cells that have one are quoted for it."""
    lines = iter(lines)
    for line in lines:
        if '"' in line:
            shown = [line, *islice(lines, _SHOWN)]
            rest = chain(shown, lines)
            yield from rest if _is_quoted(shown, width) else map(_with_literal_quotes, rest)
        else:
            yield line


def _is_quoted(lines: list[str], width: int) -> bool:
    """Whether a program that quotes has written these lines."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    misfits = sum(len(row) != width for row in rows)
    faults = _faults_as_quoted(lines, width)
    if faults or misfits:
        return faults < misfits
    cells = [cell for row in rows for cell in row if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, cells)):  # with one column, a cell of several lines looks so too
        return width == 1 and not any(line.count('"') % 2 and not _opens_or_closes(line) for line in lines)
    # Such a program quotes a cell for its quotes or, in Excel, for a comma. R quotes all text.
    return any('"' in cell.strip()[1:-1] or "," in cell for cell in cells) or len(cells) >= max(2, len(rows)) * width


def _opens_or_closes(line: str) -> bool:
    return line.startswith('"') or line.rstrip().endswith('"')


def _faults_as_quoted(lines: list[str], width: int) -> int:
    reader, faults = csv.reader(lines, delimiter="\t", strict=True), 0
    while True:
        try:
            row = next(reader, None)
        except csv.Error:
            faults += len(lines) <= _SHOWN or reader.line_num < len(lines)  # the last cell may go on
            continue
        if row is None:
            return faults
        faults += any(map(str.strip, row)) and len(row) != width


def _with_literal_quotes(line: str) -> str:
    cells = line.rstrip("\r\n").split("\t")
    return "\t".join('"' + cell.replace('"', '""') + '"' if '"' in cell else cell for cell in cells) + "\n"
