"""Recognise the layout of a file's rows, and read examples from them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from snugpack.data.chat.messages import read_messages, read_tools
from snugpack.data.examples import Chat, Example, Message, Plain, Tokens
from snugpack.data.files.row import Row, column_name
from snugpack.data.samples import FIELDS, LABELS, Parser
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.sample import TokenPath
from snugpack.settings.data import Data


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Row], tuple[Example, ...]]  # one example, or the chosen and the rejected one


_NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input"),
    "completion": ("completion", "output", "response", "answer", "chosen"),
    "text": ("text",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}


def column_names(data: Data) -> set[str]:
    """Every name that could head a column we read."""
    return {name for names in _NAMES.values() for name in names} | set(filter(None, asdict(data.columns).values()))


def with_answer(row: Row) -> Row:
    """Give an empty answer to a row that is only a prompt."""
    complete = row.fields.keys() & {*_NAMES["completion"], "text"}
    return row if complete else replace(row, fields={**row.fields, "completion": ""})


def with_formats(
    rows: Iterable[Row], data: Data, recognise: Callable[[Row, Data], Format]
) -> Iterator[tuple[Row, Format]]:
    """A file's first row decides its format. A later row that lacks a field, or has another format, is an error."""
    file = layout = None
    shapes: set[tuple[str, ...]] = set()
    for row in rows:
        if layout is None or row.file != file:
            file, layout, shapes = row.file, recognise(row, data), set()
        if (shape := tuple(name for name, value in row.fields.items() if value is not None)) not in shapes:
            shapes.add(shape)
            layout.read(row)
            if (own := recognise(row, data)).name != layout.name:
                row.fail(f"this row is {own.name}, but the first is {layout.name}. Is a field missing from that one?")
        yield row, layout


def recognise_samples(first: Row, data: Data) -> Format:
    named = {role for role, name in asdict(data.columns).items() if name}
    column = _columns(first, data)
    options = [("input_ids",), ("messages",), ("prompt", "completion"), ("text",)]
    asked = [roles for roles in options if named.intersection(roles)]
    roles = next(iter(asked or [roles for roles in options if all(role in column for role in roles)]), None)
    if roles is None or not all(role in column for role in roles):
        first.fail(
            f"no known layout has the columns {', '.join(first.fields)}. Use prompt and completion, text, messages or "
            "input_ids, or name yours, as in data.columns.prompt=question data.columns.completion=answer."
        )
    if roles == ("input_ids",):
        return Format(
            "packs" if "seq_lengths" in first.fields else "input_ids",
            lambda row: (Tokens(read_tokens(row, data, Parser())),),
        )
    if roles == ("text",):
        return Format("text", lambda row: (Plain(None, row.text(column["text"])),))
    if roles == ("messages",):
        name = "ShareGPT" if column["messages"].startswith("conversation") else "messages"
        return Format(name, lambda row: (_conversation(row, column["messages"], data),))
    name = "Alpaca" if _is_alpaca(column, data) else f"{column['prompt']}/{column['completion']}"
    _note_unused(first, column, data)
    return Format(name, lambda row: (_answered(row, column, row.value(column["completion"]), data),))


def recognise_pairs(first: Row, data: Data) -> Format:
    column = _columns(first, data)
    listed = "chosen" not in column and isinstance(first.fields.get("output"), list)  # Alpaca's older layout
    if not listed and not {"chosen", "rejected"} <= column.keys():
        first.fail(
            f"preferences need the columns prompt, chosen and rejected, not {', '.join(first.fields)}. "
            "Name yours, as in data.columns.chosen=better."
        )

    def read(row: Row) -> tuple[Example, ...]:
        answers = row.value("output") if listed else [row.value(column[role]) for role in ("chosen", "rejected")]
        if not isinstance(answers, list) or len(answers) != 2:
            row.fail("output must list the chosen answer and the rejected one.")
        return tuple(_answered(row, column, answer, data, last_only=True) for answer in answers)

    shared = column.get("messages", "").startswith("conversation")
    return Format(f"{'ShareGPT' if shared else 'Alpaca' if _is_alpaca(column, data) else 'prompt'} preferences", read)


