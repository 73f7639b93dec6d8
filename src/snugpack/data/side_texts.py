"""Columns that complete a sample in any layout: a system message, what the question is about, and reasoning."""

from collections.abc import Sequence
from typing import Any

from snugpack.data.chat.messages import read_messages
from snugpack.data.chat.omissions import holds, with_text
from snugpack.data.chat.reasoning import ReasoningBlock
from snugpack.data.examples import Message
from snugpack.data.fields import EMPTY, Fields

SYSTEM = (
    "system",
    *(f"system{gap}{word}" for word in ("prompt", "message", "instruction") for gap in ("_", " ", "", "-")),
    "instructions",
)
INPUT, CONTEXT = ("input",), ("context", "contexts", "passage")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "rationale", "cot", "complex_cot")
SIDE_TEXTS = frozenset((*SYSTEM, *INPUT, *CONTEXT, *REASONING))
_BLOCK = ReasoningBlock()


def has_side_texts(fields: Fields) -> bool:
    return not SIDE_TEXTS.isdisjoint(fields.left)


def take_texts(fields: Fields, names: Sequence[str], beside: Sequence[str] = ()) -> list[str]:
    """Take these columns, and return each text once, unless it is a part of one that stands ``beside`` it."""
    texts: list[str] = []
    for name in (name for name in names if name in fields.left and fields.peek(name) not in EMPTY):
        value = fields.take(name)
        is_listed = name not in INPUT and isinstance(value, list) and all(isinstance(item, str) for item in value)
        for text in map(fields.row.as_text, value if is_listed else [_system_text(fields, value, name)]):
            if text.strip() and not any(_repeats(other, text) for other in (*beside, *texts)):
                texts.append(text)
    return texts


def plain_answer(fields: Fields, answer: str, names: Sequence[str] = REASONING) -> str:
    """Return the answer after the row's reasoning, which is marked as most chat templates mark it."""
    reasoning = take_texts(fields, names, [answer]) if answer.strip() else []
    return _BLOCK.opener + "\n\n".join(reasoning) + _BLOCK.closer + answer.lstrip() if reasoning else answer


def with_side_texts(fields: Fields, messages: list[Message], reasoning: Sequence[str] = REASONING) -> list[Message]:
    """Passages follow the user's first message, and reasoning belongs to the last answer."""
    if not messages or (not has_side_texts(fields) and fields.left.keys().isdisjoint(reasoning)):
        return messages
    messages = list(messages)
    roles, said = [message["role"] for message in messages], list(map(_text_of, messages))
    if roles[-1] == "assistant":
        own = messages[-1].get("reasoning_content", "")
        thoughts = take_texts(fields, reasoning, [own, said[-1]])
        if thoughts:
            messages[-1] = {**messages[-1], "reasoning_content": "\n\n".join(filter(None, [own, *thoughts]))}
    if "user" in roles:
        asked = [text for text, role in zip(said, roles, strict=True) if role != "assistant"]
        first, passages = roles.index("user"), take_texts(fields, (*INPUT, *CONTEXT), asked)
        if passages:
            messages[first] = with_text(messages[first], "\n\n".join(["", *passages] if said[first] else passages))
    has_own = roles[0] == "system"
    opening = take_texts(fields, SYSTEM, said[:1] if has_own else ())
    if opening and has_own:
        messages[0] = with_text(messages[0], "\n\n".join(["", *opening]))
    elif opening:
        messages.insert(0, {"role": "system", "content": "\n\n".join(opening)})
    return messages


def _repeats(other: str, text: str) -> bool:
    """A short text may stand in another by chance."""
    is_paragraph = f"\n\n{text.strip()}\n\n" in f"\n\n{other.strip()}\n\n"
    return is_paragraph or (len(text.split()) > 3 and holds(other, text))


def _system_text(fields: Fields, value: Any, name: str) -> Any:
    """APIs give a system message as parts."""
    if name not in SYSTEM or isinstance(value, str):
        return value
    content = value["parts"] if isinstance(value, dict) and "parts" in value else value
    return _text_of(read_messages(fields.row, {"role": "system", "content": content}, name)[0])


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
