"""Conversations, however they are spelt, in the one form that chat templates take."""

import re
from itertools import groupby
from typing import Any

from snugpack.data.chat.attachments import read_pictures
from snugpack.data.chat.calls import CALL_IDS, read_calls
from snugpack.data.chat.calls import read_tools as read_tools
from snugpack.data.chat.parts import Part, as_content, part_kind, read_part, read_parts
from snugpack.data.chat.weights import take_weight
from snugpack.data.examples import Message
from snugpack.data.fields import Fields, as_number, snake_case
from snugpack.data.files.row import Row

MOST_MESSAGES = 2000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
_SPEAKER = ("role", "from", "speaker")
_CONTENT = ("content", "value", "parts", "text", "refusal")
_CALLS = ("tool_calls", "function_call", "function_calls", "tool_call", "tool_uses", "calls")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def is_messages(value: Any) -> bool:
    """Whether a cell holds messages, and not JSON that is itself the text."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    keys = set(map(snake_case, first))
    if "role" in keys and "content" in keys:
        return True
    if _role(first):
        return not keys.isdisjoint((*_CONTENT, *_CALLS, *_REASONING))
    return keys == {"from", "value"} or (isinstance(value, list) and _is_item(first))


def read_messages(row: Row, value: Any, name: str) -> list[Message]:
    given = row.parsed(value, name)
    given = [row.parsed(item, name) for item in given] if isinstance(given, list) else [given]
    if not all(isinstance(item, dict) for item in given):
        row.fail(f'{name} must be a list of messages, such as {{"role": "user", "content": "Hello"}}.')
    # Nobody learns the user's turns, so their mask shows what a mask means in this file.
    masks = {as_number(item["mask"]) for item in given if item.get("mask") is not None and _role(item) == "user"}
    mask_hides = bool(masks.pop()) if len(masks) == 1 else None
    messages: list[Message] = []
    size = 0
    for message in (message for item in given for message in _messages(row, item, mask_hides)):
        size = size + max(1, len(message.get("tool_calls", ())))
        if size > MOST_MESSAGES:
            row.fail(f"more than {MOST_MESSAGES:,} messages and calls, the limit for a chat. Split it.")
        if messages and _continues(messages[-1], message):
            message = _joined(row, messages.pop(), message)
        messages.append(message)
    return messages


def _role(given: dict[str, Any]) -> str | None:
    speaker = next((value for key, value in given.items() if snake_case(key) in _SPEAKER and value), "")
    return _ROLES.get(str(speaker).strip().lower())


def _is_item(given: dict[str, Any]) -> bool:
    """OpenAI's Responses API lists calls, results and reasoning among the messages."""
    return given.get("type") in ("function_call", "function_call_output", "reasoning")


def _messages(row: Row, given: dict[str, Any], mask_hides: bool | None) -> list[Message]:
    """Results that stand among a message's parts become messages of their own."""
    fields, role = Fields.of(row, given), _role(given)
    speaker = fields.take(*_SPEAKER)
    if speaker is None and part_kind(given) in ("call", "result", "reasoning"):
        part = read_part(row, given)
        return [part.value if part.kind == "result" else _message(row, "assistant", [part])]
    if speaker is None and fields.values and fields.values.keys() <= _ROLES.keys():  # {"human": ..., "assistant": ...}
        turns = ({"role": key, "content": text} for key, text in fields.values.items())
        return [message for turn in turns for message in _messages(row, turn, None)]
    if speaker is None and (role := _ROLES.get(str(given.get("type")))):  # LangChain's
        speaker = fields.take("type")
    if role is None:
        row.fail(f"a message has the role {speaker!r}. Use system, user, assistant or tool.")
    parts = _parts(fields, role, speaker)
    role = "assistant" if role == "call" else role
    weight = take_weight(fields, mask_hides=mask_hides)
    if weight == 1 and role != "assistant":
        row.leave_unused(f"the weight of a {role} message, which is never learnt")
    own = {"weight": 0} if weight == 0 and role == "assistant" else {}
    if role == "tool" and (identity := fields.take(*CALL_IDS)):
        own["tool_call_id"] = identity
    if fields.values.get("type") == "message":
        fields.take("type")
    rest = fields.rest()
    own |= {
        key if snake_case(key) != "name" else "name": item for key, item in given.items() if snake_case(key) in rest
    }
    row.as_text(own)  # checks the nesting
    messages = []
    for are_results, group in groupby(parts, key=lambda part: part.kind == "result"):
        run = list(group)
        messages += [part.value for part in run] if are_results else [_message(row, role, run)]
    return [{**own, **message} if message["role"] == role or len(messages) == 1 else message for message in messages]


