"""One row of a user's file, and JSON that keeps every digit."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import xxhash

from snugpack.data.files.findings import BadRow, Findings
from snugpack.data.files.reprs import Elided, from_repr
from snugpack.errors import BadFile, SnugpackError, nearest
from snugpack.files import without_repeated_keys

MOST_CHARACTERS = 1 << 24  # in one row
MOST_NESTING = 64
TOO_LONG = f"over {MOST_CHARACTERS:,} characters, the limit for a row."
ZERO_BYTE = "a zero byte, so this is not UTF-8 text. Remove it, or name the encoding, as in data.encoding=utf-16."
_INDEX = re.compile(r"unnamed: 0(\.\d+)*|__index_level_\d+__")  # what pandas calls its own row numbers

Entry = tuple[int, Any]
"""What a file's reader gives: a row's number, and its fields or the ``SnugpackError`` that says why it has none."""


class Number(float):
    """A float that remembers its spelling, so that ``1.50`` is trained as ``1.50``."""

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


DECODER = json.JSONDecoder(parse_float=Number, object_pairs_hook=without_repeated_keys)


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


@lru_cache(256)
def _columns(names: tuple[str, ...]) -> tuple[str | None, ...] | None:
    """The column for each name, or nothing if two would share one. An index gets no column."""
    columns = [column_name(name) for name in names]
    return (
        tuple(None if _INDEX.fullmatch(name) else name for name in columns) if len(set(columns)) == len(names) else None
    )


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
            unnamed = 'a row must be an object with named fields, such as "text".'
            raise BadRow(file, number, str(fields) if isinstance(fields, SnugpackError) else unnamed)
        columns = _columns(tuple(fields))
        if columns is None:
            raise BadRow(file, number, "two fields have the same name, apart from letter case. Rename one.")
        pairs = zip(columns, fields.values(), strict=True)
        # pandas writes an empty cell as NaN, which alone differs from itself.
        return cls(
            {name: None if isinstance(v, float) and v != v else v for name, v in pairs if name is not None},
            file,
            number,
        )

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

    def doubt(self, problem: str) -> None:
        """Fail, unless values that an export may have changed are to be trained as they are stored."""
        if self.findings is not None and not self.findings.as_stored:
            self.fail(f"{problem}. Store it as it is to be learnt, or set data.as_stored=true to train it so.")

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

    def group(self, column: str) -> int:
        """A number for the row's value in ``data.split_by``, which is the same in every kind of file."""
        text = self.text(column).strip()
        if not text:
            self.fail(f"{column} is empty. Fill it in, or remove the row.")
        text = re.sub(r"^(-?\d+)\.0$", r"\1", text)  # pandas writes 7 as 7.0
        return xxhash.xxh3_64_intdigest(text.encode()) >> 1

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
        """A structure, which a CSV cell or a ShareGPT field holds as JSON text, and pandas as Python prints it."""
        if not isinstance(value, str):
            return value
        try:
            return DECODER.decode(value)
        except (ValueError, RecursionError) as error:
            reason = str(error)
        if value.startswith(("[", "{")):
            try:
                return from_repr(value)
            except Elided as error:
                self.fail(f"{name} {error}")
            except (ValueError, RecursionError):
                pass
        self.fail(f"{name} must be JSON ({reason}).")
