"""Conversations with tool calls, in OpenAI's layout or ShareGPT's, into dialogues and cases."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.gist.case import Case
from snugpack.gist.tools import Tool, definitions, read_tool

# SGD calls the assistant SYSTEM, and a model that learned there has to recognise it.
_SPEAKERS = {"user": "USER", "human": "USER", "assistant": "SYSTEM", "gpt": "SYSTEM", "function_call": "CALL"}
_SPEAKERS |= {"system": "CONTEXT", "developer": "CONTEXT", "tool": "TOOL", "function": "TOOL", "observation": "TOOL"}


@dataclass(frozen=True)
class _Turn:
    speaker: str
    text: str
    calls: list[tuple[str, dict[str, Any]]]

    def lines(self) -> list[str]:
        calls = [f"CALL: {name} {json.dumps(arguments, ensure_ascii=False)}" for name, arguments in self.calls]
        return [f"{self.speaker}: {self.text}", *calls] if self.text else calls


def dialogue_text(dialogue: Any) -> str:
    """Messages, or plain text, as the model reads them. Text that names no speaker is the user's."""
    if isinstance(dialogue, str):
        text = dialogue.strip()
        named = text.startswith(tuple(f"{speaker}:" for speaker in _SPEAKERS.values()))
        text = text if named or not text else f"USER: {text}"
    else:
        text = " ".join(line for turn in _turns(dialogue) for line in turn.lines())
    if not text:
        raise SnugpackError("The dialogue is empty.")
    return text


def read_conversation(messages: Any, tools: Any, *, uid: str, where: str, seed: int) -> tuple[list[Case], int]:
    """A case for each call, and the number of the assistant's turns that make none."""
    functions = definitions(_parsed(tools or [], "tools"))
    read: dict[str, Tool] = {}
    cases, said, silent = [], [], 0
    for number, turn in enumerate(_turns(messages)):
        silent += turn.speaker == "SYSTEM" and not turn.calls
        lines = turn.lines()
        for place, (name, arguments) in enumerate(turn.calls):
            if name not in functions:
                raise SnugpackError(f"message {number + 1} calls {name}, which is not among the row's tools.")
            if name not in read:
                read[name] = read_tool(functions[name], f"{seed} {uid} {name}")
            tool = read[name]
            answer = tool.answer(arguments)
            # Calls made together follow one another, so that two of the same function have different dialogues.
            before = lines[: len(lines) - len(turn.calls) + place]
            case = Case(
                uid=f"{uid}:{number}" + (f".{place}" if place else ""),
                where=where,
                documentation=tool.documentation,
                signature=tool.signature,
                dialogue=" ".join(said + before),
                answer=answer,
                forms={key: [value] for key, value in tool.signature.read(answer).items()},
                service=name,
            )
            cases.append(case)
        said += lines
    return cases, silent


def _turns(messages: Any) -> Iterator[_Turn]:
    messages = _parsed(messages, "messages")
    if isinstance(messages, dict):
        messages = messages.get("messages", messages.get("conversations"))
    if not isinstance(messages, list | tuple):
        raise SnugpackError('messages must be a list, as in [{"role": "user", "content": "Hello"}].')
    for number, message in enumerate(messages, 1):
        fields = {str(key).lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
        speaker = _SPEAKERS.get(str(fields.get("role") or fields.get("from")).strip().lower())
        if speaker is None:
            raise SnugpackError(f"message {number} needs a role, which is one of {', '.join(_SPEAKERS)}.")
        content = fields.get("content", fields.get("value"))
        calls = content if speaker == "CALL" else fields.get("tool_calls") or fields.get("function_call") or []
        calls = _parsed(calls, f"the call in message {number}")
        made = [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
        if content is None and not made and not fields.keys() & {"content", "value"}:
            raise SnugpackError(f"message {number} has neither content nor a tool call.")
        yield _Turn(speaker, "" if speaker == "CALL" else _content(content, speaker, number), made)


def _content(content: Any, speaker: str, number: int) -> str:
    if content is None or isinstance(content, str):
        return (content or "").strip()
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return " ".join(part["text"].strip() for part in content)
    if isinstance(content, list) and speaker != "TOOL":
        raise SnugpackError(f"message {number} has a part that is not text.")
    return json.dumps(content, ensure_ascii=False)


def _call(call: Any, number: int) -> tuple[str, dict[str, Any]]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        given = function.get("arguments", function.get("parameters"))
        if isinstance(arguments := _parsed(given or {}, f"the arguments in message {number}"), dict):
            return function["name"], arguments
    raise SnugpackError(f"the call in message {number} needs a name, and an object as its arguments.")


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SnugpackError(f"{what} must be JSON ({error}).") from None
