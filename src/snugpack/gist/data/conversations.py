"""Conversations with tool calls, and questions in BFCL's layout, into dialogues and cases."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from snugpack.data.chat import calls as chat_calls
from snugpack.data.chat.messages import Message, read_messages
from snugpack.data.files.row import Row, json_text
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case, Expected
from snugpack.gist.data.documentation import write_calls
from snugpack.gist.data.signature import NO_PREFERENCE, Malformed, read_calls
from snugpack.gist.data.tools import Tool
from snugpack.gist.data.validation import errors
from snugpack.notices import logger

LEFT_OUT = ""
"""Among the values that BFCL accepts, this one means that the argument need not be given."""

# SGD calls the assistant SYSTEM, and a model that learned there has to recognise it.
_SPEAKERS = {"user": "USER:", "assistant": "SYSTEM:", "system": "CONTEXT:", "tool": "TOOL:"}
_TAGGED = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_CALL_MARK = re.compile(r"<tool_call>|<functioncall>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>")


def dialogue_text(dialogue: Any, number: int) -> str:
    """Messages, or plain text, as the model reads them. Text that names no speaker is the user's."""
    row = Row({}, "dialogues", number)
    if isinstance(dialogue, str):
        text = row.as_text(dialogue).strip()
        text = text if not text or text.startswith(tuple(_SPEAKERS.values())) else f"USER: {text}"
    else:
        given = dialogue.get("messages", dialogue) if isinstance(dialogue, dict) else dialogue
        text = _said(read_messages(row, given, "a dialogue"))
    if not text:
        raise SnugpackError("The dialogue is empty.")
    return text


def called(messages: list[Message]) -> set[str]:
    return {name for message in messages for name, _ in _calls(message)}


def with_tagged_calls(row: Row, message: Message) -> Message:
    """Hermes's data sets write a call into the text, where it would be learnt as a turn that makes none."""
    if message["role"] != "assistant" or not isinstance(text := message["content"], str):
        return message
    calls, rest = chat_calls.read_calls(row, [one.strip() for one in _TAGGED.findall(text)]), _TAGGED.sub("", text)
    mark = _CALL_MARK.search(rest)
    if mark:
        row.fail(f"an assistant's turn has a call in its text, after {mark[0]}. Give it as tool_calls.")
    return {**message, "content": rest, "tool_calls": [*calls, *message.get("tool_calls", ())]} if calls else message


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_conversation(
    messages: list[Message], tools: dict[str, Tool], *, uid: str, where: str, keep_names: bool
) -> Iterator[Case]:
    """With names, a case for each of the assistant's turns, with all tools on offer. Without, one for each call."""
    said: list[str] = []
    for number, message in enumerate(messages):
        lines, calls = _lines(message), _calls(message)
        written = [_written(tools, *call, number, where) for call in calls if is_learnt(message)]
        if not keep_names:
            for place, (answer, call) in enumerate(written):
                # Calls made together follow one another, so that two of the same function have different dialogues.
                yield Case(
                    uid=f"{uid}:{number}" + (f".{place}" if place else ""),
                    where=where,
                    tools=(tools[call.name],),
                    dialogue=" ".join(said + lines[: len(lines) - len(calls) + place]),
                    answer=answer,
                    calls=[call],
                    service=call.name,
                )
        elif is_learnt(message) and tools and said:
            # What the assistant says beside its calls is not there when it has to choose them.
            yield Case(
                uid=f"{uid}:{number}",
                where=where,
                tools=tuple(tools.values()),
                dialogue=" ".join(said),
                answer=write_calls([answer for answer, _ in written]),
                calls=[call for _, call in written],
                service=calls[0][0] if calls else None,
            )
        said += lines


def read_question(
    messages: list[Message], tools: dict[str, Tool], accepted: Any, *, keep_names: bool, **about: Any
) -> Iterator[Case]:
    """A model without names cannot choose, so it gets only a question with one call, and that call's tool."""
    calls = []
    for entry in accepted if isinstance(accepted, list) else [None]:
        name, forms = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
        if not isinstance(forms, dict) or not all(isinstance(some, list) for some in forms.values()):
            raise SnugpackError('"accepted" must list calls such as {"move": {"to": ["York"], "speed": [1, ""]}}.')
        if name not in tools:
            raise SnugpackError(f'"accepted" calls {name}, which is not among the row\'s tools.')
        known = {argument.name for argument in tools[name].signature.arguments.values()}
        unknown = [key for key, some in forms.items() if key not in known and LEFT_OUT not in some]
        if unknown:
            logger.warning(f'{about["where"]}: {name} has no argument {unknown[0]!r}, so no call can be "accepted".')
        calls.append(Expected(name, forms))
    if tools and (keep_names or len(calls) == 1):
        offered = tuple(tools.values()) if keep_names else (tools[calls[0].name],)
        answer = write_calls([_first_accepted(tools[call.name], call.forms) for call in calls])
        yield Case(tools=offered, dialogue=_said(messages), answer=answer, calls=calls, **about)


def _written(tools: dict[str, Tool], name: str, arguments: Any, number: int, where: str) -> tuple[str, Expected]:
    if name not in tools:
        raise SnugpackError(f"message {number + 1} calls {name}, which is not among the row's tools.")
    if not isinstance(arguments, dict):
        raise SnugpackError(f"the arguments in message {number + 1} must be a JSON object.")
    tool = tools[name]
    answer = tool.answer(arguments)
    try:
        ((_, arguments),) = read_calls(answer, [tool.signature], named=tool.documentation.name is not None)
    except Malformed as error:
        logger.warning(f"{where}: in the call of {name}, {error}. It is kept as written.")
    else:
        for argument in tool.signature.arguments.values():
            value = arguments.get(argument.name, NO_PREFERENCE)
            if value != NO_PREFERENCE and (broken := next(errors(value, tool.signature.rules_of(argument)), None)):
                fault = f'{argument.name} breaks the "{broken.validator}" of its schema'
                logger.warning(f"{where}: in the call of {name}, {fault}. It is kept as written.")
    return answer, Expected(name, {key: [value] for key, value in arguments.items()})


def _first_accepted(tool: Tool, forms: dict[str, list[Any]]) -> str:
    """The call whose loss is reported. BFCL accepts a few values that the tool's own schema does not."""
    arguments = {}
    for name, value in _first_values(forms).items():
        with suppress(SnugpackError):
            tool.answer({name: value})
            arguments[name] = value
    return tool.answer(arguments)


def _first_values(accepted: Any) -> Any:
    if isinstance(accepted, dict):
        firsts = {key: some[:1] if isinstance(some, list) else [some] for key, some in accepted.items()}
        return {key: _first_values(first[0]) for key, first in firsts.items() if first not in ([], [LEFT_OUT])}
    return [_first_values(item) for item in accepted] if isinstance(accepted, list) else accepted


def _said(messages: list[Message]) -> str:
    return " ".join(line for message in messages for line in _lines(message))


def _calls(message: Message) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def _lines(message: Message) -> list[str]:
    calls = [f"CALL: {name} {json_text(arguments)}" for name, arguments in _calls(message)]
    if not isinstance(message["content"], str):
        raise SnugpackError("a message holds an image, and gists take only text.")
    text = message["content"].strip()
    return [f"{_SPEAKERS[message['role']]} {text}", *calls] if text else calls
