"""Recognise the layout of a file's rows, and account for the columns that it does not read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from snugpack.data.answers import ALPACA, CHAT_COLUMNS, as_chat, as_reply, needs_chat, read_answered, read_turns
from snugpack.data.chat.attachments import PICTURE_COLUMNS, holds_pictures, holds_recording, is_recording_column
from snugpack.data.chat.markup import refuse_boxes
from snugpack.data.chat.messages import is_messages, read_messages
from snugpack.data.chat.parts import is_parts
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.fields import EMPTY, Fields, as_number
from snugpack.data.files.row import Row, column_name
from snugpack.data.parser import Parser
from snugpack.data.preferences import read_pair
from snugpack.data.side_texts import CONTEXT, INPUT, REASONING, SYSTEM, has_side_texts, take_texts
from snugpack.data.token_rows import read_tokens
from snugpack.settings.data import Data

_NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", ALPACA, "question", "input", "query"),
    "completion": ("completion", "output", "response", "answer", "chosen"),
    "text": ("text",),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
}
_GEMINI = "contents"  # read like any other column of messages, when no usual layout fits
_MEDIA = {"audio": "audio", "audios": "audio", "video": "video", "videos": "video"}
_CHOICES = ("choices", "options")
_WEIGHTS = ("sample_weight", "loss_weight", "loss_scale")


@dataclass(frozen=True)
class Format:
    name: str
    take: Callable[[Fields], tuple[Example, ...]]
    switchable: bool = False  # whether data.chat decides between a chat and plain text
    reported: set[str] = field(default_factory=set)  # unused columns whose values do not matter

    def read(self, row: Row) -> tuple[Example, ...]:
        """Return one example, or the chosen and the rejected one."""
        fields = Fields(row)
        examples = self.take(fields)
        if not fields.left.keys() <= self.reported:
            _account_for_rest(fields, examples, self.reported)
        return examples


def column_names(data: Data) -> set[str]:
    """Every name that could head a column we read."""
    usual = (name for names in _NAMES.values() for name in names)
    return {*usual, _GEMINI, *filter(None, asdict(data.columns).values())}


def answer_columns(data: Data) -> set[str]:
    """Return every name that could head a column that is learnt."""
    roles = ("completion", "chosen", "rejected", "messages", "text")
    own = (getattr(data.columns, role) for role in roles)
    return {*(name for role in roles for name in _NAMES[role]), *map(column_name, filter(None, own)), *REASONING}


def exchange_in(data: Data) -> Callable[[Row], tuple[Any, Any] | None]:
    """Return a function that gives a row's prompt and its last answer, as the file has them."""
    names = {role: (column_name(own),) if (own := getattr(data.columns, role)) else _NAMES[role] for role in _NAMES}

    def exchange(row: Row) -> tuple[Any, Any] | None:
        def first(*roles: str) -> Any:
            values = (row.fields.get(name) for role in roles for name in names[role])
            return next((value for value in values if value is not None), None)

        answer, chat = first("completion"), first("messages") or next(filter(is_messages, row.fields.values()), None)
        if answer is not None:
            return [chat, *(row.fields.get(name) for name in (*names["prompt"], *CONTEXT))], answer
        if isinstance(chat, list) and chat and isinstance(chat[-1], dict):
            return chat[:-1], chat[-1].get("content", chat[-1].get("value", chat[-1]))
        tokens = first("input_ids")
        return None if tokens is None or "label" in row.fields else (tokens, tokens)

    return exchange


def with_answer(row: Row) -> Row:
    """For a row that is wanted for its prompt: an empty answer if it has none."""
    complete = row.fields.keys() & {*_NAMES["completion"], "text"}
    return row if complete else replace(row, fields={**row.fields, "completion": ""})


