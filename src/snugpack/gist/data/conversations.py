"""Conversations with tool calls into dialogues and cases."""

from typing import Any

from snugpack.data.chat.messages import Message, read_messages
from snugpack.data.files.row import Row, json_text
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.signature import Malformed
from snugpack.gist.data.tools import Tool, definitions, read_tool
from snugpack.notices import logger

# SGD calls the assistant SYSTEM, and a model that learned there has to recognise it.
_SPEAKERS = {"user": "USER:", "assistant": "SYSTEM:", "system": "CONTEXT:", "tool": "TOOL:"}


def dialogue_text(dialogue: Any, number: int) -> str:
    """Messages, or plain text, as the model reads them. Text that names no speaker is the user's."""
    row = Row({}, "dialogues", number)
    if isinstance(dialogue, str):
        text = row.as_text(dialogue).strip()
        text = text if not text or text.startswith(tuple(_SPEAKERS.values())) else f"USER: {text}"
    else:
        given = dialogue.get("messages", dialogue) if isinstance(dialogue, dict) else dialogue
        text = " ".join(line for message in read_messages(row, given, "a dialogue") for line in _lines(message))
    if not text:
        raise SnugpackError("The dialogue is empty.")
    return text


def read_conversation(messages: list[Message], tools: Any, *, uid: str, where: str, seed: int) -> list[Case]:
    """A case for each call."""
    functions = definitions(tools)
    read: dict[str, Tool] = {}
    cases: list[Case] = []
    said: list[str] = []
    for number, message in enumerate(messages):
        lines, calls = _lines(message), _calls(message)
        for place, (name, arguments) in enumerate(calls):
            if name not in functions:
                raise SnugpackError(f"message {number + 1} calls {name}, which is not among the row's tools.")
            if not isinstance(arguments, dict):
                raise SnugpackError(f"the arguments in message {number + 1} must be a JSON object.")
            if name not in read:
                read[name] = read_tool(functions[name], f"{seed} {uid} {name}")
            tool = read[name]
            answer = tool.answer(arguments)
            try:
                arguments = tool.signature.read(answer)
            except Malformed as error:
                logger.warning(f"{where}: in the call of {name}, {error}. It is kept as written.")
            # Calls made together follow one another, so that two of the same function have different dialogues.
            before = lines[: len(lines) - len(calls) + place]
            case = Case(
                uid=f"{uid}:{number}" + (f".{place}" if place else ""),
                where=where,
                documentation=tool.documentation,
                signature=tool.signature,
                dialogue=" ".join(said + before),
                answer=answer,
                forms={key: [value] for key, value in arguments.items()},
                service=name,
            )
            cases.append(case)
        said += lines
    return cases


def _calls(message: Message) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def _lines(message: Message) -> list[str]:
    calls = [f"CALL: {name} {json_text(arguments)}" for name, arguments in _calls(message)]
    if not isinstance(message["content"], str):
        raise SnugpackError("a message holds an image, and gists take only text.")
    text = message["content"].strip()
    return [f"{_SPEAKERS[message['role']]} {text}", *calls] if text else calls
