"""What a user has typed, into the value that a key takes. pydantic checks each against the key's type and range.

Text can often be read in several ways: ``off`` is a boolean or a word, and ``007`` a number or a name. The first
reading that the key takes wins.
"""

import enum
import math
import types
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from snugpack.errors import SnugpackError
from snugpack.settings.yaml_values import Quoted

Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]

NULLS = ("null", "~")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

_TYPE_WORDS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "keys",
}
_BOUND_WORDS = {
    "minimum": "{:,} or more",
    "exclusiveMinimum": "above {:,}",
    "maximum": "at most {:,}",
    "exclusiveMaximum": "below {:,}",
}
_OUT_OF_RANGE = {"greater_than", "greater_than_equal", "less_than", "less_than_equal"}


def checked(readings: list[Any], kind: Any, setting: str) -> Any:
    """Return the first of the readings that is of this type. ``setting`` is the KEY=VALUE that an error names."""
    for reading in readings:
        try:
            return _adapter(kind).validate_python(reading)
        except ValidationError as error:
            if any(one["type"] in _OUT_OF_RANGE for one in error.errors()):
                raise SnugpackError(f"{setting} must be {_range(kind)}") from None
    raise SnugpackError(f"{setting} is not valid: it takes {wanted(kind)}.")


def read_text(text: str, kind: Any, key: str) -> Any:
    readings = list(_readings(text, takes_text=str in alternatives(kind)))
    return checked([str(text), *readings] if isinstance(text, Quoted) else readings, kind, f"{key}={text}")


def untyped(value: Any) -> Any:
    """Where no type is declared, tell numbers, booleans and null by their spelling."""
    if isinstance(value, dict):
        return {key: untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if isinstance(value, Quoted):
        return str(value)
    number = as_number(value)
    if number is not None:
        return int(value) if value.removeprefix("-").isdecimal() else float(number)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


def as_number(text: str) -> int | float | None:
    """Return a finite number, which is an ``int`` if it is whole."""
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    if text.isdecimal():
        return int(text)  # a float would round a large seed
    return int(number) if number.is_integer() else number


def alternatives(kind: Any) -> dict[Any, Any]:
    """Return the members of a union by their plain class, as in ``{list: list[str], NoneType: NoneType}``."""
    members = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    return {get_origin(member) or member: member for member in members}


def with_literals(kind: Any) -> Any:
    """transformers declares a choice as an enum or any text. Return the type that takes only the enum's words."""
    enums = [member for member in alternatives(kind) if isinstance(member, enum.EnumMeta)]
    if not enums:
        return kind
    choices: Any = Literal[tuple(member.value for member in enums[0])]  # type: ignore[var-annotated]
    return choices | None if type(None) in alternatives(kind) else choices


def wanted(kind: Any) -> str:
    """Say what a key of this type takes."""
    schemas = _schemas(kind)
    choices = [str(choice) for schema in schemas for choice in schema.get("enum", [schema.get("const")]) if choice]
    if choices:
        return f"one of {', '.join(choices)}"
    return " or ".join(_TYPE_WORDS[schema["type"]] for schema in schemas if schema.get("type") in _TYPE_WORDS)


def _readings(text: str, *, takes_text: bool) -> Iterator[Any]:
    word = text.strip().lower()
    if word in NULLS or (word == "none" and not takes_text):
        yield None
    if word in BOOLEANS:
        yield BOOLEANS[word]
    if as_number(word) is not None:
        yield as_number(word)
    yield str(text)
    yield word


def _range(kind: Any) -> str:
    """Say a number's bounds, and then the key's own advice."""
    schema = _schemas(kind)[0]
    bounds = " and ".join(words.format(schema[name]) for name, words in _BOUND_WORDS.items() if name in schema)
    return f"{bounds}. {schema.get('description', '')}".strip()


def _schemas(kind: Any) -> list[dict[str, Any]]:
    schema = _adapter(kind).json_schema()
    return schema.get("anyOf", [schema])


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind, config=ConfigDict(strict=True))
