"""Which tool's call and which slot's value are being written. Training and decoding both ask this scanner."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

Owners = tuple[str | None, ...]


class Window:
    """Reads an answer piece by piece. A slot is open from ``"s3": "`` until that JSON string ends::

        text    Jose  ",  _"  s  3  ":  _"  s   3   .   3   ",
        open    s4    -   -   -  -  -   s3  s3  s3  s3  s3  -

    Where names are kept, a tool is open from ``"name":`` at the start of a line until that line ends.
    """

    def __init__(self, slots: Iterable[str], tools: Iterable[str | None] = ()) -> None:
        self._openers = {f'{json.dumps(slot)}: "': slot for slot in slots}
        self._tools = {f"{json.dumps(tool)}:": tool for tool in set(tools) if tool is not None}
        self._outside = ""
        self._escaped = False
        self.open: str | None = None
        self.tool: str | None = None

    def read(self, text: str) -> str | None:
        """The slot that is open after ``text``."""
        for character in text:
            if self._tools and character == "\n":
                self.open, self.tool, self._outside, self._escaped = None, None, "", False
            elif self.open is None:
                self._outside += character
                if character == ":" and self.tool is None:
                    self.tool = self._tools.get(self._outside.lstrip())
                elif self._outside.endswith(': "'):
                    self.open = next((s for o, s in self._openers.items() if self._outside.endswith(o)), None)
            elif self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self.open, self._outside = None, ""
        return self.open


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
