"""Which slot's value is being written. Training and decoding both ask this scanner."""

import json
from collections.abc import Iterable
from typing import Any


class Window:
    """Reads an answer piece by piece. A slot is open from ``"s3": "`` until that JSON string ends::

    text    Jose  ",  _"  s  3  ":  _"  s   3   .   3   ",
    open    s4    -   -   -  -  -   s3  s3  s3  s3  s3  -
    """

    def __init__(self, slots: Iterable[str]) -> None:
        self._openers = {f'{json.dumps(slot)}: "': slot for slot in slots}
        self._outside = ""
        self._escaped = False
        self.open: str | None = None

    def read(self, text: str) -> str | None:
        """The slot that is open after ``text``."""
        for character in text:
            if self.open is None:
                self._outside += character
                if self._outside.endswith(': "'):
                    self.open = next((s for o, s in self._openers.items() if self._outside.endswith(o)), None)
            elif self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self.open, self._outside = None, ""
        return self.open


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
