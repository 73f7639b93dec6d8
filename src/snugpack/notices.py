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


def say_once(message: str) -> None:
    scopes = _SCOPES.get()
    if not any(message in said for said in scopes):
        logger.warning(message)
    for said in scopes:
        if message not in said:
            said.append(message)
