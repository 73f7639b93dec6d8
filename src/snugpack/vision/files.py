"""A picture's file or encoded bytes, read and decoded. Errors name the picture, and the caller adds the row."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from snugpack.errors import SnugpackError
from snugpack.vision import pixels

_WHITE = (255, 255, 255)


def content_digest(source: str | bytes) -> str:
    with _named(source):
        return _digest(_content(source))


def measure_picture(source: str | bytes) -> tuple[str, pixels.Size]:
    """Return the digest and the upright size. A picture that passes here can be opened."""
    with _named(source):
        content = _content(source)
        return _digest(content), pixels.measure(content)


def open_picture(source: str | bytes, digest: str) -> Image.Image:
    """Upright and in RGB, on white where it is transparent."""
    with _named(source):
        content = _content(source)
        if _digest(content) != digest:
            raise SnugpackError("has changed since the data was read. Start the run again")
        return pixels.upright(content, _WHITE)


def _content(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    if "://" in source[:16]:
        raise SnugpackError("is a URL, and those are not fetched. Download it, and give its path")
    if not os.path.isfile(source):
        raise SnugpackError("is not a file" if os.path.exists(source) else "does not exist")
    if os.path.getsize(source) > pixels.MOST_BYTES:
        raise SnugpackError(f"is over the limit of {pixels.MOST_BYTES >> 30} GB")
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise SnugpackError(f"cannot be read ({error.strerror})") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def _named(source: str | bytes) -> Iterator[None]:
    try:
        yield
    except SnugpackError as error:
        raise SnugpackError(
            f"the picture {'in the row' if isinstance(source, bytes) else source[:300]} {error}."
        ) from None
