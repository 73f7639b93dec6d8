"""A value against the ``rules`` of a schema: whether it keeps them, and the order in which its keys are trained."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators

from snugpack.gist.data.schemas import CHOICES, Json, subschemas


def errors(value: Any, rules: Json) -> Iterator[ValidationError]:
    with suppress(re.error):  # in patternProperties, which then holds a call to nothing
        yield from _Validator(rules, format_checker=_FORMATS).iter_errors(value)


def unreadable_patterns(rules: Json) -> list[str]:
    return [one["pattern"] for one in subschemas(rules) if "pattern" in one and not _compiled(one["pattern"])]


def in_order(value: Any, rules: Any, definitions: Json) -> Any:
    """With the keys of its objects in the schema's order, so that a model learns one order."""
    if not isinstance(rules, dict) or not isinstance(value, dict | list):
        return value
    branches = list(rules.get("allOf", ()))
    if "$ref" in rules:
        branches.append(definitions.get(rules["$ref"].rpartition("/")[2]))
    for key in CHOICES:
        choices = [one for one in rules.get(key, ()) if isinstance(one, dict)]
        branches += [one for one in choices if not any(errors(value, one | {"$defs": definitions}))][:1]
    for branch in reversed(branches):
        value = in_order(value, branch, definitions)
    if isinstance(value, list):
        first = dict(enumerate(rules.get("prefixItems", ())))
        return [in_order(item, first.get(n, rules.get("items")), definitions) for n, item in enumerate(value)]
    named, other = rules.get("properties", {}), rules.get("additionalProperties")
    return {key: in_order(value[key], named.get(key, other), definitions) for key in named | value if key in value}


def _compiled(pattern: str) -> Any:
    """Schemas have JavaScript's patterns, whose named groups and Unicode properties ``re`` does not read."""
    with suppress(regex.error):
        return regex.compile(pattern)
    return None


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and (compiled := _compiled(pattern)) and not compiled.search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[ValidationError]:
    """In decimal, as both were written: in binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and step:
        finite = all(isinstance(number, int) or math.isfinite(number) for number in (value, step))
        if not finite or Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")


def _is_moment(value: Any) -> bool:
    """jsonschema needs an extra for this. A time without its zone passes, since requests seldom name one."""
    return not isinstance(value, str) or (len(value) > len("2019-03-01") and bool(datetime.fromisoformat(value)))


_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # those that jsonschema checks without extras
_FORMATS.checks("date-time", raises=ValueError)(_is_moment)
_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of})
