"""A small model that copies ``C:\\temp`` into JSON does not double the backslash, and so has written a tab."""

import re

from snugpack.gist.data.documentation import STRING

_MARK = "\ud800"  # which no decoded text holds
_WORDS = re.compile(r'\\"|(?:[^\s\\]|\\[^"])+')  # an escaped quote is one by itself
_SINGLE = re.compile(r"\\\\|(\\\w{2,})")  # a backslash that is not doubled, and the name after it


def marked(text: str, said: str) -> str:
    """Mark the backslashes in the words of ``text`` that are copied from what the user ``said``, whole or in part.

    The length stays the same.
    """

    def in_word(word: re.Match[str]) -> str:
        parts = filter(None, _SINGLE.findall(word[0]))
        is_copied = word[0] in said or any(part.casefold() in said.casefold() for part in parts)
        return word[0].replace("\\", _MARK) if is_copied and word[0] != '\\"' else word[0]

    def in_string(string: re.Match[str]) -> str:
        is_key = text.startswith(":", string.end())
        return string[0] if is_key else f'"{_WORDS.sub(in_word, string[0][1:-1])}"'

    return re.sub(STRING, in_string, text) if "\\" in said else text


def as_json(text: str) -> str:
    return text.replace(_MARK, "\\\\")


def as_written(text: str) -> str:
    return text.replace(_MARK, "\\")
