"""One row of a user's file, and JSON that keeps every digit."""

import json
import math
from dataclasses import dataclass
from typing import Any, NoReturn

from snugpack.data.files.findings import BadFile, BadRow, Findings
from snugpack.errors import SnugpackError, nearest

MOST_CHARACTERS = 1 << 24  # in one row
MOST_NESTING = 64


class Number(float):
    """A float that remembers its spelling, so that ``1.50`` is trained as ``1.50``."""

    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


DECODER = json.JSONDecoder(parse_float=Number)


def json_text(value: Any, depth: int = 0) -> str:
    """As ``json.dumps`` writes it, but with numbers as they were spelt and letters unescaped."""
    if depth > MOST_NESTING:
        raise SnugpackError(f"JSON nests more than {MOST_NESTING} deep.")
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json_text(str(key))}: {json_text(item, depth + 1)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(json_text(item, depth + 1) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def column_name(name: str) -> str:
    return name.strip().casefold()


def _unless_nan(value: Any) -> Any:
    """pandas writes an empty cell as NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value


@dataclass(slots=True)
class Row:
    """``fields`` has its names in lower case. ``number`` is the line for text formats, and counts from 1.

    ``with row:`` makes a ``SnugpackError`` in the block this row's fault. If the row has ``findings``, it is noted
    there, and the work goes on after the block.
    """

    fields: dict[str, Any]
    file: str
    number: int
    findings: Findings | None = None

    @classmethod
    def of(cls, fields: Any, file: str, number: int) -> "Row":
        if not isinstance(fields, dict):
            raise BadRow(file, number, 'a row must be an object with named fields, such as "text".')
        row = cls({column_name(name): _unless_nan(value) for name, value in fields.items()}, file, number)
        if len(row.fields) != len(fields):
            row.fail("two fields have the same name, apart from letter case. Rename one.")
        return row

    @property
    def where(self) -> str:
        return f"{self.file}, row {self.number}"

    def fail(self, problem: str) -> NoReturn:
        raise BadRow(self.file, self.number, problem) from None

    def fail_file(self, problem: str) -> NoReturn:
        raise BadFile(f"{self.where}: {problem}") from None

    def leave_unused(self, what: str) -> None:
        if self.findings is not None:
            self.findings.leave_unused(what, (self.file, self.number))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, SnugpackError) or isinstance(error, BadFile):
            return False
        fault = error if isinstance(error, BadRow) else BadRow(self.file, self.number, str(error))
        if self.findings is None:
            raise fault from None
        self.findings.reject(fault)
        return True

    def value(self, name: str) -> Any:
        value = self.fields.get(column_name(name))
        if value is None and column_name(name) in self.fields:
            self.fail(f"{name} is null. Fill it in, or remove the row.")
        if value is None:
            self.fail(f"there is no column {name}, only {', '.join(self.fields)}.{nearest(name, self.fields)}")
        return value

    def text(self, name: str) -> str:
        return self.as_text(self.value(name))

    def as_text(self, value: Any) -> str:
        """A string as it is, and anything else as its JSON text."""
        try:
            plain = isinstance(value, str) or not isinstance(value, dict | list | int | float)
            text = value.decode() if isinstance(value, bytes) else str(value) if plain else json_text(value)
            text.encode()
        except SnugpackError as error:
            self.fail(str(error))
        except UnicodeError:
            self.fail("the text holds half of a surrogate pair, or bytes that are not UTF-8.")
        return text

    def parsed(self, value: Any, name: str) -> Any:
        """A structure, which a CSV cell or a ShareGPT field holds as JSON text."""
        try:
            return DECODER.decode(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            self.fail(f"{name} must be JSON ({error}).")
