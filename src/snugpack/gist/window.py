"""Which tool's call and which slot's value are being written. Training and decoding both ask this scanner."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

Owners = tuple[str | None, ...]


class Scanner(ABC):
    """Reads an answer piece by piece."""

    open: str | None = None
    tool: str | None = None
    _outside = ""
    _escaped = False

    def read(self, text: str) -> str | None:
        """The slot that is open after ``text``."""
        for character in text:
            self._take(character)
        return self.open

    @abstractmethod
    def _take(self, character: str) -> None: ...

    def _ends_string(self, character: str) -> bool:
        ends = character == '"' and not self._escaped
        self._escaped = character == "\\" and not self._escaped
        return ends


class Window(Scanner):
    """A slot is open from ``"s3": "`` until that JSON string ends::

    text    Jose  ",  _"  s  3  ":  _"  s   3   .   3   ",
    open    s4    -   -   -  -  -   s3  s3  s3  s3  s3  -
    """

    def __init__(self, slots: Iterable[str]) -> None:
        self._openers = {f'{json.dumps(slot)}: "': slot for slot in slots}

    def _take(self, character: str) -> None:
        if self.open is None:
            self._outside += character
            if self._outside.endswith(': "'):
                self.open = next((s for o, s in self._openers.items() if self._outside.endswith(o)), None)
        elif self._ends_string(character):
            self.open, self._outside = None, ""


class NamedWindow(Scanner):
    """A tool is open from ``"name":`` at the start of a line until that line ends.

    A slot is open from ``"name":`` until its value ends, of whatever type. That early, its gist helps to decide whether
    there is a value at all.
    """

    def __init__(self, slots: Iterable[str], tools: Iterable[str | None]) -> None:
        self._openers = {f"{json.dumps(slot)}:": slot for slot in slots}
        self._tools = {f"{json.dumps(tool)}:": tool for tool in set(tools) if tool is not None}
        self._new_line()

    def _new_line(self) -> None:
        self.open, self.tool, self._outside = None, None, ""
        self._depth, self._quoted, self._escaped = 0, False, False

    def _take(self, character: str) -> None:
        if character == "\n":
            self._new_line()
        elif self.open is not None:
            if self._ends_value(character):
                self.open = None
        else:
            self._outside = (self._outside + character).lstrip(" ,{")
            if self.tool is None and self._outside in self._tools:
                self.tool, self._outside = self._tools[self._outside], ""
            elif self._outside in self._openers:
                self.open, self._outside = self._openers[self._outside], ""

    def _ends_value(self, character: str) -> bool:
        if self._quoted:
            self._quoted = not self._ends_string(character)
            return not self._quoted and not self._depth
        self._quoted = character == '"'
        self._depth = max(0, self._depth + (character in "[{") - (character in "]}"))
        return character in ",]}" and not self._depth


def window_for(slots: Iterable[str], tools: Sequence[str | None]) -> Scanner:
    """``tools`` is empty unless names are kept."""
    return NamedWindow(slots, tools) if tools else Window(slots)


def visible(
    owners: Sequence[str | None], tools: Sequence[str | None], slot: str | None, tool: str | None
) -> list[bool]:
    """Of the kept tokens, one with an owner is seen only while that slot is open, and an open tool hides the others."""
    if tool is None:
        return [owner in (None, slot) for owner in owners]
    return [owner in (None, slot) and own in (None, tool) for owner, own in zip(owners, tools, strict=True)]


class Spelling(dict[int, str]):
    """The text that each token adds in the middle of a sequence.

    SentencePiece drops the space of a sequence's first token, so a token is decoded behind another. Part of a
    character comes out as U+FFFD, which the window passes over like any other text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._skip = len(self.text(self._before))

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def __missing__(self, token: int) -> str:
        self[token] = self.text([*self._before, token])[self._skip :]
        return self[token]
