"""A chat's pictures at the size that their parts and ``data.max_pixels`` ask for."""

from typing import Any

from snugpack.data.examples import Message
from snugpack.data.fields import Fields, as_number
from snugpack.data.files.row import Row
from snugpack.vision.files import Sizing, sized_picture

_KEYS = ("max_pixels", "min_pixels", "resized_width", "resized_height")  # as Qwen's tools spell them


def take_sizes(fields: Fields) -> dict[str, int]:
    """Return what an image part says of its size."""
    sizes = {}
    for key in (key for key in _KEYS if key in fields.values):
        number = as_number(fields.take(key))
        if number is None or not 1 <= number < 1 << 40:
            fields.row.fail(f"a picture's {key} must be a number above 0.")
        sizes[key] = int(number)
    return sizes


def with_scaled_pictures(messages: list[Message], row: Row, max_pixels: int | None) -> list[Message]:
    def scaled(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        picture = part["image"]
        most = min(filter(None, (part.get("max_pixels"), max_pixels)), default=None)
        sizing = Sizing(part.get("resized_width"), part.get("resized_height"), part.get("min_pixels"), most)
        if sizing != Sizing():
            if isinstance(picture, str) and row.findings is not None:
                row.findings.watched.add(picture)  # the cache holds a scaled copy
            picture = sized_picture(picture, sizing)
        return {"type": "image", "image": picture}

    return [
        {**message, "content": list(map(scaled, message["content"]))}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]
