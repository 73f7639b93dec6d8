"""One function's documentation as the model reads it, and the two ways in which a record spells it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from snugpack.errors import SnugpackError

_STRING = r'"(?:[^"\\]|\\.)*"'
_LINE = re.compile(rf'((?:[^"\\]|\\.)*) ((?:{_STRING}: {_STRING}, )*{_STRING}: {_STRING})')
_CUE = " Today is 2019-03-01. The call:"


@dataclass(frozen=True)
class Slot:
    """An argument. ``values`` pairs the id of each allowed value with its text."""

    id: str
    description: str
    values: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Piece:
    """Text, and the gist that may follow it."""

    text: str
    gist: Literal["slot", "value"] | None = None
    slot: str | None = None


@dataclass(frozen=True)
class Documentation:
    description: str
    slots: tuple[Slot, ...]

    def pieces(self) -> Iterator[Piece]:
        """The text, cut at each gist. With ``<S>`` and ``<V>`` for the gists::

            Book a table. "s1": "Time"<S>, "s3": "Seats { s3.0: 4<V>, s3.1: 1<V> }"<S>

        All text is escaped as JSON, so no description can end its own string or open another slot.
        """
        yield Piece(_escaped(self.description) + ("" if self.description.endswith((".", "!", "?")) else "."))
        for number, slot in enumerate(self.slots):
            text = f'{"," if number else ""} {json.dumps(slot.id)}: "{_escaped(slot.description)}'
            for place, (name, value) in enumerate(slot.values):
                listed = value if name == value else f"{name}: {value}"
                yield Piece(f", {_escaped(listed)}" if place else f"{text} {{ {_escaped(listed)}", "value", slot.id)
            yield Piece(' }"' if slot.values else f'{text}"', "slot", slot.id)

    def as_line(self) -> str:
        return "".join(piece.text for piece in self.pieces())

    def as_json(self, service: str) -> str:
        slots = {
            slot.id: {"description": slot.description}
            | ({"categorical_values": dict(slot.values)} if slot.values else {})
            for slot in self.slots
        }
        content = {"slot_values": slots, "intents": {"i0": self.description}, "description": service}
        return json.dumps(content, ensure_ascii=False)


def read_instruction(instruction: str) -> Documentation:
    """Undo ``as_json`` or ``as_line``."""
    try:
        if instruction.lstrip().startswith("{"):
            return _from_json(json.loads(instruction))
        return _from_line(instruction.strip())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SnugpackError(
            'the instruction is neither JSON with "slot_values" and "intents", nor a line such as '
            '`Book a table. "s1": "Time", "s3": "Seats { s3.0: 4, s3.1: 1 }"`. See docs/gist.md.'
        ) from None


def write_answer(arguments: Mapping[str, Any]) -> str:
    """The arguments as the model writes them. Keys are ASCII, which the window relies on."""
    pairs = ",".join(f" {json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"{{{pairs} }}"


def with_cue(dialogue: str) -> str:
    return f'"{dialogue}"{_CUE}'


def cue_of(text: str) -> str | None:
    """What follows a quoted dialogue, however the converter worded it."""
    return text.rpartition('"')[2] if text.startswith('"') else None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _from_json(content: dict[str, Any]) -> Documentation:
    slots = []
    for name, entry in content["slot_values"].items():
        entry = {"description": entry} if isinstance(entry, str) else entry
        values = entry.get("categorical_values") or {}
        pairs = values.items() if isinstance(values, dict) else zip(values, values, strict=True)
        slots.append(Slot(name, entry["description"].strip(), tuple((str(k), str(v)) for k, v in pairs)))
    return Documentation(" ".join(content["intents"].values()).strip(), tuple(slots))


def _from_line(line: str) -> Documentation:
    match = _LINE.fullmatch(line)
    if not match:
        raise ValueError(line)
    slots = []
    for name, text in json.loads(f"{{{match[2]}}}").items():
        description, brace, listed = text.partition(" { ")
        if not brace or not listed.endswith(" }"):
            slots.append(Slot(name, text))
            continue
        parts = re.split(rf"(?:^|, )({re.escape(name)}\.\d+): ", listed[:-2])
        names, values = (parts[1::2], parts[2::2]) if len(parts) > 1 else (parts[0].split(", "),) * 2
        slots.append(Slot(name, description, tuple(zip(names, values, strict=True))))
    return Documentation(json.loads(f'"{match[1]}"'), tuple(slots))
