"""How snugpack speaks to its user: one error type, and notices that appear once."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

logger = logging.getLogger("snugpack")


class SnugpackError(ValueError):
    """A mistake the user can mend. The message says what, where and what to do."""


_SAID: set[str] = set()
_RECORDINGS: list[list[str]] = []


def say_once(message: str) -> None:
    for recording in _RECORDINGS:
        if message not in recording:
            recording.append(message)
    if message not in _SAID:
        _SAID.add(message)
        logger.warning(message)


@contextmanager
def recording_notices() -> Iterator[list[str]]:
    """Collect notices, so that a cached result can repeat them."""
    _RECORDINGS.append([])
    try:
        yield _RECORDINGS[-1]
    finally:
        _RECORDINGS.pop()


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
