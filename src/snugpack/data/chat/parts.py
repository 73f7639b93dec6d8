"""A message's content as parts: text, reasoning, pictures, calls and results, however an API spells them."""

import re
from typing import Any, NamedTuple

from snugpack.data.chat.attachments import read_picture, take_source
from snugpack.data.chat.calls import CALL_IDS, read_call, read_calls
from snugpack.data.chat.scaling import take_sizes
from snugpack.data.chat.weights import take_weight
from snugpack.data.fields import Fields, snake_case
from snugpack.data.files.row import Row

_SPELLINGS = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "reasoning": ("thinking", "reasoning", "think", "redacted_thinking"),
    "image": ("image", "image_url", "input_image", "inline_data", "file_data"),
    "call": ("tool_use", "tool_call", "function_call"),
    "result": ("tool_result", "tool_response", "function_response", "function_call_output"),
    "audio": ("audio", "audio_url", "input_audio", "output_audio"),
    "video": ("video", "video_url", "input_video"),
    "a document": ("file", "input_file", "document"),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_SPELT_PARTS = re.compile(r"""\[\s*\{\s*["']type["']:\s*["'](text["'],\s*["']text|image|image_url)["']""")
_BESIDE = {
    "thought",
    "thought_signature",
    "video_metadata",
    "cache_control",
    "index",
}  # keys beside a part without type


class Part(NamedTuple):
    kind: str
    value: Any  # text, an image part, a list of calls, or a tool's message


def part_kind(given: Any) -> str | None:
    """The kind of a part that states its type."""
    return _KINDS.get(snake_case(given["type"])) if _is_typed(given) else None


def is_parts(value: Any) -> bool:
    """Where JSON may be the text itself, as in a tool's result or a completion, only a list of known parts is parts."""
    return isinstance(value, list) and bool(value) and all(part_kind(item) and _is_filled(item) for item in value)


def read_parts(
    row: Row, content: Any, *, may_be_json: bool = False, is_answer: bool = False, nested: bool = False
) -> list[Part]:
    """A tool's result ``may_be_json``. So may an answer, unless it looks like parts."""
    if isinstance(content, str) and not may_be_json and _SPELT_PARTS.match(content):
        row.doubt("a message's content is a string that spells a list of parts")
    if isinstance(content, dict) and not may_be_json and is_parts([content]):
        content = [content]
    if not isinstance(content, list) or not (is_parts(content) if may_be_json else _has_parts(content)):
        if isinstance(content, list) and not (may_be_json or is_answer) and all(type(one) is str for one in content):
            row.doubt("a message's content is a list of strings, which may be JSON or the parts of a text")
        return [] if content is None else [Part("text", row.as_text(content))]
    return [read_part(row, item, nested=nested) for item in content]


def read_part(row: Row, given: Any, *, nested: bool = False) -> Part:
    if not isinstance(given, dict):
        return Part("text", row.as_text(given))
    fields = Fields.of(row, given)
    spelling = snake_case(str(fields.take("type") or _only_key(given) or ", ".join(given)))
    kind = _KINDS.get(spelling)
    if spelling in ("inline_data", "file_data") and isinstance(media := fields.peek(spelling), dict):
        medium = str(Fields.of(row, media).peek("mime_type") or "image").partition("/")[0]
        kind = medium if medium in ("image", "audio", "video") else "a document"
    if kind is None or (nested and kind in ("reasoning", "call", "result")):
        row.fail(
            f"a message has a part of the kind {spelling!r}. Use text, image, thinking, tool_use or tool_result; "
            "or, if the list itself is the text to train, write it as a string."
        )
    if kind not in ("text", "reasoning", "image", "call", "result"):
        row.fail(f"a message holds {kind}, and only text and images can be trained.")
    if take_weight(fields) == 0:
        row.fail("a part is marked as not to be learnt, but a turn is learnt whole. Mark the message instead.")
    if kind in ("call", "result"):
        return _tool_part(fields, kind, spelling)
    if kind == "image":
        source, index = fields.take(spelling) or take_source(fields), fields.take("index")
        value: Any = {"type": "image", **({"image": read_picture(row, source)} if source else {"index": index})}
        value |= take_sizes(fields)
    else:
        value = _text(fields, kind, spelling)
        kind = "reasoning" if fields.take("thought") else kind
    fields.close("a part")
    return Part(kind, value)


def as_content(parts: list[Part]) -> str | list[dict[str, Any]]:
    """Text, unless there is a picture."""
    if all(part.kind != "image" for part in parts):
        return "".join(part.value for part in parts if part.kind == "text")
    shown = (part for part in parts if part.kind in ("text", "image") and part.value)
    return [part.value if part.kind == "image" else {"type": "text", "text": part.value} for part in shown]


def _text(fields: Fields, kind: str, spelling: str) -> str:
    value = fields.take(spelling, "text", "value", "content", "summary")
    if value is None and kind == "text":
        fields.row.fail(f"a part of the kind {spelling} has no text.")
    if kind == "text":
        return fields.row.as_text(value)
    pieces = read_parts(fields.row, value, is_answer=True, nested=True)
    if any(piece.kind != "text" for piece in pieces):
        fields.row.fail("reasoning must be text.")
    return ("\n\n" if spelling == "reasoning" else "").join(piece.value for piece in pieces)  # summaries are paragraphs


def _tool_part(fields: Fields, kind: str, spelling: str) -> Part:
    row, inner = fields.row, fields.take(spelling, "value")
    if inner is not None:
        fields.close("a part")
    if kind == "call":
        return Part(kind, [read_call(fields)] if inner is None else read_calls(row, inner))
    if inner is not None:
        fields = Fields.of(row, inner if isinstance(inner, dict) else {"content": inner})
    content = _unwrapped(row, fields.take("content", "output", "response", "result"))
    result = {
        "role": "tool",
        "content": as_content(read_parts(row, content, may_be_json=True, nested=True)),
        "name": fields.take("name", "tool_name"),
        "tool_call_id": fields.take(*CALL_IDS, "id"),
        "is_error": fields.take("is_error") or None,
    }
    fields.close("a tool's result")
    return Part(kind, {key: value for key, value in result.items() if value is not None})


def _is_typed(given: Any) -> bool:
    return isinstance(given, dict) and isinstance(given.get("type"), str)


def _unwrapped(row: Row, result: Any) -> Any:
    """Bedrock and Vercel's AI SDK say whether a result is text or JSON."""
    match result:
        case {"type": "text" | "json", "value": value} if len(result) == 2:
            return row.as_text(value)
        case [_, *_] if all(isinstance(block, dict) and list(block) in (["text"], ["json"]) for block in result):
            return "".join(row.as_text(*block.values()) for block in result)
    return result


def _is_filled(given: dict[str, Any]) -> bool:
    """Tells ``{"type": "text", "text": "a"}`` from data such as ``{"type": "file", "size": 3}``."""
    payloads = {snake_case(given["type"]), "text", "value", "source", "image_url", "input", "arguments", *CALL_IDS}
    return given["type"] == "image" or not payloads.isdisjoint(map(snake_case, given))


def _only_key(given: dict[str, Any]) -> str | None:
    """A part without a type, as Gemini writes it, is named by its key."""
    keys = {snake_case(key) for key, value in given.items() if value is not None} - _BESIDE
    return keys.pop() if len(keys) == 1 else None


def _has_parts(content: list[Any]) -> bool:
    """An empty list has no text, and a list of anything but parts stands for its JSON."""
    objects = [item for item in content if isinstance(item, dict)]
    return not content or any(_is_typed(item) or _only_key(item) in _KINDS for item in objects)
