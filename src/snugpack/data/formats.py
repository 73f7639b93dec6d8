"""Recognise the layout of a file's rows, and account for the columns that it does not read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace

from snugpack.data.answers import ALPACA, CHAT_COLUMNS, as_chat, as_reply, needs_chat, read_answered, read_turns
from snugpack.data.chat.attachments import PICTURE_COLUMNS, holds_pictures, holds_recording, is_recording_column
from snugpack.data.chat.messages import is_messages, read_messages
from snugpack.data.chat.parts import is_parts
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.fields import EMPTY, Fields, as_number
from snugpack.data.files.row import Row, column_name
from snugpack.data.parser import Parser
from snugpack.data.preferences import read_pair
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
_VERDICTS = ("label", "kto_tag")
_GOOD = {"true": True, "false": False, "desirable": True, "undesirable": False}
_WEIGHTS = ("sample_weight", "loss_weight", "loss_scale")


@dataclass(frozen=True)
class Format:
    name: str
    take: Callable[[Fields], tuple[Example, ...]]
    switchable: bool = False  # whether data.chat decides between a chat and plain text
    reported: set[str] = field(default_factory=set)  # unused columns whose values do not matter

    def read(self, row: Row) -> tuple[Example, ...]:
        """One example, or the chosen and the rejected one; or none, if the row is marked as a bad answer."""
        fields = Fields(row)
        examples = self.take(fields)
        return (
            examples
            if fields.left.keys() <= self.reported or _account_for_rest(fields, examples, self.reported)
            else ()
        )


def column_names(data: Data) -> set[str]:
    """Every name that could head a column we read."""
    usual = (name for names in _NAMES.values() for name in names)
    return {*usual, _GEMINI, *filter(None, asdict(data.columns).values())}


def with_answer(row: Row) -> Row:
    """For a row that is wanted for its prompt: an empty answer if it has none, and no verdict on it."""
    fields = {name: value for name, value in row.fields.items() if name not in _VERDICTS}
    complete = row.fields.keys() & {*_NAMES["completion"], "text"}
    return replace(row, fields=fields if complete else {**fields, "completion": ""})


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
    return Plain(None, row.as_text(value))


def _conversation(fields: Fields, column: str, data: Data) -> Chat:
    messages = read_messages(fields.row, fields.need(column), column)
    if messages and messages[-1]["role"] != "assistant" and (answer := fields.take(*_NAMES["completion"])) not in EMPTY:
        messages += read_turns(fields.row, as_reply(answer, data), "assistant", "the answer")
    return as_chat(fields, messages, data)


def _account_for_rest(fields: Fields, examples: tuple[Example, ...], reported: set[str]) -> bool:
    """Report the columns that were not taken, or stop where that is not enough. Returns whether to train the row."""
    row, first, good = fields.row, examples[0], True
    prompted = isinstance(first, Plain) and first.prompt is not None
    answered = len(examples) == 1 and (prompted or isinstance(first, Chat))
    for name, value in fields.rest().items():
        if name in _MEDIA and not isinstance(value, int | float):
            row.fail(f"the column {name} holds {_MEDIA[name]}, and only text and images can be trained.")
        elif (prompted or isinstance(first, Chat)) and is_recording_column(name) and holds_recording(value):
            row.fail(f"the column {name} holds audio or video, and only text and images can be trained.")
        elif name == "loss_mask" and answered:
            row.fail('loss_mask cannot be used beside text. Give the turns that are not to be learnt "weight": 0.')
        elif name in PICTURE_COLUMNS and not isinstance(first, Chat) and holds_pictures(value):
            row.fail(
                f"the column {name} holds pictures, which need a prompt and a completion, or messages. "
                "To train on the text alone, name its column with data.columns.text."
            )
        elif name in _WEIGHTS and as_number(value) != 1:
            row.fail(f"{name} is {value!r:.40}, but rows cannot be weighted. Remove the column, or repeat rows.")
        elif name in _VERDICTS and answered and (name == "kto_tag" or str(value).lower() in _GOOD):
            good = good and _GOOD.get(str(value).lower(), bool(as_number(value)))
        elif name == "label" and answered and as_number(value) in (0, 1):
            row.leave_unused("label, which leaves out bad answers only if it is true or false")
        elif name in CHAT_COLUMNS and prompted:
            row.leave_unused(f"{name}, which needs data.chat=true")
        else:
            row.leave_unused(name)
            if name not in (*_WEIGHTS, *_VERDICTS, *PICTURE_COLUMNS) and not is_recording_column(name):
                reported.add(name)
    return good
