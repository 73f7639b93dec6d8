"""The one error type."""

from collections.abc import Iterable
from difflib import get_close_matches


class SnugpackError(ValueError):
    """A mistake the user can mend. The message says what, where and what to do."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """Return what another library's error says first, or else its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


class BadFile(SnugpackError):
    """A fault of the whole file or of the settings, though a row revealed it. It is never listed or skipped."""


class NothingToTrain(SnugpackError, RuntimeError):
    """A step's loss has no gradient. PyTorch's own ``backward`` raises a ``RuntimeError`` for that."""