def _columns(first: Row, data: Data) -> dict[str, str]:
    found = {}
    for role, names in _NAMES.items():
        if own := getattr(data.columns, role):
            first.value(own)
            names = (column_name(own),)
        if name := next((name for name in names if first.fields.get(name) is not None), None):
            found[role] = name
        elif role in first.fields and role in ("prompt", "completion"):
            first.value(role)
    return found


def _is_alpaca(column: dict[str, str], data: Data) -> bool:
    return column.get("prompt") == "instruction" and not data.columns.prompt


def _note_unused(first: Row, column: dict[str, str], data: Data) -> None:
    if not _is_alpaca(column, data) and not data.chat and not _is_messages(first.fields[column["prompt"]]):
        for name in {"system", "context", "input", "history"}.intersection(first.fields) - set(column.values()):
            say_once(f"{first.file}: the column {name} is not part of the prompt, which is {column['prompt']} alone.")


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} == first.keys())


def _optional(row: Row, name: str) -> str:
    return "" if row.fields.get(name) is None else row.text(name)


def _system(row: Row) -> list[Message]:
    return [{"role": "system", "content": text}] if (text := _optional(row, "system")) else []


def _tools(row: Row, data: Data) -> list[dict[str, Any]]:
    return read_tools(row, row.fields.get(column_name(data.columns.tools or "tools")) or row.fields.get("functions"))


def _conversation(row: Row, name: str, data: Data) -> Chat:
    messages = read_messages(row, row.value(name), name)
    has_system = bool(messages) and messages[0]["role"] == "system"
    return Chat(messages if has_system else _system(row) + messages, _tools(row, data))


def _answered(row: Row, column: dict[str, str], answer: Any, data: Data, last_only: bool = False) -> Example:
    """A prompt of any kind, with an answer of any kind."""
    spoken = _is_messages(answer)
    reply = (
        read_messages(row, answer, "the answer") if spoken else [{"role": "assistant", "content": row.as_text(answer)}]
    )
    if reply[0]["role"] != "assistant":  # the answer repeats the whole conversation
        return Chat(reply, _tools(row, data), context=len(reply) - 1 if last_only else 0)
    name = column.get("messages", column.get("prompt")) if last_only else column["prompt"]
    if name is None:
        row.fail("there is no prompt. Name its column with data.columns.prompt.")
    if _is_messages(row.value(name)) or name == column.get("messages"):
        chat = _conversation(row, name, data)
        return replace(chat, messages=chat.messages + reply, context=len(chat.messages))
    prompt, alpaca = row.text(name), _is_alpaca(column, data)
    if alpaca and (extra := _optional(row, "input") or _optional(row, "context")):
        prompt += f"\n\n{extra}"
    if not spoken and not (alpaca if data.chat is None else data.chat):
        return Plain(prompt + "\n\n" * alpaca, reply[0]["content"])
    history = row.parsed(row.fields.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        row.fail("history must be a list of [instruction, answer] pairs.")
    earlier = [
        {"role": role, "content": row.as_text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages = [*_system(row), *earlier, {"role": "user", "content": prompt}]
    return Chat(messages + reply, _tools(row, data), context=len(messages) if last_only else 0)


def read_tokens(row: Row, data: Data, parser: Parser) -> list[TokenPath]:
    """The paths of a row that is already tokenised."""
    named = {"input_ids": data.columns.input_ids or "input_ids", "labels": data.columns.labels}
    names = {name: name for name in FIELDS if name != "label" and row.fields.get(name) not in (None, "", [])}
    names |= {role: name for role, name in named.items() if name}
    if not parser.token_labels:
        names = {role: name for role, name in names.items() if role not in LABELS}
    if "seq_lengths" not in names:
        names.pop("rows", None)
    fields = {}
    for role, name in names.items():
        values = row.parsed(row.value(name), name)
        if not isinstance(values, list) or set(map(type, values)) - {int} or max(map(abs, values), default=0) >> 31:
            row.fail(f"{name} must be a list of whole numbers, each a token id or a count.")
        fields[role] = np.array(values, dtype=np.int64)
    try:
        paths = [path for sample in parser(fields) for path in sample.paths]
    except SnugpackError as error:
        row.fail(str(error))
    if not len(paths[0]):
        row.fail("input_ids is empty.")
    return paths
