"""A prompt of any kind with an answer of any kind, and the columns that complete a chat."""

from dataclasses import replace
from typing import Any

from snugpack.data.chat.attachments import PICTURE_COLUMNS, picture_columns, with_pictures
from snugpack.data.chat.calls import read_calls, read_tools, with_results_named
from snugpack.data.chat.markup import is_marked, with_usual_markers
from snugpack.data.chat.messages import is_messages, read_messages
from snugpack.data.chat.parts import is_parts
from snugpack.data.chat.scaling import with_scaled_pictures
from snugpack.data.examples import Chat, Example, Message, Plain
from snugpack.data.fields import EMPTY, Fields
from snugpack.data.files.exported import from_cell
from snugpack.data.files.row import Row, column_name
from snugpack.data.side_texts import (
    CONTEXT,
    INPUT,
    REASONING,
    SIDE_TEXTS,
    SYSTEM,
    has_side_texts,
    plain_answer,
    take_texts,
    with_side_texts,
)
from snugpack.settings.data import Data

ALPACA = "instruction"  # the prompt's column in Alpaca's layout
CHAT_COLUMNS = frozenset({"history", "tools", "functions", "chat_template_kwargs", "tool_calls"})
"""Columns that have a place only in a chat."""


def needs_chat(fields: Fields, prompt: Any, *answers: Any) -> bool:
    """Whether a prompt and its answers are more than text."""
    for value in prompt, *answers:
        if not isinstance(value, str) and (is_messages(value) or is_parts(value)):
            return True
    return bool(picture_columns(fields)) or (isinstance(prompt, str) and is_marked(prompt))


def unquoted(value: Any, data: Data) -> Any:
    """Messages or parts that were stored as JSON text, as a table's cell holds them. ``data.chat=false`` keeps text."""
    if type(value) is not str or not value.startswith(("[", "{")) or data.chat is False:
        return value
    given = from_cell("prompt", value, lambda column, loss: None)
    return given if is_messages(given) or is_parts(given) or _is_request(given) else value


def wants_chat(fields: Fields, prompt: str | None, data: Data) -> bool:
    """``data.chat`` is unset here only for a model that has no chat template."""
    return (prompt == ALPACA or not CHAT_COLUMNS.isdisjoint(fields.values)) if data.chat is None else data.chat


def read_answered(fields: Fields, prompt: str, completion: str, data: Data) -> Example:
    """``prompt`` and ``completion`` name columns."""
    given = fields.values.get(prompt)
    if type(given) is not str or given.startswith(("[", "{")):
        prompt = prompt_column(fields, prompt, data)
    asked, answer = fields.need(prompt), fields.need(completion)
    if not isinstance(asked, str):
        answer = as_reply(answer, data)
    if not wants_chat(fields, prompt, data) and not needs_chat(fields, asked, answer):
        opening, text = plain_prompt(fields, prompt), fields.row.as_text(answer)
        return Plain(opening, plain_answer(fields, text) if has_side_texts(fields) else text)
    reply = read_turns(fields.row, answer, "assistant", completion)
    if len(reply) == 1 and "tool_calls" not in reply[0] and (calls := fields.take("tool_calls")):
        reply[0]["tool_calls"] = read_calls(fields.row, calls)
    chat = with_prompt(fields, prompt, read_prompt(fields, prompt), reply, data)
    return chat if is_messages(asked) else replace(chat, context=0)  # the answers in a history are learnt too


def as_reply(answer: Any, data: Data) -> Any:
    """The answer to a prompt of messages, where it is a message in all but name. Any other JSON is the text itself."""
    match given := unquoted(answer, data):
        case {"choices": [{"message": reply}]} | {"messages": reply} if is_messages(reply):
            if "choices" in given or len(given) == 1:
                return reply
        case {"content": _} | {"tool_calls": [*_]} if given.keys() <= {"content", "tool_calls", "reasoning_content"}:
            return {"role": "assistant", **given}
        case [{"type": "function", "function": {"name": _, "arguments": _}}, *_]:
            return {"role": "assistant", "tool_calls": given}
        case [{"role": "user" | "system"}, *_]:  # a string may be a dialogue that the model was asked to write
            return answer
    return given


