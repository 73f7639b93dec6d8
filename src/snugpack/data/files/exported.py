"""Undo what pandas and ``datasets`` do to lists and objects when they write them as text."""

import re
from collections.abc import Callable
from typing import Any

from snugpack.data.files.findings import Altered
from snugpack.data.files.reprs import from_repr
from snugpack.data.files.row import DECODER, MOST_NESTING

Doubt = Callable[[str, str], None]
"""Told a column, and what cannot be known of its value."""

NULLS = "has objects that were given each other's keys, so their nulls are dropped and their keys may be reordered"
_PRINTED = Altered("holds an object as Python prints it, which is not JSON")
_TOOLS = ("tools", "functions")
_STRUCTURED = {*_TOOLS, "messages", "conversations", "conversation", "history", "chat_template_kwargs"}
_STRUCTURED |= {"images", "image", "systeminstruction", "system_instruction"}
_PROMPTS = ("prompt", "input")
_SPOKEN = ("content", "tool_calls", "function_call", "parts")
_OBJECTS = re.compile(r"""\[\s*(\{\s*["']|'\{")|\{'""")
_NUMPY = re.compile(r"\}\n \{|': array\(\[")
_JSON = ('{"', '[{"', "{}")


def from_cell(column: str, text: str, doubt: Doubt) -> Any:
    """A table's cell is text, unless it holds messages or NumPy printed it. Who needs another structure parses it."""
    if not _OBJECTS.match(text):
        return text
    try:
        value, printed = DECODER.decode(text), False
    except (ValueError, RecursionError):
        try:
            value, printed = from_repr(text), True
        except (ValueError, RecursionError):
            return text
    items = [_decoded(item) for item in value] if isinstance(value, list) else [value]
    if all(isinstance(item, dict) for item in items) and any(map(_is_message, items)):
        for message in items:
            content = message.get("content")
            if isinstance(content, list):
                message["content"] = list(map(_decoded, content))
        if printed and _NUMPY.search(text):
            _unquote_content(items)
        return items if isinstance(value, list) else value
    if printed and (column in _STRUCTURED or _NUMPY.search(text)):
        return value
    if column in _PROMPTS and _has_messages(value):
        return value
    if isinstance(value, list) and all(map(_is_part, items)):
        return items
    if printed:
        doubt(column, _PRINTED)
    return text


def restore(fields: dict[str, Any], doubt: Doubt) -> None:
    """Take out of a row's messages and tools the JSON text and the nulls that Arrow left in them."""
    filled = False
    for column, value in fields.items():
        if type(value) is not list or not value:
            continue
        if column in _TOOLS:
            fields[column] = tools = [_schema(tool) for tool in value]
            filled |= any(map(_has_null_property, tools))
        elif type(value[0]) is str and _is_message(_decoded(value[0])):
            fields[column] = [_decoded(item) for item in value]
    if filled:
        for column, value in fields.items():
            if column in _TOOLS or (isinstance(value, list) and value and _is_message(value[0])):
                fields[column] = _without_nulls(value)
                doubt(column, NULLS)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return ("role" in value and not value.keys().isdisjoint(_SPOKEN)) or ("from" in value and "value" in value)


def _has_messages(value: Any) -> bool:
    """As a request does."""
    match value:
        case {"messages": [first, *_]}:
            return _is_message(first)
    return False


def _is_part(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str()} | {"type": "image" | "image_url"}:
            return True
    return False


def _decoded(value: Any, starts: tuple[str, ...] = _JSON) -> Any:
    try:
        return DECODER.decode(value) if isinstance(value, str) and value.startswith(starts) else value
    except (ValueError, RecursionError):
        return value


def _unquote_content(messages: list[dict[str, Any]]) -> None:
    """Where some content is a list of parts, ``datasets`` stores all content as JSON, and strings get quotes."""
    spoken = [message for message in messages if message.get("content") is not None]
    decoded = [_decoded(message["content"], ('"', '[{"')) for message in spoken]
    if not spoken or any(content is message["content"] for message, content in zip(spoken, decoded, strict=True)):
        return
    for message, content in zip(spoken, decoded, strict=True):
        message["content"] = content


def _schema(value: Any, depth: int = 0) -> Any:
    """A tool, or a part of one, with an object wherever a schema needs one and has its JSON text."""
    value = _decoded(value)
    if isinstance(value, dict) and depth < MOST_NESTING:
        for key in value.keys() & {"function", "parameters", "items"}:
            value[key] = _schema(value[key], depth + 1)
        properties = _decoded(value.get("properties"))
        if isinstance(properties, dict):
            value["properties"] = {name: _schema(own, depth + 1) for name, own in properties.items()}
    return value


def _has_null_property(tool: Any) -> bool:
    """No schema allows one, so it shows that Arrow has filled in keys."""
    match tool.get("function", tool) if isinstance(tool, dict) else None:
        case {"parameters": {"properties": dict(properties)}}:
            return None in properties.values()
    return False


def _without_nulls(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict) and depth < MOST_NESTING:
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list) and depth < MOST_NESTING:
        return [_without_nulls(item, depth + 1) for item in value]
    return value