def with_formats(
    rows: Iterable[Row], data: Data, recognise: Callable[[Row, Data], Format]
) -> Iterator[tuple[Row, Format]]:
    """A file's first row decides its format. A later row that lacks a field, or has another format, is an error."""
    file = layout = None
    shapes: set[tuple[str, ...]] = set()
    for row in rows:
        shape = tuple([name for name, value in row.fields.items() if value is not None])
        if layout is not None and row.file == file and shape in shapes:
            yield row, layout
            continue
        with row:
            if layout is None or row.file != file:
                file, layout, shapes = row.file, recognise(row, data), set()
            layout.read(row)
            own = recognise(row, data)
            if own.name != layout.name:
                row.fail(f"this row is {own.name}, but the first is {layout.name}. Is a field missing from that one?")
            shapes.add(shape)
            yield row, layout


def recognise_samples(first: Row, data: Data) -> Format:
    named = {role for role, name in asdict(data.columns).items() if name}
    column = _columns(first, data)
    options = [("input_ids",), ("messages",), ("prompt", "completion"), ("text",)]
    asked = [roles for roles in options if named.intersection(roles)]
    roles = next(iter(asked or [roles for roles in options if all(role in column for role in roles)]), None)
    if roles is None and len(chats := [name for name, value in first.fields.items() if is_messages(value)]) == 1:
        roles, column = ("messages",), {"messages": chats[0]}
    if roles is None or not all(role in column for role in roles):
        first.fail(
            f"no known layout has the columns {', '.join(first.fields)}. Use prompt and completion, text, messages or "
            "input_ids, or name yours, as in data.columns.prompt=question data.columns.completion=answer."
            + " For preferences, set task=dpo."
            * ("rejected" in column)
        )
    if roles == ("input_ids",):
        name = "packs" if "seq_lengths" in first.fields else "input_ids"
        return Format(name, lambda fields: (Tokens(read_tokens(fields, data, Parser())),))
    if roles == ("text",):
        return Format("text", lambda fields: (_text(fields, column["text"], data),))
    if roles == ("messages",):
        name = "ShareGPT" if column["messages"].startswith("conversation") else "messages"
        return Format(name, lambda fields: (_conversation(fields, column["messages"], data),))
    prompt, completion = column["prompt"], column["completion"]
    return Format(
        "Alpaca" if prompt == ALPACA else f"{prompt}/{completion}",
        lambda fields: (read_answered(fields, prompt, completion, data),),
        not needs_chat(Fields(first), first.fields[prompt], first.fields[completion]),
    )


def recognise_pairs(first: Row, data: Data) -> Format:
    column = _columns(first, data)
    if "rejected" in column and "chosen" not in column and column.keys() & {"completion", "messages"}:  # ms-swift's
        column["chosen"] = column.get("completion") or column["messages"]
    if column.get("messages") in (column.get("chosen"), column.get("rejected")) or (
        data.columns.prompt and not data.columns.messages
    ):
        column.pop("messages", None)
    listed = "chosen" not in column and str(first.fields.get("output")).startswith("[")  # Alpaca's older layout
    if not listed and not {"chosen", "rejected"} <= column.keys():
        first.fail(
            f"preferences need the columns prompt, chosen and rejected, not {', '.join(first.fields)}. "
            "Name yours, as in data.columns.chosen=better."
        )

    def take(fields: Fields) -> tuple[Example, ...]:
        if listed:
            answers = fields.row.parsed(fields.need("output"), "output")
        else:
            answers = [fields.need(column[role]) for role in ("chosen", "rejected")]
        if not isinstance(answers, list) or len(answers) != 2:
            fields.row.fail("output must list the chosen answer and the rejected one.")
        return read_pair(fields, column, answers, data)

    shared = column.get("messages", "").startswith("conversation")
    name = "ShareGPT" if shared else "Alpaca" if column.get("prompt") == ALPACA else "prompt"
    values = [first.fields[own] for own in column.values()]
    return Format(f"{name} preferences", take, "messages" not in column and not needs_chat(Fields(first), *values))


def _columns(first: Row, data: Data) -> dict[str, str]:
    found = {}
    for role, names in _NAMES.items():
        own = getattr(data.columns, role)
        if own:
            first.value(own)
            names = (column_name(own),)
        elif role == "prompt" and "text" in first.fields:
            names = names[:-1]  # a query beside a text is a search
        name = next((name for name in names if first.fields.get(name) is not None), None)
        if name:
            found[role] = name
        elif role in first.fields and role in ("prompt", "completion"):
            first.value(role)
    return found


