"""Rows from JSON: objects one after another, an array of them, or a table that is one object."""

import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from snugpack.data.files.findings import Findings
from snugpack.data.files.row import TOO_LONG, ZERO_BYTE, Entry, column_name
from snugpack.data.files.scanner import Invalid, Scanner, TooLong
from snugpack.errors import BadFile, SnugpackError

_ROW_END = re.compile(r"[^\S\n]*(?:,[^\S\n]*)?(?=[\n{\ufeff]|\Z)")
_FIRST_OBJECT = re.compile(r"\[\s*\{")


def read_json(stream: IO[str], name: str, wanted: Collection[str], findings: Findings) -> Iterator[Entry]:
    """The content decides the form, not the file's ending."""
    scanner = Scanner(stream)
    first = scanner.peek()
    if "\0" in scanner.text[:4]:
        raise BadFile(f"{name}, row 1: {ZERO_BYTE}")
    if first == "[":
        yield from _array(scanner, name)
        if scanner.peek():
            raise BadFile(f"{name}, line {scanner.line}: text after the array. Each row must be an object.")
        return
    alone = True
    while opening := scanner.peek():
        line = scanner.line
        try:
            value, end = scanner.decode()
            tail = _ROW_END.match(scanner.text, end)
            if not tail:
                raise scanner.invalid("Extra data", end)
        except SnugpackError as error:
            indent = scanner.column(scanner.place)
            if alone and isinstance(error, TooLong) and _enter_table(scanner, wanted, findings, name):
                yield from _large_table(scanner, name, findings)
            else:
                yield line, _explained(error, line, _skip_row(scanner, name, indent if opening == "{" else None))
        else:
            scanner.move(tail.end())
            if alone and not scanner.peek() and (rows := _table(value, wanted, findings, name)):
                yield from enumerate(rows, 1)
            else:
                yield line, value
        alone = False


def _explained(error: SnugpackError, first: int, last: int) -> SnugpackError:
    """For a broken row that runs from line ``first`` to line ``last``."""
    if isinstance(error, Invalid) and error.line > last:
        error = SnugpackError("not valid JSON (it ends before its object is closed).")
    elif isinstance(error, Invalid) and last > first:
        error = SnugpackError(f"{error} That is on line {error.line}.")
    return SnugpackError(f"{error} The row runs to line {last}.") if last > first else error


def _skip_row(scanner: Scanner, name: str, indent: int | None) -> int:
    """A broken object goes on until a line opens another, no further in than itself. Gives its last line."""
    line = last = scanner.line
    try:
        if not scanner.skip_line() and indent is not None:
            while (mark := scanner.peek()) and (mark != "{" or scanner.column(scanner.place) > indent + 1):
                last = scanner.line
                scanner.skip_line()
    except TooLong:
        raise BadFile(f"{name}, row {line}: {TOO_LONG}") from None
    return last


def _array(scanner: Scanner, name: str) -> Iterator[Entry]:
    """Nothing shows where a broken item of an array ends, so it is a fault of the file."""
    scanner.take("[")
    number = 1
    try:
        while scanner.peek() != "]":
            value = scanner.value()
            if scanner.peek() != "]":
                scanner.take(",]")
            yield number, value
            number += 1
    except SnugpackError as error:
        line = error.line if isinstance(error, Invalid) else scanner.line
        raise BadFile(f"{name}, row {number} (line {line}): {error}") from None
    scanner.take("]")


def _table(only: Any, wanted: Collection[str], findings: Findings, name: str) -> list[Any]:
    """The rows of a file that is one object, in the forms that pandas and web services write; none if it is a row."""
    if not isinstance(only, dict) or not only:
        return []
    values = list(only.values())
    used = [value for key, value in only.items() if column_name(key) in wanted]
    if all(isinstance(value, dict) and value for value in values):
        if all(map(str.isdecimal, only)):
            return values
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
            return [{key: column[index] for key, column in only.items()} for index in values[0]]
    if all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values) and any(
        isinstance(value[0], str | list) for value in used
    ):
        return [dict(zip(only, cells, strict=True)) for cells in zip(*values, strict=True)]
    match only:
        case {"columns": [*names], "data": [*rows]} if all(type(r) is list and len(r) == len(names) for r in rows):
            return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]
    arrays = [key for key, value in only.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if used or len(arrays) != 1:
        return []
    for key in only:
        if key != arrays[0]:
            findings.leave_unused(f"{key} beside the rows", (name, 1))
    return only[arrays[0]]


def _enter_table(scanner: Scanner, wanted: Collection[str], findings: Findings, name: str) -> bool:
    """Move to the array of rows inside an object that is too large to be a row itself, if it has one."""
    passed: list[str] = []
    try:
        scanner.take("{")
        while column_name(key := str(scanner.value())) not in wanted:
            scanner.take(":")
            if scanner.peek() and _FIRST_OBJECT.match(scanner.text, scanner.place):
                for key in passed:
                    findings.leave_unused(f"{key} beside the rows", (name, 1))
                return True
            passed.append(key)
            scanner.value()
            scanner.take(",")
    except SnugpackError:
        pass
    return False


def _large_table(scanner: Scanner, name: str, findings: Findings) -> Iterator[Entry]:
    yield from _array(scanner, name)
    try:
        while scanner.take(",}") == ",":
            findings.leave_unused(f"{scanner.value()} beside the rows", (name, 1))
            scanner.take(":")
            scanner.value()
    except SnugpackError as error:
        raise BadFile(f"{name}, line {scanner.line}: {error}") from None
