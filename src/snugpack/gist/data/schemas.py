"""A tool's JSON Schema: its references written out, its arguments gathered, and the rules that a call has to keep."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from snugpack.errors import SnugpackError, nearest
from snugpack.gist.data.signature import TYPES

MOST_ARGUMENTS = 1024
MOST_NODES = 100_000  # of one definition, with its references written out
DEEPEST = 64

Json = dict[str, Any]

CHOICES = ("anyOf", "oneOf")
_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else")
_SCHEMA_LISTS = (*CHOICES, "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = tuple(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))
_PLAIN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("pattern", "format", "$ref"), (str,)),
    **dict.fromkeys(("enum", "required"), (list,)),
    "uniqueItems": (bool,),
    "dependentRequired": (dict,),
}


def parameters(function: Json) -> Json:
    """The function's schema, with every argument under ``properties``. Only recursive references are left."""
    known = ("parameters", "input_schema", "inputSchema")
    root: Any = next((function[key] for key in known if function.get(key) is not None), {})
    stray = [key for key, value in function.items() if value and _holds_parameters(key.lower())]
    if stray and not root:
        raise SnugpackError(f'it has "{stray[0]}" where "parameters" belongs.')
    if all(function.get(key) is None for key in known) and function.get("type") not in (None, "function"):
        raise SnugpackError(f"it has the type {function['type']!r} and no schema, so its arguments are unknown.")
    expansion = _Expansion(root)
    schema = expansion.of(root, ())
    if not isinstance(schema, dict) or "object" not in type_names(schema.get("type", "object")):
        raise SnugpackError('its parameters must be a JSON Schema of "type": "object".')
    properties, required = _gathered(schema)
    open_ended = any(isinstance(value, dict) and value for value in schema.values()) or "oneOf" in schema
    if not properties and open_ended:
        raise SnugpackError('its parameters must name each argument in "properties", with a list as "required".')
    properties = properties | {name: {} for name in required if name not in properties}  # of any type
    if len(properties) > MOST_ARGUMENTS:
        raise SnugpackError(f"it has {len(properties):,} arguments, over the limit of {MOST_ARGUMENTS:,}.")
    return schema | {"properties": properties, "required": required} | expansion.definitions()


def type_names(given: Any) -> list[str]:
    """No name stands for any type."""
    names = [str(kind).lower() for kind in (given if isinstance(given, list) else [given])]
    return [] if "any" in names else names


def rules(schema: Any, unread: set[str]) -> Any:
    """What the schema asks of a value, in the words of draft 2020-12 and without any description.

    ``unread`` gets the keywords whose values make no sense.
    """
    if not isinstance(schema, dict):
        return schema is not False
    kept: Json = {}
    for key, value in _modern(schema).items():
        if key in _ONE_SCHEMA and isinstance(value, dict | bool):
            kept[key] = rules(value, unread)
        elif key in _SCHEMA_LISTS and isinstance(value, list) and value:
            kept[key] = [rules(item, unread) for item in value]
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            kept[key] = {name: rules(item, unread) for name, item in value.items()}
        elif key == "type" and set(names := type_names(value)) <= TYPES.keys():
            kept |= {key: names} if names else {}
        elif key == "const" or type(value) in _PLAIN.get(key, ()):
            kept[key] = value
        elif key in (*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_PLAIN, "type") and value is not None:
            unread.add(key)
    return kept


def subschemas(schema: Any, *, skip: tuple[str, ...] = ()) -> Iterator[Json]:
    """Of ``rules``: the schema and all that lie inside it, except under the keywords ``skip``."""
    if isinstance(schema, dict):
        yield schema
        for key in schema.keys() - set(skip):
            inner = schema[key].values() if key in _SCHEMA_MAPS else schema[key] if key in _SCHEMA_LISTS else ()
            for one in [schema[key]] if key in _ONE_SCHEMA else inner:
                yield from subschemas(one, skip=skip)


