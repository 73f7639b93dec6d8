"""Pictures: from however a file gives them to a path or bytes, and from a column into their places in a chat."""

import base64
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from snugpack.data.examples import Message
from snugpack.data.fields import EMPTY, Fields
from snugpack.data.files.parse import PICTURE_ENDING
from snugpack.data.files.row import Row

PICTURE_COLUMNS = ("images", "image")
_OTHER_COLUMN = re.compile(
    r"(decoded_|input_)?(image|img|picture|photo)s?(_?(path|file|file_?name|name|url|bytes|base64|\d+)s?)?|file_?name"
)
MARKER = "<image>"
_RECORDING = re.compile(r"(.*_)?(audio|video|speech|sound|wav)s?(_.*|path|file|url)?")
_RECORDED = re.compile(r"\.(wav|mp3|flac|ogg|m4a|opus|aac|mp4|avi|mov|mkv|webm)(\?.*)?$", re.IGNORECASE)
_ENCODED = re.compile(r"data:[^,]*;base64,|(?=(iVBORw0KGg|/9j/|R0lGOD|UklGR)[^.]*$)")  # or a bare PNG, JPEG, GIF, WebP
_REMOTE = re.compile(r"[a-zA-Z][\w+]+://")
_SOURCES = ("bytes", "data", "base64", "image", "image_url", "source", "path", "image_path", "url", "file_uri", "value")


def read_picture(row: Row, value: Any) -> str | bytes:
    """A picture's encoded bytes, or the absolute path of its file."""
    for _ in range(3):  # as in {"image": {"source": {"bytes": ...}}}
        if isinstance(value, dict):
            fields = Fields.of(row, value)
            fields.take("type"), fields.take("media_type", "mime_type", "format")  # the bytes say what they are
            value = take_source(fields)
            fields.close("a picture")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        row.fail("an image must be a path, a data: URI or bytes.")
    encoded = _ENCODED.match(value)
    if encoded:
        return _decoded(row, value[encoded.end() :])
    if value.startswith("file://"):
        value = url2pathname(urlparse(value).path)
    elif _REMOTE.match(value):
        row.fail(f"the image {value[:200]!r} is not on this machine. Download it, and give its path.")
    paths = _places(row, value)
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        if row.findings is not None:
            row.findings.watched.update(paths)
        row.fail(f"there is no image {value[:200]!r}, neither beside the data nor in the working folder.")
    return path


def holds_pictures(value: Any) -> bool:
    """A column called ``image`` may also hold a count, or the name of a container."""
    if isinstance(value, str):
        return bool(PICTURE_ENDING.search(value) or _ENCODED.match(value) or _REMOTE.match(value))
    items = value if isinstance(value, list) else [value]
    return any(holds_pictures(item) if isinstance(item, str) else isinstance(item, dict | bytes) for item in items)


def picture_columns(fields: Fields) -> list[str]:
    """The row's column of pictures, whatever it is called; or all the numbered ones, such as ``image_1``."""
    named = _picture_names(tuple(fields.values))
    if not named:
        return []
    held = [name for name in named if _is_picture(fields.row, name, fields.peek(name))]
    return [name for name in held if name[-1].isdigit()] if held and held[0][-1].isdigit() else held[:1]


def is_recording_column(name: str) -> bool:
    return bool(_RECORDING.fullmatch(name))


