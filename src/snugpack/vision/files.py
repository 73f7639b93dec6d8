"""A picture's file or encoded bytes, read and decoded. Errors name the picture, and the caller adds the row."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from snugpack.errors import SnugpackError
from snugpack.vision import pixels

_WHITE = (255, 255, 255)


class Sizing(NamedTuple):
    """Sides to resize a picture to, and then bounds for its area. A side that is not given keeps the proportions."""

    width: int | None = None
    height: int | None = None
    least_pixels: int | None = None
    most_pixels: int | None = None

    def of(self, size: pixels.Size) -> pixels.Size:
        factor = (self.width or 0) / size[0] or (self.height or 0) / size[1] or 1
        width, height = self.width or size[0] * factor, self.height or size[1] * factor
        area = min(max(width * height, self.least_pixels or 0), self.most_pixels or math.inf)
        factor = math.sqrt(area / (width * height))
        return max(1, int(width * factor + 1e-6)), max(1, int(height * factor + 1e-6))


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


def sized_picture(source: str | bytes, sizing: Sizing) -> str | bytes:
    """Return the picture itself if it has the size that is asked for, or else a PNG of that size."""
    with _named(source):
        return _sized(_content(source), sizing) or source


@lru_cache(4)  # the rows that ask about one picture are mostly neighbours
def _sized(content: bytes, sizing: Sizing) -> bytes | None:
    image = pixels.upright(content, _WHITE)
    size = sizing.of(image.size)
    if size[0] * size[1] > pixels.MOST_PIXELS:
        raise SnugpackError(f"is to be resized beyond the limit of {pixels.MOST_PIXELS // 10**6} megapixels")
    if size == image.size:
        return None
    file = BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(file, "PNG", compress_level=1)
    return file.getvalue()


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
