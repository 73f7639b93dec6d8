"""The one error type."""

from collections.abc import Iterable
from difflib import get_close_matches


class SnugpackError(ValueError):
    """A mistake the user can mend. The message says what, where and what to do."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
