"""Samples from plain text and Markdown."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, pairwise
from typing import IO

from snugpack.data.files.row import MOST_CHARACTERS, TOO_LONG, ZERO_BYTE, Entry
from snugpack.errors import BadFile, SnugpackError
from snugpack.settings.data import SampleBy

_TOP = 200  # lines that show whether a text is wrapped
_FULL_LINE = range(30, 133)  # characters
_SENTENCE_END = re.compile(r"""[.!?:\u3002]["'\u201d\u2019)\]_*]*\s*$""")
_FENCE = re.compile(r" {0,3}(```|~~~)")
Lines = Iterable[tuple[int, str]]


def read_text(stream: IO[str], name: str, sample_by: SampleBy | None, *, markdown: bool) -> Iterator[Entry]:
    """Without ``sample_by``, a sample is a Markdown file, a paragraph of prose that is wrapped, or else a line."""
    lines = _lines(stream, name)
    top = list(islice(lines, _TOP))
    sample_by = sample_by or ("document" if markdown else "paragraph" if _is_wrapped(top) else "line")
    if sample_by == "line":
        for number, line in chain(top, lines):
            if len(line) > MOST_CHARACTERS:
                yield number, SnugpackError(TOO_LONG)
            elif line.strip():
                yield number, {"text": line.removesuffix("\n")}
    elif sample_by == "paragraph":
        for paragraph in _paragraphs(chain(top, lines), markdown=markdown):
            yield from _joined(paragraph)
    else:
        yield from _joined(chain(top, lines))


def _is_wrapped(top: list[tuple[int, str]]) -> bool:
    """Whether most line breaks cut a sentence, in a text that has sentences. A list of queries has none."""
    lines = [line.strip() for _, line in top]
    breaks = [(line, following) for line, following in pairwise(lines) if line and following]
    cuts = [
        len(line) in _FULL_LINE and not _SENTENCE_END.search(line) and following[0].islower()
        for line, following in breaks
    ]
    ends = [line for line, following in pairwise([*lines, ""]) if line and not following]
    has_sentences = any(line.endswith(".") for line in ends) or sum(". " in line for line in lines) > len(lines) / 5
    return has_sentences and 2 * sum(cuts) >= max(1, len(breaks))


def _paragraphs(lines: Lines, *, markdown: bool) -> Iterator[Lines]:
    """An empty line within a block of code ends none."""
    fence = None

    def is_within(item: tuple[int, str]) -> bool:
        nonlocal fence
        found = markdown and _FENCE.match(item[1])
        if found and fence in (None, found[1]):
            fence = None if fence else found[1]
        return bool(fence or item[1].strip())

    return (group for within, group in groupby(lines, is_within) if within)


def _joined(lines: Lines) -> Iterator[Entry]:
    first, texts, size = None, [], 0
    for number, line in lines:
        first, size = first or number, size + len(line)
        if size > MOST_CHARACTERS:
            yield first, SnugpackError(f"{TOO_LONG} Set data.sample_by=line.")
            return
        texts.append(line)
    text = "".join(texts).strip("\n")
    if first and text.strip():
        yield first, {"text": text}


def _lines(stream: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Of a line over the limit, only enough to tell."""
    read = partial(stream.readline, MOST_CHARACTERS + 1)
    for number, line in enumerate(iter(read, ""), 1):
        if "\0" in line:
            raise BadFile(f"{name}, row {number}: {ZERO_BYTE}")
        yield number, line.removeprefix("\ufeff")
        while len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            line = read()
