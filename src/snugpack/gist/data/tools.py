"""OpenAI-style tool definitions into documentation with shuffled ids."""

import json
import random
from dataclasses import dataclass
from typing import Any

from snugpack.errors import SnugpackError, nearest
from snugpack.gist.data.documentation import Documentation, Slot, write_answer
from snugpack.gist.data.signature import TYPES, Argument, Signature, same

MOST_ARGUMENTS = 1024
MOST_VALUES = 4096
MOST_NODES = 100_000  # of one definition, with its references written out
DEEPEST = 64

Json = dict[str, Any]

_SHAPE = ("items", "prefixItems", "properties", "additionalProperties", "required", "anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class Tool:
    documentation: Documentation
    signature: Signature

    def answer(self, arguments: Json) -> str:
        """A call's arguments as the model should write them."""
        slots = {argument.name: slot for slot, argument in self.signature.arguments.items()}
        written = {}
        for name, value in arguments.items():
            if name not in slots:
                raise SnugpackError(f"{self.signature.name} has no argument {name!r}.{nearest(name, slots)}")
            argument = self.signature.arguments[slots[name]]
            ids = [key for key, allowed in argument.values.items() if same(allowed, value)]
            if value is None and not ids and not argument.required and "null" not in argument.types:
                continue  # how many clients leave out an optional argument
            if argument.values and not ids:
                raise SnugpackError(f"{value!r} is not an allowed value of {name} in {self.signature.name}.")
            written[slots[name]] = ids[0] if ids else value
        return write_answer(written)


def definitions(tools: Any) -> dict[str, Json]:
    """Functions by name, from a list of tools, one tool, or a request that holds ``tools``."""
    if isinstance(tools, dict):
        tools = tools.get("tools", tools.get("functions", [tools]))
    if not isinstance(tools, list):
        raise SnugpackError("tools must be a list of definitions, each with a name, a description and parameters.")
    found = {}
    for number, tool in enumerate(tools, 1):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise SnugpackError(f"tool {number} is not a function with a name.")
        if function["name"] in found:
            raise SnugpackError(f"two tools are named {function['name']}.")
        found[function["name"]] = function
    return found


def read_tool(function: Json, key: str) -> Tool:
    """Give the function's arguments and values ids, in an order drawn from ``key``."""
    name, rng = function["name"], random.Random(key)
    try:
        properties, required = _parameters(function)
        slots, arguments = [], {}
        for n, argument in enumerate(rng.sample(sorted(properties), len(properties))):
            description, types, allowed = _argument(argument, properties[argument])
            values = {f"s{n}.{m}": value for m, value in enumerate(rng.sample(allowed, len(allowed)))}
            slots.append(Slot(f"s{n}", description, tuple((k, _shown(value)) for k, value in values.items())))
            arguments[f"s{n}"] = Argument(argument, types, values, argument in required)
        return Tool(Documentation(_described(function, name), tuple(slots)), Signature(name, arguments))
    except SnugpackError as error:
        raise SnugpackError(f"the tool {name} cannot be expressed: {error}") from None


def _parameters(function: Json) -> tuple[Json, list[str]]:
    known = ("parameters", "input_schema", "inputSchema")
    root: Any = next((function[key] for key in known if function.get(key) is not None), {})
    stray = [key for key, value in function.items() if value and nearest(key.lower(), ["parameters", "properties"])]
    if stray and not root:
        raise SnugpackError(f'it has "{stray[0]}" where "parameters" belongs.')
    schema = _expanded(root, root, 0, [MOST_NODES])
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise SnugpackError('its parameters must be a JSON Schema of "type": "object".')
    for key in "anyOf", "oneOf", "allOf", "if", "patternProperties", "dependentSchemas":
        if key in schema:
            raise SnugpackError(f'its parameters use "{key}", but each argument needs a fixed name under "properties".')
    properties, required = schema.get("properties") or {}, schema.get("required") or []
    unnamed = not properties and any(isinstance(v, dict) and v for v in schema.values())
    if unnamed or not isinstance(properties, dict) or not isinstance(required, list):
        raise SnugpackError('its parameters must name each argument in "properties", with a list as "required".')
    if len(properties) > MOST_ARGUMENTS:
        raise SnugpackError(f"it has {len(properties):,} arguments, over the limit of {MOST_ARGUMENTS:,}.")
    return properties, required


def _expanded(node: Any, root: Any, depth: int, allowance: list[int]) -> Any:
    """The schema with local references written out."""
    allowance[0] -= 1
    if depth > DEEPEST or allowance[0] < 0:
        raise SnugpackError(f"it refers to itself, or is over {DEEPEST} levels deep or {MOST_NODES:,} entries long.")
    if isinstance(node, list):
        return [_expanded(item, root, depth + 1, allowance) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(reference := node.get("$ref"), str):
        start, *keys = reference.split("/")
        target = root if start == "#" else None
        for key in keys:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise SnugpackError(f"{reference} does not point into its own parameters. Write that schema out.")
        return _expanded(target | {k: v for k, v in node.items() if k != "$ref"}, root, depth + 1, allowance)
    unused = ("$defs", "definitions") if node is root else ()
    return {key: _expanded(value, root, depth + 1, allowance) for key, value in node.items() if key not in unused}


def _argument(name: str, schema: Any) -> tuple[str, list[str], list[Any]]:
    """An argument's description, types and allowed values."""
    if isinstance(schema, dict) and isinstance(only := schema.get("allOf"), list) and len(only) == 1:
        schema = _schema(name, only[0]) | {key: value for key, value in schema.items() if key != "allOf"}
    schema = _schema(name, schema)
    choices = schema.get("anyOf", schema.get("oneOf", [{}]))
    if not isinstance(choices, list) or not choices:
        raise SnugpackError(f"the choices of {name} must be a list of schemas.")
    branches = [schema | _schema(name, choice) for choice in choices]
    types = [_types(name, branch) for branch in branches]
    kinds = list(dict.fromkeys(kind for some in types for kind in some)) if all(types) else []
    listed = [_allowed(name, branch, some) for branch, some in zip(branches, types, strict=True)]
    description = _described(schema, name)
    if all(listed):
        values = list({json.dumps(value): value for some in listed for value in some}.values())
        if len(values) > MOST_VALUES:
            raise SnugpackError(f"{name} has {len(values):,} values, over the limit of {MOST_VALUES:,}.")
        return description, kinds, values
    # What is not enumerated is written as JSON, so the model has to be told its type and its inner layout.
    notes = [" or ".join(kinds)] if kinds and kinds != ["string"] else []
    if any(b.keys() & {"items", "prefixItems", "properties", "allOf", "enum", "const"} for b in branches):
        notes.append(json.dumps({key: schema[key] for key in _SHAPE if key in schema}, ensure_ascii=False))
    return f"{description} ({' '.join(notes)})" if notes else description, kinds, []


def _schema(name: str, schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise SnugpackError(f'{name} must be described by a schema, such as {{"type": "string"}}.')
    return schema


def _types(name: str, schema: Json) -> list[str]:
    given = schema.get("type", [])
    types = [str(kind).lower() for kind in (given if isinstance(given, list) else [given])]
    if unknown := [kind for kind in types if kind not in TYPES]:
        raise SnugpackError(f"{name} has the type {unknown[0]!r}, which is not one of {', '.join(TYPES)}.")
    return types


def _allowed(name: str, schema: Json, types: list[str]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    if "enum" in schema:
        if not isinstance(schema["enum"], list) or not schema["enum"]:
            raise SnugpackError(f'the "enum" of {name} must be a list of one value or more.')
        return schema["enum"]
    finite: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return [value for kind in types for value in finite[kind]] if set(types) <= finite.keys() else []


def _described(entry: Json, name: str) -> str:
    description = entry.get("description") or ""
    if not isinstance(description, str):
        raise SnugpackError(f"the description of {name} must be text.")
    return description.strip() or name


def _shown(value: Any) -> str:
    """Booleans read True and False, as in SGD."""
    return str(value) if isinstance(value, str | bool) else json.dumps(value, ensure_ascii=False)
