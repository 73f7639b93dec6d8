"""A preference row into its chosen and its rejected example, which are scored from where they differ."""

import os
import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from snugpack.data.answers import (
    as_reply,
    needs_chat,
    own_reasoning,
    plain_prompt,
    prompt_column,
    read_prompt,
    read_turns,
    unquoted,
    wants_chat,
    with_prompt,
)
from snugpack.data.chat.messages import read_messages
from snugpack.data.examples import Chat, Example, Message, Plain
from snugpack.data.fields import Fields
from snugpack.data.files.row import Row
from snugpack.data.side_texts import CONTEXT, SYSTEM, has_side_texts, plain_answer, take_texts
from snugpack.settings.data import Data

_SIDES = ("chosen_", "rejected_")  # ms-swift's rejected side may have pictures and tools of its own
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")  # of a transcript in Anthropic's HH data
_NO_PROMPT = "there is no prompt, and the two sides have no start in common. Name its column with data.columns.prompt."


def read_pair(fields: Fields, column: dict[str, str], answers: list[Any], data: Data) -> tuple[Example, ...]:
    row, name = fields.row, column.get("messages", column.get("prompt"))
    name = name and prompt_column(fields, name, data)
    listed = name is not None and name in ("messages", column.get("messages"))
    asked, answers = fields.values.get(name or "", ""), [unquoted(answer, data) for answer in answers]
    if listed or not isinstance(asked, str):
        answers = [as_reply(answer, data) for answer in answers]
    if any(isinstance(answer, list) and answer and isinstance(answer[0], str) for answer in answers):
        row.doubt("an answer is a list of strings, which may be JSON or the turns of a dialogue")
    textual = not listed and not needs_chat(fields, asked, *answers)
    if textual and name and _repeat(asked := fields.need(name), answers):
        answers = [answer.removeprefix(asked) for answer in answers]
    are_whole_texts = name is None and not any(map(_transcript, answers))  # in which nobody asks anything
    if textual and (are_whole_texts or not wants_chat(fields, name, data)):
        texts = [row.as_text(answer) for answer in answers]
        start = _common_start(row, *texts) if name is None else ""
        opening = start if name is None else plain_prompt(fields, name)
        if name is None and has_side_texts(fields):
            opening = "\n\n".join([*take_texts(fields, (*SYSTEM, *CONTEXT), [start]), start])
        return tuple(
            Plain(opening, plain_answer(fields, text[len(start) :], own_reasoning(side)))
            for text, side in zip(texts, _SIDES, strict=True)
        )
    if name is None:
        answers = [_transcript(answer) or answer for answer in answers]
    replies = [read_turns(row, answer, "assistant", "an answer") for answer in answers]
    prompt = _conversation(fields, name, replies) if name and listed else read_prompt(fields, name) if name else []
    whole = [reply for reply in replies if any(message["role"] == "user" for message in reply)]
    if not prompt and not whole:
        row.fail("there is no prompt. Name its column with data.columns.prompt.")
    if len(whole) == 1 and (not prompt or whole[0][0]["role"] in ("system", "user")):
        replies = [reply if reply is whole[0] else _in_place_of_answer(whole[0], reply) for reply in replies]
    sides = zip(replies, _SIDES, strict=True)
    return _from_difference(*(with_prompt(fields, name or "", prompt, reply, data, side) for reply, side in sides))


def without_common_end(chosen: Chat, rejected: Chat) -> tuple[Chat, Chat]:
    """The pair without the turns that are the same after their last difference."""
    end = _common(chosen.messages[: chosen.context : -1], rejected.messages[: rejected.context : -1])
    first, second = (replace(chat, messages=chat.messages[: len(chat.messages) - end]) for chat in (chosen, rejected))
    return first, second


def _repeat(prompt: Any, answers: list[Any]) -> bool:
    """Two answers may well begin with a prompt of one word by chance."""
    phrase = isinstance(prompt, str) and " " in prompt.strip()
    return phrase and all(isinstance(answer, str) and answer.startswith(prompt) for answer in answers)


def _conversation(fields: Fields, column: str, replies: list[list[Message]]) -> list[Message]:
    """A column of messages often ends with the chosen answer, which is then no part of the prompt."""
    messages = read_messages(fields.row, fields.need(column), column)
    for reply in replies:
        if messages[-len(reply) :] == reply:
            return messages[: -len(reply)]
    if messages and messages[-1]["role"] == "assistant" and all(reply[0]["role"] == "assistant" for reply in replies):
        fields.row.fail(f"{column} ends with an answer that is neither the chosen nor the rejected one. Remove it.")
    return messages


def _in_place_of_answer(chat: list[Message], reply: list[Message]) -> list[Message]:
    """An answer with tool results of its own stands for all that follows the user's last message."""
    askers = ("user",) if any(message["role"] == "tool" for message in reply) else ("user", "tool")
    return chat[: 1 + max(n for n, message in enumerate(chat) if message["role"] in askers)] + reply


def _from_difference(chosen: Chat, rejected: Chat) -> tuple[Chat, ...]:
    same = _common(chosen.messages, rejected.messages) - (chosen.messages == rejected.messages)
    return tuple(replace(chat, context=max(chat.context, same)) for chat in (chosen, rejected))


def _common(first: list[Message], second: list[Message]) -> int:
    return sum(takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))


def _common_start(row: Row, chosen: str, rejected: str) -> str:
    """The prompt of two texts. It ends with a speaker's name, or else before a space, so that no word is cut."""
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if not start.strip():
        row.fail(_NO_PROMPT)
    if _SPEAKER.match(start) and (turns := list(_SPEAKER.finditer(start))):
        return start[: turns[-1].end()]
    return start[: max(start.rfind(" "), start.rfind("\n"), 0)].rstrip() or start


def _transcript(text: Any) -> list[Message]:
    if not isinstance(text, str) or not _SPEAKER.match(text):
        return []
    pieces = _SPEAKER.split(text)
    return [{"role": role, "content": said.strip()} for role, said in zip(pieces[1::2], pieces[2::2], strict=True)]