def _text(fields: Fields, column: str, data: Data) -> Example:
    row, value = fields.row, fields.need(column)
    if is_messages(value):
        return _conversation(fields, column, data)
    if data.columns.text:  # the user has asked for the text alone
        for name in fields.rest().keys() & {*PICTURE_COLUMNS, *_MEDIA}:
            fields.take(name)
            row.leave_unused(name)
    if is_parts(value) and not isinstance(value := read_turns(row, value, "user", column)[0]["content"], str):
        row.fail(f"the column {column} holds pictures, which need a prompt and a completion, or messages.")
    text = row.as_text(value)
    if has_side_texts(fields) and not data.columns.text and text.strip():
        text = "\n\n".join([*take_texts(fields, (*SYSTEM, *CONTEXT, *INPUT, *REASONING), [text]), text])
    return Plain(None, text)


def _conversation(fields: Fields, column: str, data: Data) -> Chat:
    messages = read_messages(fields.row, fields.need(column), column)
    if messages and messages[-1]["role"] != "assistant" and (answer := fields.take(*_NAMES["completion"])) not in EMPTY:
        messages += read_turns(fields.row, as_reply(answer, data), "assistant", "the answer")
    return as_chat(fields, messages, data)


def _account_for_rest(fields: Fields, examples: tuple[Example, ...], reported: set[str]) -> None:
    """Report the columns that were not taken, or stop where the sample would be wrong without them."""
    row, first = fields.row, examples[0]
    prompted = isinstance(first, Plain) and first.prompt is not None
    is_asked = prompted or isinstance(first, Chat)
    for name, value in fields.rest().items():
        ignore = f"or set data.ignore={name} to train without it."
        if name in _MEDIA and not isinstance(value, int | float):
            row.fail(f"the column {name} holds {_MEDIA[name]}, and only text and images can be trained.")
        elif is_asked and is_recording_column(name) and holds_recording(value):
            row.fail(f"the column {name} holds audio or video, and only text and images can be trained.")
        elif name == "loss_mask" and is_asked and len(examples) == 1:
            row.fail('loss_mask cannot be used beside text. Give the turns that are not to be learnt "weight": 0.')
        elif name in PICTURE_COLUMNS and not isinstance(first, Chat) and holds_pictures(value):
            row.fail(
                f"the column {name} holds pictures, which need a prompt and a completion, or messages. "
                "To train on the text alone, name its column with data.columns.text."
            )
        elif name in _WEIGHTS and as_number(value) != 1:
            row.fail(f"{name} is {value!r:.40}, but rows cannot be weighted. Remove the column, or repeat rows.")
        elif name in CHAT_COLUMNS and prompted and value not in ("[]", "{}"):
            row.fail(f"{name} has a place only in a chat. Remove data.chat=false, {ignore}")
        elif name in REASONING and len(examples) == 2:
            row.fail(f"{name} may be either answer's, or a judge's. Call it chosen_{name} or rejected_{name}, {ignore}")
        elif name in _CHOICES and is_asked and not _shows(first, value):
            row.fail(f"the prompt does not show the {name} that the answer picks from. Write them into it, {ignore}")
        elif name == "objects" and isinstance(first, Plain):
            refuse_boxes(fields, [first.prompt or "", first.completion])
        elif name not in _CHOICES and not (name == "text" and ALPACA in row.fields):  # which repeats the rest
            row.leave_unused(name)
            if name not in (*_WEIGHTS, *PICTURE_COLUMNS) and not is_recording_column(name):
                reported.add(name)


def _shows(example: Example, choices: Any) -> bool:
    """Whether a sample makes sense without a list of choices: its prompt has them, or its answer is one in full."""
    if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
        return True
    if isinstance(example, Chat):
        *asked, answer = (str(message["content"]) for message in example.messages)
    else:
        assert isinstance(example, Plain)
        asked, answer = [example.prompt or ""], example.completion
    return all(choice in "".join(asked) for choice in choices) or len(answer.strip()) > 2 or answer.strip() in choices
