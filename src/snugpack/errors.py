"""How snugpack speaks to its user: one error type, and notices that appear once."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache

logger = logging.getLogger("snugpack")


class SnugpackError(ValueError):
    """A mistake the user can mend. The message says what, where and what to do."""


@cache
def say_once(message: str) -> None:
    logger.warning(message)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
