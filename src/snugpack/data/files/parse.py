"""Rows from one open file, for each format."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice
from typing import IO, Any

from snugpack.data.files.row import DECODER, MOST_CHARACTERS, Row, column_name
from snugpack.errors import SnugpackError
from snugpack.notices import say_once

MOST_DOCUMENT = 1 << 30  # characters in a JSON file that is not one row to a line
_TITLE_LINES = 30  # lines above a table's header
_GAP = re.compile(r"\s*")


def lines_of(stream: IO[str], name: str, most: int = MOST_CHARACTERS) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(most + 1), ""), 1):
        if len(line) > most:
            raise SnugpackError(f"{name}, row {number}: over {most:,} characters, the limit for a row.")
        if "\0" in line:
            raise SnugpackError(f"{name}, row {number}: a zero byte, so this is not UTF-8 text. Save it as UTF-8.")
        yield line


def read_json(stream: IO[str], name: str, wanted: Collection[str]) -> Iterator[Row]:
    """JSON Lines, an array, or an object around one array. The content decides, not the file's ending."""
    lines = enumerate(lines_of(stream, name, MOST_DOCUMENT), 1)
    number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first:
        return
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[")):
        text = "\n" * (number - 1) + first + stream.read(MOST_DOCUMENT)
        if stream.read(1):
            raise SnugpackError(f"{name} is one JSON document of over 1 GB. Save it as JSON Lines.")
        values = _document(text, name)
    else:
        values = ((n, _line(line, name, n)) for n, line in chain([(number, first)], lines) if line.strip())
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict) and not any(column_name(key) in wanted for key in only):
        arrays = [value for value in only.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        head = list(enumerate(arrays[0], 1)) if len(arrays) == 1 else head
    for number, value in chain(head, values):
        yield Row.of(value, name, number)


def _line(line: str, name: str, number: int) -> Any:
    if len(line) > MOST_CHARACTERS and number > 1:
        raise SnugpackError(f"{name}, row {number}: over {MOST_CHARACTERS:,} characters, the limit for a row.")
    try:
        return DECODER.decode(line.lstrip("\ufeff"))  # files that were joined keep their byte-order marks
    except (ValueError, RecursionError) as error:
        raise _broken(error, f"{name}, row {number}") from None


def _document(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects one after another, decoded one at a time."""

    def skip(place: int) -> int:
        return _GAP.match(text, place).end()  # type: ignore[union-attr]

    array = text.startswith("[", skip(0))
    place, number = skip(skip(0) + array), 1
    try:
        while not text.startswith("]", place) if array else place < len(text):
            value, place = DECODER.raw_decode(text, place)
            place = skip(place)
            if array and not text.startswith((",", "]"), place):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, place)
            yield number, value
            place, number = skip(place + text.startswith(",", place)), number + 1
        if array and skip(place + 1) < len(text):
            raise json.JSONDecodeError("Text after the array; each row must be an object", text, skip(place + 1))
    except (ValueError, RecursionError) as error:
        line = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise _broken(error, f"{name}, row {number}{line}") from None


def _broken(error: Exception, where: str) -> SnugpackError:
    reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or too long"
    return SnugpackError(f"{where}: not valid JSON ({reason}). Mend or remove the row.")


def read_table(stream: IO[str], name: str, wanted: Collection[str]) -> Iterator[Row]:
    """Every cell stays text. The header is the first line that names the most ``wanted`` columns."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = lines_of(stream, name)
    top = list(islice(lines, _TITLE_LINES))
    if not any(line.strip() for line in top):
        return

    def header_at(index: int, separator: str) -> list[str]:
        return [
            column_name(cell) for cell in next(csv.reader([top[index]], delimiter=separator, skipinitialspace=True))
        ]

    def merit(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        cells = set(header_at(*choice)) - {""}
        return min(2, len(cells.intersection(wanted))), bool(cells), -choice[0], len(cells)

    separators = "\t,;|" if ".tsv" in name.lower() else ",\t;|"
    start, separator = max(((index, mark) for index in range(len(top)) for mark in separators), key=merit)
    header = header_at(start, separator)
    while not header[-1]:
        header.pop()
    named = [cell for cell in header if cell]
    if len(set(named)) < len(named):
        raise SnugpackError(f"{name}, row {start + 1}: two columns have the same name. Rename one.")
    if any(line.strip(f"{separator} \n") for line in top[:start]):
        say_once(f"{name}: the header is on line {start + 1}; what stands above it is not data.")
    spaced = f"{separator} " in top[start]
    reader = csv.reader(chain(top[start + 1 :], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        number = start + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise SnugpackError(
                f'{name}, row {number}: {error}. A cell that starts with " must end with it, and double those inside.'
            ) from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise SnugpackError(
                f"{name}, row {number}: {len(cells)} cells under {len(header)} headings ({', '.join(named)}). "
                f"Put quotes around a cell that holds {separator!r} or a line break."
            )
        if len(named) > 1 and [column_name(cell) for cell in cells[: len(header)]] == header:
            say_once(f"{name}: the header appears again further down, and is skipped there.")
            continue
        yield Row({column: cell for column, cell in zip(header, cells, strict=False) if column}, name, number)


def read_text(stream: IO[str], name: str, sample_by: str) -> Iterator[Row]:
    lines = enumerate(lines_of(stream, name), 1)
    if sample_by == "line":
        yield from (Row({"text": line.removesuffix("\n")}, name, number) for number, line in lines if line.strip())
        return
    for _, group in groupby(lines, key=lambda item: sample_by == "document" or bool(item[1].strip())):
        numbers, texts = zip(*group, strict=True)
        row = Row({"text": "".join(texts).strip("\n")}, name, numbers[0])
        if len(row.fields["text"]) > MOST_CHARACTERS:
            row.fail(f"over {MOST_CHARACTERS:,} characters, the limit for a row. Set data.sample_by=line.")
        if row.fields["text"].strip():
            yield row


def read_parquet(stream: IO[bytes], name: str) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(stream).iter_batches(256)
        for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Row.of(without_nulls(fields), name, number)
    except pyarrow.ArrowException as error:
        raise SnugpackError(f"{name} is not a whole Parquet file: {error}") from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object the keys of all the others, as nulls. Inside a cell they are taken out again."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
        return [clean(item) for item in value] if nested else value

    return {name: clean(value) for name, value in fields.items()}
