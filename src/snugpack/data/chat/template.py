"""A tokenizer's chat template: what it can write, found by trial, and a chat put into the form that it reads."""

import inspect
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from snugpack.data.chat import amendments
from snugpack.data.examples import Chat, Message
from snugpack.data.files.row import json_text
from snugpack.errors import BadFile, SnugpackError
from snugpack.notices import say_once

DEFAULT_TEMPLATE = (
    "{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)

# Texts for trials, which no template holds by itself.
SYSTEM, QUESTION, REASONING, ANSWER, DESCRIPTION, ARGUMENT, RESULT = (f"Zq7mark{letter}" for letter in "abcdefg")
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abc123xyz", "type": "function", "function": {"name": "f", "arguments": {"x": ARGUMENT}}}],
}
RETURNED: Message = {"role": "tool", "content": RESULT, "name": "f", "tool_call_id": "abc123xyz"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": DESCRIPTION, "parameters": _SCHEMA}}]

_RESERVED = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"},
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    *("messages", "conversations", "true", "false", "none", "True", "False", "None"),
}


@dataclass(frozen=True)
class Renderer:
    """Writes messages with one chat's tools and variables."""

    tokenizer: Any
    sources: Mapping[str, str]  # by name; the tokenizer's own may since have been amended
    tools: list[dict[str, Any]] = field(default_factory=list)
    args: Mapping[str, Any] = field(default_factory=dict)
    needs: frozenset[str] = frozenset()  # amendments
    parts: bool = False  # the template reads only lists of parts
    arguments_as_text: bool = False

    def __call__(self, messages: list[Message], *, ask: bool = False) -> str:
        """With ``ask``, the prompt for the turn that would follow."""
        tools = self.tools or None
        source = self.sources.get("tool_use" if tools else "default", self.sources["default"])
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._spelt, messages)),
                tools=tools,
                chat_template=amendments.amendments(self.needs, parts=self.parts) + source,
                tokenize=False,
                add_generation_prompt=ask,
                **self.args,
            )
        except TemplateSyntaxError as error:
            raise BadFile(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise SnugpackError(f"the chat template refuses this chat: {error}") from None

    def attempt(self, messages: list[Message], *, ask: bool = False) -> str:
        """Nothing, if the template refuses."""
        try:
            return self(messages, ask=ask)
        except BadFile:
            raise
        except SnugpackError:
            return ""

    def with_args(self, args: Mapping[str, Any]) -> "Renderer":
        return replace(self, args={**self.args, **args})

    def _spelt(self, message: Message) -> Message:
        if self.parts and isinstance(message["content"], str):
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        if self.arguments_as_text and "tool_calls" in message:
            message = {**message, "tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        if "reasoning_content" in message:  # gpt-oss's name, which only recent releases of transformers fill in
            message = {"thinking": message["reasoning_content"], **message}
        return message


class Template:
    """``args`` are variables for every chat. A tokenizer without a template is given the default one."""

    def __init__(self, tokenizer: Any, args: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            starts = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * starts + DEFAULT_TEMPLATE
            say_once("The model has no chat template, so chats use '### User:' and '### Assistant:' headings.")
        given = tokenizer.chat_template
        sources = given if isinstance(given, dict) else {"default": given}
        if "default" not in sources:
            raise BadFile(f"The model has no default chat template, only {', '.join(sources)}. Set data.chat_template.")
        self.source = sources["default"] + sources.get("tool_use", "")
        try:
            bare = Renderer(tokenizer, sources, args=checked_args(args or {}))
        except SnugpackError as error:
            raise BadFile(f"data.template_args: {error}") from None
        for name in (name for name in bare.args if not self.reads(name)):
            say_once(f"data.template_args.{name} has no effect: the chat template has no such variable.")
        forms = bare, replace(bare, parts=True)
        self.plain = next((form for form in forms if _writes(form, [ASKED, ANSWERED], QUESTION, ANSWER)), bare)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{variable}\b", self.source))

    def renderer(self, chat: Chat) -> Renderer:
        """With the amendments that put into the messages whatever the template would erase."""
        render = self.plain
        if chat.tools or any("tool_calls" in message or message["role"] == "tool" for message in chat.messages):
            render = replace(self.calling, tools=chat.tools)
        has_system = chat.messages[0]["role"] == "system" or (chat.tools and amendments.TOOLS in render.needs)
        if has_system and not self._keeps_system:
            render = replace(render, needs=render.needs | {amendments.SYSTEM})
        return render.with_args(checked_args(chat.template_args)) if chat.template_args else render

    @cached_property
    def calling(self) -> Renderer:
        """Writes the trials' tool, in the template's own way if it has one."""
        for as_text in False, True:
            render = replace(self.plain, tools=TOOLS, arguments_as_text=as_text)
            written = render.attempt([ASKED, CALLED, RETURNED])
            if all(mark in written for mark in (DESCRIPTION, ARGUMENT, RESULT)) and "{'x': " not in written:
                return render
        return replace(render, needs=frozenset({amendments.TOOLS}))

    @property
    def possible_needs(self) -> set[str]:
        return {*self.calling.needs, *[amendments.SYSTEM] * (not self._keeps_system)}

    def amended(self, needs: Collection[str], args: Mapping[str, Any]) -> str | dict[str, str]:
        """The template to save, for chats with these ``needs`` that all have the variables ``args``."""
        args = {name: value for name, value in {**self.plain.args, **args}.items() if self.reads(name)}
        lines = amendments.defaults(json.loads(json.dumps(args))) + amendments.amendments(needs, parts=self.plain.parts)
        sources = {name: lines + source.removeprefix(lines) for name, source in self.plain.sources.items()}
        return sources if len(sources) > 1 else sources["default"]

    @property
    def markers(self) -> set[str]:
        """What looks like a special token around plain turns."""
        return set(re.findall(r"<\|\w+\|>", self.plain.attempt([ASKED, ANSWERED, ASKED], ask=True)))

    def written(self, tokens: Iterable[str], *, tools: bool) -> set[str]:
        """Those of the tokens that the template can write; without ``tools``, those around plain turns."""
        chats = [ASKED, ANSWERED], [ASKED, ANSWERED, ASKED], [{"role": "system", "content": SYSTEM}, ASKED]
        texts = [self.plain.attempt(chat, ask=chat[-1] is ASKED) for chat in chats]
        text = "".join([*texts, *([self.source, self.calling.attempt([ASKED, CALLED, RETURNED])] if tools else [])])
        return {token for token in tokens if token in text}

    @cached_property
    def _keeps_system(self) -> bool:
        return _writes(self.plain, [{"role": "system", "content": SYSTEM}, ASKED], SYSTEM)


def checked_args(args: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in args:
        if name in _RESERVED or not (name.isascii() and name.isidentifier()):
            raise SnugpackError(f"{name!r} cannot be set as a variable of the chat template. Remove it.")
    return args


def _writes(render: Renderer, messages: list[Message], *marks: str) -> bool:
    written = render.attempt(messages)
    return all(mark in written for mark in marks)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    given = call["function"]["arguments"]
    return {
        **call,
        "function": {**call["function"], "arguments": given if isinstance(given, str) else json_text(given)},
    }
