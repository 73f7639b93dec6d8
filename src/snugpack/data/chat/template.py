"""Render a chat with the tokenizer's own template, and find the assistant's words in the result."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from snugpack.data.examples import Chat, Message
from snugpack.data.files.row import json_text
from snugpack.errors import SnugpackError
from snugpack.notices import say_once

DEFAULT_TEMPLATE = (
    "{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_MARK = "Zq7mark"  # text that no template holds by itself
_PRIVATE = 0x10F000  # the first of the private characters that stand in for the start of a special token


@dataclass(frozen=True)
class Rendered:
    """One path's text. ``spans`` are the supervised ranges of characters."""

    text: str
    spans: list[tuple[int, int]]


def ensure_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        tokenizer.chat_template = DEFAULT_TEMPLATE
        say_once("The model has no chat template, so chats use '### User:' and '### Assistant:' headings.")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        ensure_template(tokenizer)
        self.tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        specials = sorted(added | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, specials)))
        self._hide = {first: chr(_PRIVATE + n) for n, first in enumerate(sorted({token[0] for token in specials}))}
        self.restore = {ord(private): first for first, private in self._hide.items()}

    def prompt(self, chat: Chat) -> str:
        """What the model reads at inference, before it writes the next turn."""
        return self._render(*self._adapt(chat), ask=True)

    def paths(self, chat: Chat) -> list[Rendered]:
        """Each assistant turn follows exactly its ``prompt``. That is one path, unless the template rewrites turns."""
        wanted = [{**message, "weight": 0} if n < chat.context else message for n, message in enumerate(chat.messages)]
        messages, tools = self._adapt(Chat(wanted, chat.tools))
        paths: list[Rendered] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or index == 0:
                continue
            before = self._render(messages[:index], tools, ask=True)
            text = before + self._answer(messages[: index + 1], tools, before)
            earlier = paths.pop().spans if paths and before.startswith(paths[-1].text) else []
            paths.append(Rendered(text, [*earlier, (len(before), len(text))]))
        if not paths:
            raise SnugpackError("the chat has no assistant turn to learn from.")
        return paths

    def _answer(self, messages: list[Message], tools: list[Any], before: str) -> str:
        """The last turn's text, up to and with its end token."""
        after = self._render(messages, tools)
        if not after.startswith(before):  # the template asks for a turn in one way and records it in another
            marked = self._render([*messages[:-1], {"role": "assistant", "content": _MARK}], tools)
            before = os.path.commonprefix([marked.partition(_MARK)[0], after])  # noqa: RUF071
        answer = after[len(before) :]
        end = self.end_token
        if end in answer:
            return answer[: answer.rindex(end) + len(end)]
        closing = [match.end() for match in self.special.finditer(answer)]
        return answer.rstrip() + ("" if closing and closing[-1] == len(answer.rstrip()) else end)

    @cached_property
    def end_token(self) -> str:
        """What closes an assistant's turn."""
        text = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}], [])
        match = self.special.search(text.partition(_MARK)[2])
        return match[0] if match else self.tokenizer.eos_token

    def _render(self, messages: list[Message], tools: list[Any], ask: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=ask
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise SnugpackError(f"the model's chat template refuses this chat: {error}") from None

    def _keeps(self, messages: list[Message], tools: list[Any], marks: int) -> bool:
        try:
            text = self._render(messages, tools)
        except SnugpackError:
            return False
        return all(f"{_MARK}{n}" in text for n in range(marks))

    @cached_property
    def _keeps_system(self) -> bool:
        return self._keeps([{"role": "system", "content": f"{_MARK}0"}, {"role": "user", "content": "a"}], [], 1)

    @cached_property
    def _keeps_tools(self) -> bool:
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": f"{_MARK}0", "parameters": schema}}
        call = {"id": "abc123xyz", "type": "function", "function": {"name": "f", "arguments": {"x": f"{_MARK}1"}}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": f"{_MARK}2", "name": "f", "tool_call_id": "abc123xyz"},
        ]
        return self._keeps(messages, [tool], 3)

    def _adapt(self, chat: Chat) -> tuple[list[Message], list[Any]]:
        """Move into the content whatever the template would erase."""
        messages, tools = chat.messages, chat.tools
        if (tools or any("tool_calls" in m or m["role"] == "tool" for m in messages)) and not self._keeps_tools:
            say_once(
                "The chat template has no place for tools, so they are written into the messages; see docs/data.md."
            )
            messages, tools = _inline_tools(messages, tools), []
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._keeps_system:
            say_once("The chat template has no place for a system message, so it opens the first turn instead.")
            messages = [
                {**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"},
                *messages[2:],
            ]
        return self._escape(messages), self._escape(tools)

    def _escape(self, value: Any) -> Any:
        """Disguise special tokens that a user's text spells. ``restore`` undoes it, and no character moves."""
        if isinstance(value, str):
            return self.special.sub(lambda match: self._hide[match[0][0]] + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value


def _inline_tools(messages: list[Message], tools: list[Any]) -> list[Message]:
    result: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            written = [f"<tool_call>\n{json_text(call['function'])}\n</tool_call>" for call in calls]
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            if previous is not None and previous["role"] == "tool":
                message["content"] = f"{result.pop()['content']}\n{message['content']}"
        result.append(message)
    if tools:
        listing = "\n".join(
            ["You can call these tools:\n<tools>", *(json_text(t["function"]) for t in tools), "</tools>"]
        )
        opening = result.pop(0)["content"] + "\n\n" if result and result[0]["role"] == "system" else ""
        result.insert(0, {"role": "system", "content": opening + listing})
    return result
