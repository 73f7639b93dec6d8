"""From the ids that the model writes back to a function's own names, values and types."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL, STRING

NO_PREFERENCE = "dontcare"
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

    def restore(self, written: Any) -> Any:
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

    def read(self, text: str) -> dict[str, Any]:
        """The arguments that ``text`` gives, under their real names."""
        written = parse(text)
        if not isinstance(written, dict):
            raise Malformed("it is not a JSON object")
        if unknown := [slot for slot in written if slot not in self.arguments]:
            raise Malformed(f"{unknown[0]!r} is not the id of an argument")
        return {self.arguments[slot].name: self.arguments[slot].restore(value) for slot, value in written.items()}


def read_calls(text: str, signatures: Sequence[Signature], *, named: bool) -> list[tuple[Signature, dict[str, Any]]]:
    """With names, an answer has a line for each call. Without, it is the arguments of the one tool on offer."""
    if not named:
        return [(signatures[0], signatures[0].read(text))]
    if text.strip() == NO_CALL:
        return []
    calls, by_name = [], {signature.name: signature for signature in signatures}
    for line in text.strip().split("\n"):
        if not (name := _NAME.match(line)) or parse(name[1]) not in by_name:
            raise Malformed("it does not name a tool that is on offer")
        signature = by_name[parse(name[1])]
        calls.append((signature, signature.read(line[name.end() :])))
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise Malformed("it gives a key twice")
    return content


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
