"""Output that may lose its reader: a closed pipe, a dropped connection, or a log on a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


@contextmanager
def outliving_readers() -> Iterator[None]:
    """What cannot be printed is dropped, and the work goes on."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:  # for a stream that was closed from the start
        out, err = (cast(TextIO, _Forgiving(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
                err.flush()


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._or_discard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._or_discard():
            self._stream.flush()

    @contextmanager
    def _or_discard(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # This also serves libraries that hold the stream itself, and Python's own flush at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
