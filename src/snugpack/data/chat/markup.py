"""Markup in a message that stands for something else. It is filled in or refused, and never learnt as text."""

import re
from typing import Any

from snugpack.data.chat.attachments import MARKER, parts_of, picture_columns, read_picture
from snugpack.data.examples import Message
from snugpack.data.fields import Fields
from snugpack.data.files.parse import PICTURE_ENDING
from snugpack.data.files.row import Row

_OTHER = r"<\|?(?:image|img)[_ ]?(?P<number>\d{1,3})\|?>|<\|image\|>|<ImageHere>|<image_placeholder>"
_PICTURES = re.compile(rf"<img>(?P<path>[^<>\n]+)</img>|{_OTHER}")
_RECORDING = re.compile(r"<\|?(video|audio)(?:[_ ]?\d+)?\|?>")
_LAST = re.compile(rf"(?:{MARKER}|{_RECORDING.pattern})\s*\Z")
_GROUNDING = re.compile(r"<ref-object>|<bbox>(?![^<>]*</bbox>)")


def is_marked(prompt: str) -> bool:
    """Whether a prompt opens or closes with a marker. Within a sentence, one may be just a word."""
    if "<" not in prompt:
        return False
    start = prompt.lstrip()
    return start.startswith(MARKER) or any(
        (_PICTURES.match(start), _RECORDING.match(start), _LAST.search(prompt[-30:]))
    )


def with_usual_markers(fields: Fields, messages: list[Message]) -> list[Message]:
    """Turn other programs' markers of pictures into image parts, and refuse those of boxes and recordings."""
    texts = [part["text"] for message in messages for part in parts_of(message) if part["type"] == "text"]
    if not any("<" in text for text in texts):
        return messages
    row, has_column = fields.row, bool(picture_columns(fields))
    images = sum(part["type"] == "image" for message in messages for part in parts_of(message))
    refuse_boxes(fields, texts, has_pictures=has_column or images > 0)
    markers = sum(text.count(MARKER) for text in texts) if images else 0
    if markers not in (0, images):
        row.fail(f"the chat has {images} image parts beside {markers} {MARKER} markers. Keep one kind.")
    return [_filled(row, message, has_column=has_column, drops_markers=markers > 0) for message in messages]


def refuse_boxes(fields: Fields, texts: list[str], *, has_pictures: bool = False) -> None:
    """How a box is written depends on the model and on the size that it sees the picture at."""
    if has_pictures or "objects" in fields.values:
        found = next(filter(None, map(_GROUNDING.search, texts)), None)
        if found:
            fields.row.fail(f"{found[0]} stands for a name or a box. Write that into the text, as the model takes it.")


def _filled(row: Row, message: Message, *, has_column: bool, drops_markers: bool) -> Message:
    parts: list[dict[str, Any]] = []
    for part in parts_of(message):
        if part["type"] != "text":
            parts.append(part)
            continue
        text = re.sub(rf"{MARKER}\n?", "", part["text"]) if drops_markers else part["text"]
        parts += _split(row, text, has_column) if message["role"] != "assistant" else [{**part, "text": text}]
    return message if parts == parts_of(message) else {**message, "content": _content(parts)}


def _split(row: Row, text: str, has_column: bool) -> list[dict[str, Any]]:
    recording = _RECORDING.match(text.lstrip()) or re.search(rf"{_RECORDING.pattern}\s*\Z", text[-20:])
    if recording and f"</{recording[1]}>" not in text:
        row.fail(f"{recording[0].strip()} stands for {recording[1]}, and only text and images can be trained.")
    parts: list[dict[str, Any]] = []
    done = 0
    for found in _PICTURES.finditer(text):
        if found["path"] and PICTURE_ENDING.search(found["path"]):
            picture: dict[str, Any] = {"image": read_picture(row, found["path"])}
        elif not found["path"] and (has_column or not text[: found.start()].strip()):
            picture = {"index": int(found["number"]) - 1 if found["number"] else None}
        else:
            continue
        parts += [{"type": "text", "text": text[done : found.start()]}, {"type": "image", **picture}]
        done = found.end()
    return [part for part in (*parts, {"type": "text", "text": text[done:]}) if part.get("text") != ""]


def _content(parts: list[dict[str, Any]]) -> Any:
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts
