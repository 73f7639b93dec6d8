"""From the ids that the model writes back to a function's own names, values and types."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL, STRING, with_space, write_answer

NO_PREFERENCE = "dontcare"
UNSAID = "none"  # with names, in place of a value that the dialogue does not give. The text "none" is " none"
_NAME = re.compile(rf"\s*({STRING}):")

TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class Malformed(SnugpackError):
    """The model's output is not a call of this function."""


@dataclass(frozen=True)
class Argument:
    name: str
    types: list[str] = field(default_factory=list)  # any, if empty
    values: dict[str, Any] = field(default_factory=dict)  # by id
    required: bool = False

    def spaced(self, value: Any) -> Any:
        """As it is written with names. A listed value needs no space, unless it could be misread without one."""
        is_listed = self.values and isinstance(value, str) and value != UNSAID and not value.startswith(" ")
        return value if is_listed else _with_texts(value, with_space)

    def restore(self, written: Any, *, named: bool = False) -> Any:
        if named:
            try:
                written = _with_texts(written, lambda text: text.removeprefix(" "))
            except RecursionError:
                raise Malformed(f"{self.name} is nested too deeply") from None
        if written == NO_PREFERENCE and NO_PREFERENCE not in self.values:
            return written
        if self.values:
            if isinstance(written, str) and written in self.values:
                return self.values[written]
            raise Malformed(f"{written!r} is not the id of a value of {self.name}")
        # A model that learned on SGD quotes everything, and one that learned on typed calls may quote too little.
        readings = [written]
        if isinstance(written, str):
            with suppress(Malformed):
                readings.append(parse(written))
        elif type(written) in (int, float):
            readings.append(json.dumps(written))
        readings += [int(r) for r in readings if isinstance(r, float) and r.is_integer()]
        for reading in readings:
            if not self.types or any(type(reading) in TYPES[name] for name in self.types):
                return reading
        raise Malformed(f"{written!r} is not of type {' or '.join(self.types)}, as {self.name} must be")


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: dict[str, Argument]  # by slot id
    rules: dict[str, Any] = field(default_factory=dict)  # the JSON Schema, if there is one, without its descriptions

    def rules_of(self, argument: Argument) -> dict[str, Any]:
        own = self.rules.get("properties", {}).get(argument.name)
        if not isinstance(own, dict):
            return {"type": argument.types} if argument.types else {}
        return own | {key: self.rules[key] for key in ("$defs",) if key in self.rules}

    def words(self) -> list[str]:
        """Return the names and the listed values, which a call has to spell."""
        return [self.name, *self.arguments, *(key for argument in self.arguments.values() for key in argument.values)]

    def write(self, values: dict[str, Any], *, named: bool) -> str:
        """With names, a call goes through every argument: a small model answers each more easily than it picks some."""
        if not named:
            return write_answer(values)
        every = {slot: one.spaced(values[slot]) if slot in values else UNSAID for slot, one in self.arguments.items()}
        return write_answer(every, self.name)

    def read(self, text: str, *, named: bool = False) -> dict[str, Any]:
        """The arguments that ``text`` gives, under their real names."""
        written = parse(text)
        if not isinstance(written, dict):
            raise Malformed("it is not a JSON object")
        unknown = [slot for slot in written if slot not in self.arguments]
        if unknown:
            raise Malformed(f"{unknown[0]!r} is not the id of an argument")
        return self.given(written, named=named)

    def given(self, written: dict[str, Any], *, named: bool) -> dict[str, Any]:
        """The values that were written by slot id, under their real names and without those that were not said."""
        said = ((self.arguments[slot], value) for slot, value in written.items() if not named or value != UNSAID)
        return {argument.name: argument.restore(value, named=named) for argument, value in said}


def read_calls(text: str, signatures: Sequence[Signature], *, named: bool) -> list[tuple[Signature, dict[str, Any]]]:
    """With names, an answer has a line for each call. Without, it is the arguments of the one tool on offer."""
    if not named:
        return [(signatures[0], signatures[0].read(text))]
    if text.strip() == NO_CALL:
        return []
    calls, by_name = [], {signature.name: signature for signature in signatures}
    for line in text.strip().split("\n"):
        name = _NAME.match(line)
        if not name or parse(name[1]) not in by_name:
            raise Malformed("it does not name a tool that is on offer")
        signature = by_name[parse(name[1])]
        calls.append((signature, signature.read(line[name.end() :], named=True)))
    return calls


def same(a: Any, b: Any) -> bool:
    """Equality as in JSON, where true is not 1."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)
    except Malformed:
        raise
    except (ValueError, RecursionError):
        raise Malformed("it is not valid JSON") from None


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Change each text that follows a key, at any depth."""
    if isinstance(value, dict):
        return {key: _with_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [item if isinstance(item, str) else _with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise Malformed("it gives a key twice")
    return content


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
