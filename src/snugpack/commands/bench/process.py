"""Work in a process of its own, so that it inherits no memory and its death can be survived."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from snugpack.errors import SnugpackError
from snugpack.notices import logger, notice_scope, say_once

T = TypeVar("T")


class Died(SnugpackError):
    """The process ended without a result. ``killed`` is how Linux and macOS end one when memory runs out."""

    def __init__(self, status: int) -> None:
        super().__init__(f"The measuring process ended with status {status} and no result.")
        self.killed = hasattr(signal, "SIGKILL") and status == -signal.SIGKILL


def isolated(work: Callable[[], T], method: str = "spawn") -> T:
    """Notices and a user's mistake come out here. However this call or this process ends, the child ends too."""
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender, logger.getEffectiveLevel()))
    child.start()
    sender.close()
    try:
        kind, value = "notice", None
        with receiver, suppress(EOFError):
            while kind == "notice":
                kind, value = receiver.recv()
                if kind == "notice":
                    say_once(value)
        child.join()
    finally:
        if child.is_alive():
            _end_family(child.pid)
            child.join()
    if kind == "notice":
        raise Died(child.exitcode)
    if kind == "mistake":
        raise SnugpackError(value)
    return value  # type: ignore[return-value]


class _Forward(logging.Handler):
    def __init__(self, sender: Any) -> None:
        super().__init__()
        self._sender = sender

    def emit(self, record: logging.LogRecord) -> None:
        self._sender.send(("notice", record.getMessage()))


def _serve(work: Callable[[], Any], sender: Any, level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to both, and the parent acts on it
    threading.Thread(target=_follow_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # a data loader's workers start as they would in a run
    logger.handlers, logger.propagate = [_Forward(sender)], False
    logger.setLevel(level)
    try:
        with notice_scope():
            result = work()
    except (SnugpackError, OSError) as error:
        sender.send(("mistake", str(error)))
    else:
        sender.send(("result", result))


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _end_family(os.getpid())


def _end_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for member in *head.children(recursive=True), head:
            with suppress(psutil.NoSuchProcess):
                member.kill()
