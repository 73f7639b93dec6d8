"""One file into upright RGB pixels of a bucket's size."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from io import BytesIO
from math import isqrt
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from snugpack.errors import SnugpackError
from snugpack.vision.allowance import DECODED_PIXELS

Size = tuple[int, int]
"""Width and height."""
Colour = tuple[int, int, int]

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MOST_PIXELS = 120_000_000
MOST_BYTES = 2**30

_STRIP_PIXELS = 2**21
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Frame:
    """How an image gets to its bucket: scaled by one factor, never up, then cropped about its centre."""

    source: Size
    scaled: Size
    size: Size

    @property
    def corner(self) -> tuple[int, int]:
        """Left and top of the crop, in the scaled image."""
        return (self.scaled[0] - self.size[0]) // 2, (self.scaled[1] - self.size[1]) // 2

    @property
    def cropped(self) -> float:
        """The share of the picture that is cut off."""
        return 1 - self.size[0] * self.size[1] / (self.scaled[0] * self.scaled[1])


def frame(source: Size, snap: int, max_pixels: int | None) -> Frame:
    width, height = source
    if max_pixels is None or width * height <= max_pixels:
        return Frame(source, source, (width - width % snap, height - height % snap))
    sides = isqrt(max_pixels * width // height), isqrt(max_pixels * height // width)
    size = sides[0] - sides[0] % snap, sides[1] - sides[1] % snap
    # It is being scaled anyway, so scale until one side fits exactly and only the other is cropped.
    factor = max(size[0] / width, size[1] / height)
    return Frame(source, (round(width * factor), round(height * factor)) if all(size) else sides, size)


def measure(content: bytes) -> Size:
    """Return the upright size. The whole file is decoded, so one that passes here can be trained on."""
    with _decoded(content, rough=True) as (image, size):
        # Only pixels of over 8 bits can be at fault. For the other modes, one shows whether they can be converted.
        for strip in _strips(image) if _is_deep(image) else [(0, 0, 1, 1)]:
            _to_rgb(image.crop(strip), (0, 0, 0))
        return size[::-1] if _orientation(image) in (5, 6, 7, 8) else size


def upright(content: bytes, background: Colour) -> Image.Image:
    with _decoded(content, rough=False) as (image, _):
        return _upright(image, background)


def render(content: bytes, framed: Frame, background: Colour, within: Size | None = None) -> Image.Image:
    """With ``within``, return a thumbnail of it."""
    with _decoded(content, rough=False) as (decoded, _):
        image = _upright(decoded, background)
        if framed.scaled != framed.source:
            image = image.resize(framed.scaled, Image.Resampling.LANCZOS)
        left, top = framed.corner
        image = image.crop((left, top, left + framed.size[0], top + framed.size[1]))
        if within:
            image.thumbnail(within)
        return image


@contextmanager
def _decoded(content: bytes, *, rough: bool) -> Iterator[tuple[Image.Image, Size]]:
    """Return the image as stored, and its full size. A ``rough`` JPEG is read to the end, at an eighth of that size."""
    Image.init()
    with _explained(content):
        image = Image.open(BytesIO(content), formats=[name for name in Image.ID if name in _FORMATS])
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise Image.DecompressionBombError
        shrunk = rough and image.draft(None, (1, 1))
    # A progressive JPEG's decoder holds all of it, however small the result.
    held = width * height if image.info.get("progressive") else image.width * image.height
    with DECODED_PIXELS.taking(held), closing(image):
        with _explained(content):
            image.load()
            _orientation(image)
        yield image, (width, height) if shrunk else image.size


@contextmanager
def _explained(content: bytes) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise SnugpackError(f"is over the limit of {MOST_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise SnugpackError("is damaged, or is not the image that its name says" if content else "is empty") from error
    except Exception as error:  # Each of Pillow's decoders has exceptions of its own.
        raise SnugpackError(f"is truncated or damaged ({error})") from error


def _orientation(image: Image.Image) -> Any:
    # ImageOps.exif_transpose also writes the tags back, and fails on odd ones that cameras leave.
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _upright(image: Image.Image, background: Colour) -> Image.Image:
    """Closes ``image``. Converting a strip at a time keeps no more than two whole copies in memory."""
    turn, rgb = _UPRIGHT.get(_orientation(image)), Image.new("RGB", image.size)
    for strip in _strips(image):
        rgb.paste(_to_rgb(image.crop(strip), background), strip)
    image.close()
    return rgb if turn is None else rgb.transpose(turn)


def _strips(image: Image.Image) -> list[tuple[int, int, int, int]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _to_rgb(image: Image.Image, background: Colour) -> Image.Image:
    if _is_deep(image):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = image.info["icc_profile"]
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            raise SnugpackError(f"has a CMYK colour profile that cannot be used ({error})") from error
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255, which turns nearly all of it white."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise SnugpackError("has 32-bit pixels, whose white level is unknown; save it with 8 or 16 bits")
    grey = Image.fromarray(((levels.astype(np.int32) + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey
