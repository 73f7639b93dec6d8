"""Find what a template leaves out of a chat."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from snugpack.data.chat.template import RESULT, Renderer
from snugpack.data.examples import Message
from snugpack.data.usage import Usage
from snugpack.errors import SnugpackError

_WORD = re.compile(r"[A-Za-z0-9]+")  # which reads the same however a template quotes and escapes
_MOST_WORDS = 64  # sought from each end of a call's arguments
_MOST_TRIED = 32  # new keys in one chat, since each costs two renderings of it
_CHECKED = {"role", "content", "reasoning_content", "tool_calls", "weight"}
_MATCHING = {"name", "tool_call_id"}  # they only tie a result to its call, which most templates do by order
_STRUCTURE = {"type", "name", "function", "parameters", "properties"}
_REMEDY = "Give another template with data.chat_template."


def holds(written: str, text: str) -> bool:
    """Templates are free to change white space."""
    return text.strip() in written or "".join(text.split()) in "".join(written.split())


def with_text(message: Message, text: str) -> Message:
    """The message with ``text`` at the end of its own."""
    content = message["content"]
    return {**message, "content": content + (text if isinstance(content, str) else [{"type": "text", "text": text}])}


def check_context(render: Renderer, history: list[Message], start: int, prompt: str) -> None:
    """Earlier answers are the template's to shorten. Any other message that it leaves out is an error."""
    for place in range(start, len(history)):
        message = history[place]
        content = message["content"]
        texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        reminder = place and message["role"] == "system"  # which templates drop, and which often repeats other text
        if message["role"] == "assistant" or (not reminder and all(prompt.rfind(text.strip()) >= 0 for text in texts)):
            continue
        marked = [*history[:place], with_text(message, RESULT), *history[place + 1 :]]  # it may only have been quoted
        if RESULT not in render(marked, ask=True):
            raise SnugpackError(f"the chat template leaves out a {message['role']} message of this chat. {_REMEDY}")


def check_answer(answer: str, message: Message) -> None:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not holds(answer, message["content"]):
        which = "that has calls. Remove the text, or give another template" if calls else "of this chat. Give another"
        raise SnugpackError(f"the chat template leaves out the text of an answer {which} with data.chat_template.")
    if not holds(answer, message.get("reasoning_content", "")):
        raise SnugpackError(f"the chat template leaves out the reasoning of an answer. {_REMEDY}")
    names = Counter(call["name"] for call in calls)
    names = names if any(name in answer for name in names) else Counter()  # a template for one tool needs none
    for call in calls:
        words = [word for text in _texts(call["arguments"]) for word in _WORD.findall(text)]
        sought = {*words[:_MOST_WORDS], *words[-_MOST_WORDS:]}
        if answer.count(call["name"]) < names[call["name"]] or not all(word in answer for word in sought):
            remedy = "Give each call a turn of its own, or another template with data.chat_template."
            raise SnugpackError(
                f"the chat template leaves out a tool call, or part of one. {remedy if len(calls) > 1 else _REMEDY}"
            )


def note_unread(render: Renderer, messages: list[Message], usage: Usage) -> None:
    """Try each key of messages and of tools once, in the first chat that has it, by rendering without it."""
    most = len(usage.tried) + _MOST_TRIED
    for place, message in enumerate(messages):
        for key in message.keys() - _CHECKED - (_MATCHING if message["role"] == "tool" else set()):
            if len(usage.tried) < most and _is_new(usage, message["role"], key, message[key]):
                without = {name: value for name, value in message.items() if name != key}
                if render.attempt([*messages[:place], without]) == render.attempt(messages[: place + 1]) != "":
                    usage.unused.append(f"the message key {key}")
    for key, value in _fields(render.tools):
        if key not in _STRUCTURE and len(usage.tried) < most and _is_new(usage, "tools", key, value):
            without_key = replace(render, tools=_without(render.tools, key))
            if without_key.attempt(messages) == render.attempt(messages) != "":
                usage.unused.append(f"the tool field {key}")


def _is_new(usage: Usage, owner: str, key: str, value: Any) -> bool:
    if (owner, key) in usage.tried or value in ("", [], {}, None):
        return False
    usage.tried.add((owner, key))
    return True


def _texts(value: Any) -> Iterator[str]:
    """Strings and whole numbers. Templates have their own spellings for the rest."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def _fields(value: Any, names: bool = False) -> Iterator[tuple[str, Any]]:
    """The keywords of a schema. With ``names``, the keys at the top are the names of arguments."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if isinstance(key, str) and not names:
            yield key, item
        yield from _fields(item, key == "properties" and not names)


def _without(value: Any, key: str, names: bool = False) -> Any:
    if isinstance(value, dict):
        kept = (name for name in value if names or name != key)
        return {name: _without(value[name], key, name == "properties" and not names) for name in kept}
    return [_without(item, key) for item in value] if isinstance(value, list) else value
