"""JSON values from a stream, wherever its lines break."""

import json
import re
from typing import IO, Any

from snugpack.data.files.row import DECODER, MOST_CHARACTERS, TOO_LONG
from snugpack.errors import SnugpackError

_CHUNK = 1 << 16  # characters read at once
_MOST_SKIPPED = 1 << 30  # characters searched for the end of a line
_LONGEST_WORD = 16  # a fault so near the end of what has been read may be a word that goes on, such as -Infinity
_QUICK = json.JSONDecoder()  # finds where a long value ends, without the cost of keeping spellings
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks


class TooLong(SnugpackError):
    """A value over the limit for a row."""


class Invalid(SnugpackError):
    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


class Scanner:
    """It holds little more than one row. ``line`` is that of ``place``."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.text, self.place, self.line = stream, "", 0, 1
        self._dropped = 0  # characters of the first line of ``text`` that are no longer held

    def peek(self) -> str:
        """Move to the next character that is no space, and give it; nothing at the end."""
        while True:
            self.move(_GAP.match(self.text, self.place).end())  # type: ignore[union-attr]
            if self.place < len(self.text) or not self._read():
                return self.text[self.place : self.place + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self.invalid(f"Expecting {' or '.join(map(repr, marks))}", self.place)
        self.place += 1
        return mark

    def move(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place

    def decode(self) -> tuple[Any, int]:
        """The value that starts here, and where it ends."""
        decoder = DECODER if len(self.text) - self.place < MOST_CHARACTERS else _QUICK
        while True:
            try:
                value, end = decoder.raw_decode(self.text, self.place)
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) - _LONGEST_WORD and not error.msg.startswith("Unterminated string"):
                    raise self.invalid(error.msg, error.pos) from None
                if len(self.text) - self.place > MOST_CHARACTERS:
                    raise TooLong(TOO_LONG) from None
                if not self._read():
                    raise self.invalid(error.msg, error.pos) from None
                decoder = _QUICK
            except SnugpackError:
                raise
            except (ValueError, RecursionError):
                raise SnugpackError("not valid JSON (too deep or too long).") from None
            else:
                if end - self.place > MOST_CHARACTERS:
                    raise TooLong(TOO_LONG)
                if decoder is DECODER:
                    return value, end
                decoder = DECODER

    def value(self) -> Any:
        self.peek()
        value, end = self.decode()
        self.move(end)
        return value

    def invalid(self, reason: str, place: int) -> Invalid:
        line = self.line + self.text.count("\n", self.place, place)
        return Invalid(f"not valid JSON ({reason.removesuffix(' at')}, column {self.column(place) + 1}).", line)

    def column(self, place: int) -> int:
        start = self.text.rfind("\n", 0, place) + 1
        return place - start + (0 if start else self._dropped)

    def skip_line(self) -> bool:
        """Says whether the line ended as an object does."""
        skipped = 0
        while (end := self.text.find("\n", self.place)) < 0:
            skipped, self.place = skipped + len(self.text) - self.place, len(self.text)
            if skipped > _MOST_SKIPPED:
                raise TooLong(TOO_LONG)
            if not self._read():
                return True
        closed = self.text[max(self.place, end - 80) : end].rstrip(", \t").endswith("}")
        self.move(end + 1)
        return closed

    def _read(self) -> bool:
        """Up to the end of a line where one is near, so that what follows a row on its line is in sight."""
        size = min(max(_CHUNK, len(self.text) - self.place), MOST_CHARACTERS // 4)
        more = self.stream.read(size) + self.stream.readline(size)
        if more:
            self._dropped = self.column(self.place)
            self.text, self.place = self.text[self.place :] + more, 0
        return bool(more)