def _parts(fields: Fields, role: str, speaker: Any) -> list[Part]:
    """All that a message says, whether in its content or under keys of its own."""
    row, listed = fields.row, fields.peek("parts")
    content, calls = fields.take(*_CONTENT), fields.take(*_CALLS)
    calls = None if calls in ("[]", "null") else calls  # as a writer of JSON text leaves them on other messages
    if role == "call" and not calls:
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        content, calls = (thought[0], content[thought.end() :]) if thought else (None, content)
    for medium in "audio", "video":
        if fields.peek(medium, f"{medium}s"):
            row.fail(f"a message holds {medium}, and only text and images can be trained.")
    pictures = read_pictures(row, fields.take("images", "image", "image_url", "image_path"), "images")
    parts = [Part("image", {"type": "image", "image": picture}) for picture in pictures]
    if role in ("assistant", "call") and isinstance(fields.peek(*_REASONING), str | list):
        parts.append(read_part(row, {"type": "thinking", "text": fields.take(*_REASONING)}))
    if content is None and not calls and not parts:
        row.fail(f"a message from {speaker} has no content.")
    if content is listed and isinstance(content, list):
        parts += [read_part(row, item) for item in content]
    else:
        parts += read_parts(row, content, may_be_json=role == "tool", is_answer=role in ("assistant", "call"))
    if role == "assistant" and fields.values.get("channel") == "analysis" and fields.take("channel"):  # gpt-oss
        parts = [Part("reasoning", part.value) if part.kind == "text" else part for part in parts]
    return [*parts, Part("call", read_calls(row, calls))] if calls else parts or [Part("text", "")]


def _message(row: Row, role: str, parts: list[Part]) -> Message:
    said = {
        "reasoning_content": "\n\n".join(part.value for part in parts if part.kind == "reasoning" and part.value),
        "tool_calls": [call for part in parts if part.kind == "call" for call in part.value],
    }
    if role != "assistant" and any(said.values()):
        row.fail(f"a {role} message holds reasoning or a tool call, which only the assistant's can.")
    return {"role": role, "content": as_content(parts), **{key: value for key, value in said.items() if value}}


def _continues(earlier: Message, later: Message) -> bool:
    """Reasoning, text and calls are one turn, though a file may give each a message."""
    if not earlier["role"] == later["role"] == "assistant":
        return False
    return ("tool_calls" in later and not later["content"]) or not (earlier["content"] or "tool_calls" in earlier)


def _joined(row: Row, earlier: Message, later: Message) -> Message:
    if earlier.get("weight") != later.get("weight") and (
        earlier["content"] or earlier.keys() & {"weight", "tool_calls"}
    ):
        row.fail("only some of the messages that make one turn are marked as not to be learnt. Mark all or none.")
    joined = {**earlier, **later, "content": earlier["content"] or later["content"]}
    if "tool_calls" in earlier:
        joined["tool_calls"] = earlier["tool_calls"] + later["tool_calls"]
    if "reasoning_content" in earlier and "reasoning_content" in later:
        joined["reasoning_content"] = f"{earlier['reasoning_content']}\n\n{later['reasoning_content']}"
    return joined