def holds_recording(value: Any) -> bool:
    """Audio or video, and not a clip's title or length."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        return not first.keys().isdisjoint(("bytes", "array", "path"))
    return isinstance(first, bytes) or (isinstance(first, str) and bool(_RECORDED.search(first.rstrip("\"']"))))


def take_source(fields: Fields) -> Any:
    """What an object gives as its picture, if anything."""
    data = fields.take(*_SOURCES[:3])
    if data not in EMPTY:
        fields.take("path")  # beside the bytes, `datasets` keeps the name of their file
        return _decoded(fields.row, data) if isinstance(data, str) and not data.startswith("data:") else data
    return fields.take(*_SOURCES[3:]) or None


def read_pictures(row: Row, value: Any, name: str) -> list[str | bytes]:
    if isinstance(value, str) and value.startswith(("[", "{")) and value.endswith(("]", "}")):
        value = row.parsed(value, name)
    return [read_picture(row, item) for item in (value if isinstance(value, list) else [value]) if item not in EMPTY]


def with_pictures(fields: Fields, messages: list[Message], own: list[str]) -> list[Message]:
    """Fill the image parts that hold no picture, or else the ``<image>`` markers, from the row's column.

    ``own`` columns come before the row's usual ones. Pictures that have no place at all open the first user turn.
    """
    row, parts = fields.row, [part for message in messages for part in parts_of(message)]
    images = [part for part in parts if part["type"] == "image"]
    empty = [part for part in images if "image" not in part]
    markers = 0 if images else sum(part["text"].count(MARKER) for part in parts)
    names = own[:1] or picture_columns(fields)
    if not empty and (images or not (names or _awaits_picture(messages))):
        return messages
    places = len(empty) or markers
    names = names or [name for name in _picture_names(tuple(fields.values)) if fields.peek(name) not in EMPTY][:1]
    pictures = [picture for name in names for picture in read_pictures(row, fields.take(name), name)]
    if not places:
        messages = _with_places(row, messages, len(pictures))
    elif len(pictures) != places:
        row.fail(
            f"the chat has {places} image placeholders, but the column {names[0] if names else 'images'} holds "
            f"{len(pictures)} pictures. Give one for each, in order."
        )
    order = [part["index"] for part in empty if part["index"] is not None]
    if order:
        if sorted(index for index in order if isinstance(index, int)) != list(range(len(pictures))):
            row.fail("the index of the image parts must count the pictures from 0.")
        pictures = [pictures[index] for index in order]
    waiting = iter(pictures)
    return [_filled(message, waiting, at_markers=bool(markers)) for message in messages]


def _with_places(row: Row, messages: list[Message], count: int) -> list[Message]:
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        row.fail(f"the images have no place in the chat. Mark it with {MARKER}, or add a user's message.")
    opened = {**messages[first], "content": [{"type": "image"}] * count + parts_of(messages[first])}
    return [*messages[:first], opened, *messages[first + 1 :]]


def _filled(message: Message, pictures: Iterator[str | bytes], *, at_markers: bool) -> Message:
    parts = [piece for part in parts_of(message) for piece in (_unmarked(part["text"]) if at_markers else [part])]
    if all(part["type"] == "text" for part in parts):
        return message
    filled = [part if part.keys() & {"text", "image"} else {**part, "image": next(pictures)} for part in parts]
    return {**message, "content": filled}


def _awaits_picture(messages: list[Message]) -> bool:
    """Within a sentence, the marker may be just a word."""
    texts = (m["content"].strip() for m in messages if m["role"] == "user" and isinstance(m["content"], str))
    return any(text.startswith(MARKER) or text.endswith(MARKER) for text in texts)


@lru_cache(256)
def _picture_names(columns: tuple[str, ...]) -> list[str]:
    """The usual names first, and numbered ones by their numbers."""
    others = (name for name in columns if _OTHER_COLUMN.fullmatch(name) and name not in PICTURE_COLUMNS)
    return [*(name for name in PICTURE_COLUMNS if name in columns), *sorted(others, key=lambda name: (len(name), name))]


def _is_picture(row: Row, column: str, value: Any) -> bool:
    if column.startswith("file"):  # which is also where a text came from
        return isinstance(value, str) and bool(PICTURE_ENDING.search(value))
    first = value[0] if isinstance(value, list) and value else value
    return holds_pictures(value) or (isinstance(first, str) and any(map(os.path.isfile, _places(row, first))))


def _places(row: Row, path: str) -> list[str]:
    """Beside the data, and in the working folder."""
    folder = os.path.expanduser(row.file)
    folder = folder if os.path.isdir(folder) else os.path.dirname(folder)
    return [os.path.abspath(os.path.join(start, os.path.expanduser(path))) for start in (folder, "")]


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _unmarked(text: str) -> list[dict[str, Any]]:
    pieces = filter(None, re.split(f"({MARKER})", text))
    return [{"type": "image"} if piece == MARKER else {"type": "text", "text": piece} for piece in pieces]


def _decoded(row: Row, text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        row.fail("an image's data is not valid base64.")