def _holds_parameters(key: str) -> bool:
    spelt = key.replace("_", "").replace("-", "") in ("inputschema", "schema", "argsschema", "arguments", "args")
    return spelt or bool(nearest(key, ["parameters", "properties"]))


def _modern(schema: Json) -> Json:
    """Earlier drafts have other words for tuples, for exclusive bounds and for what is required."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    return schema


def _with_null(schema: Json) -> Json:
    """OpenAPI and Gemini allow a null by ``nullable``."""
    if schema.get("nullable") is not True:
        return schema
    kinds, values = type_names(schema.get("type", [])), schema.get("enum")
    return (
        schema
        | ({"type": [*kinds, "null"]} if kinds and "null" not in kinds else {})
        | ({"enum": [*values, None]} if isinstance(values, list) and None not in values else {})
    )


def _gathered(schema: Json) -> tuple[Json, list[str]]:
    """The arguments that any alternative names, and those that all of them require."""
    properties, required = schema.get("properties") or {}, schema.get("required") or []
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise SnugpackError('its parameters must name each argument in "properties", with a list as "required".')
    for key in "allOf", *CHOICES:
        given = schema.get(key)
        branches = [_gathered(one) for one in given if isinstance(one, dict)] if isinstance(given, list) else []
        for name in dict.fromkeys(name for named, _ in branches for name in named if name not in properties):
            found = [named[name] for named, _ in branches if name in named]
            distinct = [one for place, one in enumerate(found) if one not in found[:place]]
            properties = properties | {name: found[0] if key == "allOf" or len(distinct) == 1 else {"anyOf": distinct}}
        agree = any if key == "allOf" else all
        wanted = (name for _, names in branches for name in names if agree(name in own for _, own in branches))
        required = [*required, *wanted]
    return properties, list(dict.fromkeys(name for name in required if isinstance(name, str)))


class _Expansion:
    """A reference that is met inside its own target stays, and points into new ``$defs``."""

    def __init__(self, root: Any) -> None:
        self._root, self._allowance = root, MOST_NODES
        self._recursive: list[str] = []

    def of(self, node: Any, inside: tuple[str, ...], depth: int = 0) -> Any:
        self._allowance -= 1
        if depth > DEEPEST or self._allowance < 0:
            raise SnugpackError(f"it is over {DEEPEST} levels deep or {MOST_NODES:,} entries long.")
        if isinstance(node, list):
            return [self.of(item, inside, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        if not isinstance(reference, str):
            unused = ("$defs", "definitions") if node is self._root else ()
            return _with_null(
                {key: self.of(value, inside, depth + 1) for key, value in node.items() if key not in unused}
            )
        beside = {key: value for key, value in node.items() if key not in ("$ref", "$defs", "definitions")}
        if reference not in (*inside, "#"):
            return self.of(self._target(reference) | beside, (*inside, reference), depth + 1)
        self._recursive += [reference] * (reference not in self._recursive)
        return self.of(beside, inside, depth) | {"$ref": f"#/$defs/{self._recursive.index(reference)}"}

    def definitions(self) -> Json:
        made: Json = {}
        for reference in self._recursive:  # which may grow meanwhile
            target = made[str(len(made))] = self.of(self._target(reference), tuple(self._recursive))
            if "$ref" in target:
                raise SnugpackError(f"{reference} refers to itself and to nothing else.")
        return {"$defs": made} if made else {}

    def _target(self, reference: str) -> Json:
        start, *keys = unquote(reference).split("/")
        if start != "#":
            raise SnugpackError(f"{reference} does not point into its own parameters. Write that schema out.")
        target = self._root
        for key in keys:
            entries = {str(n): item for n, item in enumerate(target)} if isinstance(target, list) else target
            target = entries.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(entries, dict) else None
        if not isinstance(target, dict):
            raise SnugpackError(f"it refers to {reference}, and has no schema there.")
        return target
