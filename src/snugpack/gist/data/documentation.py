"""One function's documentation as the model reads it, and the two ways in which a record spells it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

from snugpack.errors import SnugpackError

NO_CALL = "none"
STRING = r'"(?:[^"\\]|\\.)*"'
_LINE = re.compile(rf'((?:[^"\\]|\\.)*)(?: ((?:{STRING}: {STRING}, )*{STRING}: {STRING}))?')
_CUE = " Today is 2019-03-01. The call:"


@dataclass(frozen=True)
class Slot:
    """An argument. ``values`` pairs the id of each allowed value with its text.

    Where names are kept, the ids are the real name and values. A value's text is then its title, if it has one.
    """

    id: str
    description: str
    values: tuple[tuple[str, str], ...] = ()
    value_descriptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Name:
    """Characters of a piece that stay visible: always, or if they spell a value, while its ``slot`` is open."""

    start: int
    end: int
    slot: str | None = None


@dataclass(frozen=True)
class Piece:
    """Text, and the gist that may follow it."""

    text: str
    gist: Literal["slot", "value"] | None = None
    slot: str | None = None
    names: tuple[Name, ...] = ()

    def then(self, before: str, name: str = "", slot: str | None = None) -> "Piece":
        start = len(self.text) + len(before)
        names = (*self.names, Name(start, start + len(name), slot)) if name else self.names
        return replace(self, text=self.text + before + name, names=names)

    def named(self, name: str) -> "Piece":
        return self.then('"', json.dumps(name)[1:-1]).then('"')


@dataclass(frozen=True)
class Documentation:
    description: str
    slots: tuple[Slot, ...]
    name: str | None = None  # the tool's, if names are kept

    def pieces(self) -> Iterator[Piece]:
        """The text, cut at each gist. With ``<S>`` and ``<V>`` for the gists::

            Book a table. "s1": "Time"<S>, "s3": "Seats { s3.0: 4<V>, s3.1: 1<V> }"<S>

        All text is escaped as JSON, so no description can end its own string or open another slot.
        """
        if self.name is not None:
            yield from self._named_pieces(self.name)
            return
        yield Piece(_escaped(self.description) + ("" if self.description.endswith((".", "!", "?")) else "."))
        for number, slot in enumerate(self.slots):
            text = f'{"," if number else ""} {json.dumps(slot.id)}: "{_escaped(slot.description)}'
            for place, (name, value) in enumerate(slot.values):
                listed = value if name == value else f"{name}: {value}"
                yield Piece(f", {_escaped(listed)}" if place else f"{text} {{ {_escaped(listed)}", "value", slot.id)
            yield Piece(' }"' if slot.values else f'{text}"', "slot", slot.id)

    def _named_pieces(self, name: str) -> Iterator[Piece]:
        """A gist ends each description, as a full stop would. The name follows, so its kept tokens have read both::

        Book a table<S>: "book", When<S>: "time", Where<S> { "bar", "2" Terrace: Outside<V> }: "area"
        """
        yield Piece(_escaped(self.description), "slot")
        piece = Piece(": ").named(name)
        for slot in self.slots:
            yield replace(piece.then(f", {_escaped(slot.description)}".rstrip()), gist="slot", slot=slot.id)
            piece = Piece("")
            for place, (pair, description) in enumerate(zip_longest(slot.values, slot.value_descriptions)):
                value, title = map(_escaped, pair)
                piece = piece.then(', "' if place else ' { "', value, slot.id).then('"')
                piece = piece.then(" ", title, slot.id) if title else piece
                if description:
                    yield replace(piece.then(f": {_escaped(description)}"), gist="value", slot=slot.id)
                    piece = Piece("")
            piece = piece.then(" }: " if slot.values else ": ").named(slot.id)
        yield piece

    def without_descriptions(self) -> "Documentation":
        slots = tuple(replace(slot, description="", value_descriptions=()) for slot in self.slots)
        return replace(self, description="", slots=slots)

    def as_line(self) -> str:
        return "".join(piece.text for piece in self.pieces())

    def reconstruction(self) -> tuple[str, str]:
        """A cue, and the text that follows from it and the gists.

        With names, a tool's description asks for a call of that tool, whose values are its arguments' descriptions.
        Gists are so read at the very places where a real call needs them.
        """
        if self.name is None:
            return "", self.as_line()
        described = {slot.id: with_space(slot.description) for slot in self.slots}
        return f"{self.description}\n", write_answer(described, self.name)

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


def write_answer(arguments: Mapping[str, Any], name: str | None = None) -> str:
    """A call as the model writes it. Keys and the name are ASCII, which the window relies on."""
    pairs = ",".join(f" {json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"{{{pairs} }}" if name is None else f"{json.dumps(name)}: {{{pairs} }}"


def with_space(text: str) -> str:
    """With names, a text value begins with a space, so that it has the tokens that it had in the dialogue."""
    return f" {text}"


def write_calls(calls: Sequence[str]) -> str:
    return "\n".join(calls) or NO_CALL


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
    if not match or not (match[2] or line.endswith((".", "!", "?"))):
        raise ValueError(line)
    slots = []
    for name, text in json.loads(f"{{{match[2] or ''}}}").items():
        description, brace, listed = text.partition(" { ")
        if not brace or not listed.endswith(" }"):
            slots.append(Slot(name, text))
            continue
        parts = re.split(rf"(?:^|, )({re.escape(name)}\.\d+): ", listed[:-2])
        names, values = (parts[1::2], parts[2::2]) if len(parts) > 1 else (parts[0].split(", "),) * 2
        slots.append(Slot(name, description, tuple(zip(names, values, strict=True))))
    return Documentation(json.loads(f'"{match[1]}"'), tuple(slots))