def prompt_column(fields: Fields, column: str, data: Data) -> str:
    """A prompt may be a whole request, as in OpenAI's preferences. Its ``messages`` and the rest become columns."""
    request = unquoted(given := fields.values.get(column), data)
    if request is not given:
        fields.values = fields.values | {column: request}
    if not _is_request(request):
        return column
    fields.need(column)
    fields.values, fields.left = fields.values | request, fields.left | request
    return "messages"


def plain_prompt(fields: Fields, column: str) -> str:
    """Return the prompt after its system message and its context, and before its input."""
    text = fields.row.as_text(fields.need(column))
    if column == ALPACA:
        system, passages = take_texts(fields, SYSTEM, [text]), take_texts(fields, (*INPUT, *CONTEXT))
        return "\n\n".join([*system, text, *passages, ""])
    if not has_side_texts(fields):
        return text
    before, after = take_texts(fields, (*SYSTEM, *CONTEXT), [text]), take_texts(fields, INPUT, [text])
    asked = text.rstrip()  # the white space at its end parts it from the answer
    return "\n\n".join([*before, asked, *after]) + text[len(asked) :]


def read_prompt(fields: Fields, column: str) -> list[Message]:
    row, asked = fields.row, fields.need(column)
    if is_messages(asked) or is_parts(asked):
        return read_turns(row, asked, "user", column)
    history = row.parsed(fields.take("history") or [], "history")
    if not is_messages(history):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            row.fail("history must be a list of [instruction, answer] pairs.")
        history = [{"user": question, "assistant": answer} for question, answer in history]
    text = row.as_text(asked)
    text = "\n\n".join([text, *take_texts(fields, (*INPUT, *CONTEXT), [] if column == ALPACA else [text])])
    return [*read_messages(row, history, "history"), {"role": "user", "content": text}]


def read_turns(row: Row, value: Any, role: str, name: str) -> list[Message]:
    """Messages as they are, or else one from ``role``."""
    if not is_messages(value):
        value = {"role": role, "content": value if is_parts(value) else row.as_text(value)}
    return read_messages(row, value, name)


def with_prompt(
    fields: Fields, column: str, prompt: list[Message], reply: list[Message], data: Data, side: str = ""
) -> Chat:
    """The reply after what it does not repeat of the prompt, which is context."""
    repeated = next(n for n in range(len(prompt) + 1) if prompt[n:] == reply[: len(prompt) - n])
    if repeated < len(prompt) and (not repeated or reply[0]["role"] != "assistant"):
        prompt = prompt[:repeated]
    elif prompt and (reply[0]["role"] == "system" or reply[0]["role"] == prompt[-1]["role"] == "user"):
        if prompt[-1] not in reply:  # the reply is a conversation of its own
            fields.row.leave_unused(column)
        prompt = []
    chat = as_chat(fields, prompt + reply, data, side)
    return replace(chat, context=len(chat.messages) - len(reply) if prompt else 0)


def as_chat(fields: Fields, messages: list[Message], data: Data, side: str = "") -> Chat:
    """With the row's system message, tools and pictures. Columns that start with ``side`` come before the others."""
    row = fields.row
    if not messages:
        row.fail("the chat has no messages. Fill it in, or remove the row.")

    def own(*names: str) -> tuple[str, ...]:
        return tuple(side + name for name in names if fields.values.get(side + name) not in EMPTY) or names

    if side:  # both sides of a pair get them
        fields.left |= {name: fields.values[name] for name in SIDE_TEXTS & fields.values.keys() - {*fields.needed}}
    messages = with_side_texts(fields, messages, own_reasoning(side))
    arguments = row.parsed(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        row.fail('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')
    arguments = {name: value for name, value in arguments.items() if value is not None}  # as Arrow fills them in
    row.as_text(arguments)  # checks the nesting
    tools = read_tools(row, fields.take(*own(column_name(data.columns.tools or "tools"), "functions")))
    sided = [side + name for name in PICTURE_COLUMNS if side and fields.values.get(side + name) not in EMPTY]
    messages = with_pictures(fields, with_usual_markers(fields, with_results_named(messages)), sided)
    messages = with_scaled_pictures(messages, row, data.max_pixels)
    return Chat(messages, tools, template_args=arguments)


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and is_messages(value.get("messages"))


def own_reasoning(side: str) -> tuple[str, ...]:
    """Return the columns that may hold the reasoning of an answer, or of one ``side`` of a pair."""
    return tuple(side + name for name in REASONING) if side else REASONING
