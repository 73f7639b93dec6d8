"""Read the calls in a model's answer. How its template writes one is found by trial, and not by the template's name."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from snugpack.data.chat.template import ANSWER, ANSWERED, ASKED, QUESTION, Renderer
from snugpack.data.examples import Message
from snugpack.errors import SnugpackError
from snugpack.gist.data.schemas import Json
from snugpack.gist.data.signature import Argument, Signature
from snugpack.gist.data.validation import errors

_NAME, _KEYS, _ID = "Zq7name", ("Zq7keya", "Zq7keyb"), "abc123xy"
_TEXTS, _NUMBERS = ("Zq7texta", "Zq7textb"), (70707, 80808)
_LONGEST_MARK = 16  # characters


class ToolCall(NamedTuple):
    name: str
    arguments: Json


def calling_turn(calls: list[ToolCall]) -> Message:
    made = [
        {"id": f"{_ID}{number % 10}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for number, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


@dataclass(frozen=True)
class _Frame:
    """What stands between a key and a value of one kind, between that and the next key, and after the last."""

    before: str
    between: str
    last: str


class CallSyntax:
    """Arguments are a JSON object after the name, or else keys and values with the template's own text around them."""

    def __init__(self, render: Renderer) -> None:
        self._render = render
        with suppress(ValueError, IndexError):
            self._learn()
            if self._reads_its_own():
                return
        raise SnugpackError("Its chat template writes calls in a form that snugpack cannot read.")

    def begins_call(self, answer: str) -> bool:
        return self._mark in answer

    def read(self, answer: str, signatures: Mapping[str, Signature]) -> list[ToolCall] | None:
        """Return ``None`` if there is a call that cannot be read, is of no tool among these, or breaks its schema."""
        if not self.begins_call(answer):
            return []
        names = "|".join(map(re.escape, sorted(signatures, key=len, reverse=True)))
        opening, calls = re.compile(rf"{self._lead}({names}|[\w.-]+){self._stem}"), []
        place = 0
        while found := opening.search(answer, max(place, answer.index(self._mark) - _LONGEST_MARK, 0)):
            signature = signatures.get(found[1])
            if signature is None:
                return None
            try:
                arguments, place = self._arguments(answer, found, signature)
            except (ValueError, SyntaxError, RecursionError):
                return None
            if not _fits(arguments, signature):
                return None
            calls.append(ToolCall(signature.name, arguments))
        own = "".join(self._written([call]) for call in calls)  # with more marks than those, one was passed over
        return calls if calls and answer.count(self._mark) <= own.count(self._mark) else None

    def _arguments(self, answer: str, found: re.Match[str], signature: Signature) -> tuple[Any, int]:
        if self._frames is None:
            value, place = json.JSONDecoder().raw_decode(answer, found.end())
            if not answer[place:].lstrip().startswith(self._closing):
                raise ValueError("a call has no end")
            return value, place
        text, other = self._frames
        key = rf"([\w.-]+)({re.escape(text.before)}|{re.escape(other.before)})"
        arguments: Json = {}
        pair, place = re.compile(re.escape(self._opening) + key).match(answer, found.end(1)), found.end()
        while pair:
            argument = signature.arguments.get(pair[1])
            is_text = pair[2] == text.before and (text != other or argument is None or "string" in argument.types)
            frame = text if is_text else other
            end = re.compile(rf"{re.escape(frame.between)}{key}|{re.escape(frame.last)}").search(answer, pair.end())
            if end is None:
                raise ValueError("a value has no end")
            written = answer[pair.end() : end.start()]
            arguments[pair[1]] = written if is_text else _value_of(written, argument)
            pair, place = end if end[1] else None, end.end()
        return arguments, place

    def _learn(self) -> None:
        texts = ToolCall(_NAME, dict(zip(_KEYS, _TEXTS, strict=True)))
        one, plain = self._written([texts]), self._after_question(ANSWERED)
        head, rest = one[: one.index(_KEYS[0])].rsplit(_NAME, 1)
        same = len(commonprefix([head, plain.partition(ANSWER)[0]]))  # noqa: RUF071
        start = same - 1 if head[:same].endswith("<") else same
        marks = (word[:_LONGEST_MARK] for word in head[start:].replace(_NAME, " ").split())
        self._mark = next((mark for mark in marks if mark not in plain), head[-_LONGEST_MARK:])
        leads, two = [head], self._written([texts, texts])
        with suppress(IndexError):  # some templates take one call at most
            leads.append(two.split(_TEXTS[1])[1].split(_KEYS[0])[0].rsplit(_NAME, 1)[-2])
        self._lead = _loose(commonprefix([lead[::-1] for lead in leads])[:8][::-1].lstrip())  # noqa: RUF071
        as_json = re.search(r'\{\s*"\Z', rest)
        if as_json:
            ends = [text.partition(_TEXTS[1])[2].partition("}")[2].lstrip() for text in (one, two or one)]
            self._closing = commonprefix(ends)[:1]  # noqa: RUF071
            self._stem, self._frames = _loose(rest[: as_json.start()]).replace(f"{_ID}0", r"\w+") + r"\s*(?=\{)", None
            return
        bare = self._written([ToolCall(_NAME, {})]).rpartition(_NAME)[2]
        self._opening, self._stem = rest, re.escape(commonprefix([rest, bare]))  # noqa: RUF071
        self._frames = self._frame(_TEXTS), self._frame(_NUMBERS)

    def _frame(self, values: tuple[Any, Any]) -> _Frame:
        call = ToolCall(_NAME, dict(zip(_KEYS, values, strict=True)))
        one, (first, second) = self._written([call]), map(str, values)
        ends = [one.split(second)[1], *self._written([call, call]).split(second)[1:2]]
        last = commonprefix(ends)[:_LONGEST_MARK].rstrip()  # noqa: RUF071
        return _Frame(one.split(_KEYS[0])[1].split(first)[0], one.split(first)[1].split(_KEYS[1])[0], last)

    def _reads_its_own(self) -> bool:
        kinds = {"text": "string", "count": "integer", "flag": "boolean"}
        signatures = {"a.f": Signature("a.f", {key: Argument(key, [kind]) for key, kind in kinds.items()})}
        calls = [ToolCall("a.f", {"count": 3, "flag": True, "text": "7, or 8"}), ToolCall("a.f", {})]
        if self.begins_call(self._after_question(ANSWERED)):
            return False
        return all(self.read(self._written([call]), signatures) == [call] for call in calls)

    def _written(self, calls: list[ToolCall]) -> str:
        return self._after_question(calling_turn(calls))

    def _after_question(self, turn: Message) -> str:
        return self._render.attempt([ASKED, turn]).rpartition(QUESTION)[2]


def _fits(arguments: Any, signature: Signature) -> bool:
    is_known = isinstance(arguments, dict) and arguments.keys() <= signature.arguments.keys()
    return is_known and not any(errors(arguments, signature.rules))


def _value_of(written: str, argument: Argument | None) -> Any:
    """Templates write what is no text as JSON, or as Python does."""
    with suppress(ValueError):
        return json.loads(written)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(written)
    if argument is not None and not argument.types:
        return written
    raise ValueError(written)


def _loose(text: str) -> str:
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))
