"""Notices that appear once in a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("snugpack")

_SCOPES: ContextVar[tuple[list[str], ...]] = ContextVar("snugpack_notices", default=())


@contextmanager
def notice_scope(said: list[str] | None = None) -> Iterator[list[str]]:
    """Collect notices in ``said``. One that this scope or an enclosing one already holds is not logged again."""
    said = [] if said is None else said
    token = _SCOPES.set((*_SCOPES.get(), said))
    try:
        yield said
    finally:
        _SCOPES.reset(token)


def say_once(message: str, *, opening: str | None = None) -> None:
    """Of the messages that start with ``opening``, only the first is said."""
    scopes = _SCOPES.get()
    if opening and any(earlier.startswith(opening) for said in scopes for earlier in said):
        return
    if not any(message in said for said in scopes):
        logger.warning(message)
    for said in scopes:
        if message not in said:
            said.append(message)
