"""Definitions of tools, as OpenAI, Anthropic and MCP servers give them, into documentation."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from snugpack.errors import SnugpackError, nearest
from snugpack.gist.data.documentation import Documentation, Slot
from snugpack.gist.data.schemas import CHOICES, Json, parameters, rules, type_names
from snugpack.gist.data.signature import TYPES, Argument, Signature, same
from snugpack.gist.data.validation import errors, in_order, unreadable_patterns
from snugpack.notices import say_once

MOST_VALUES = 4096

_SHAPE = ("items", "prefixItems", "properties", "additionalProperties", "required", "anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class Tool:
    documentation: Documentation
    signature: Signature

    def answer(self, arguments: Json) -> str:
        """A call as the model should write it."""
        slots = {argument.name: slot for slot, argument in self.signature.arguments.items()}
        written = {}
        for name, value in arguments.items():
            if name not in slots:
                raise SnugpackError(f"{self.signature.name} has no argument {name!r}.{nearest(name, slots)}")
            argument = self.signature.arguments[slots[name]]
            ids = [key for key, allowed in argument.values.items() if same(allowed, value)]
            own = self.signature.rules_of(argument)
            if value is None and not ids and not argument.required and any(errors(None, own)):
                continue  # how many clients leave out an optional argument
            if argument.values and not ids:
                raise SnugpackError(f"{value!r} is not an allowed value of {name} in {self.signature.name}.")
            written[slots[name]] = ids[0] if ids else in_order(value, own, own.get("$defs", {}))
        return self.signature.write(written, named=self.documentation.name is not None)


@dataclass(frozen=True)
class _Value:
    value: Any
    title: str = ""
    description: str = ""


def listed(tools: Any) -> list[Any]:
    """The definitions in a list, in a request, or in an MCP server's reply; or one definition."""
    if isinstance(tools, dict):
        if "error" in tools and not tools.keys() & {"name", "result", "tools", "functions"}:
            raise SnugpackError(f"this is a server's error, not its tools: {json.dumps(tools['error'])[:300]}")
        if "mcpServers" in tools:
            raise SnugpackError("this says how to start MCP servers. Give a server's reply to tools/list.")
        tools = tools["result"] if isinstance(tools.get("result"), dict) else tools
        if tools.get("nextCursor"):
            say_once("The server's reply has a nextCursor, so it is one page of its tools. Join the pages to have all.")
        tools = tools.get("tools", tools.get("functions", [tools]))
    if not isinstance(tools, list):
        raise SnugpackError("tools must be a list of definitions, each with a name, a description and parameters.")
    return [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]


def read_tools(
    functions: list[Any], key: Callable[[str], str], *, keep_names: bool
) -> tuple[dict[str, Tool], list[str]]:
    """The tools by name, and what is wrong with each of the others. ``key`` turns a name into the seed of its ids."""
    read, faults, met = {}, [], dict[str, Any]()
    for number, function in enumerate(functions, 1):
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            faults.append(f"tool {number} is not a function with a name.")
        elif met.setdefault(name, function) != function:
            faults.append(f"two tools are named {name}; the second is tool {number}.")
        else:
            try:
                read[name] = read_tool(function, key(name), keep_names=keep_names)
            except SnugpackError as error:
                faults.append(str(error))
    return read, faults


def refuse_or_skip(faults: list[str], *, skip: bool, source: str = "") -> None:
    if faults and not skip:
        if len(faults) == 1:
            raise SnugpackError(f"{source}{faults[0]} To go on without it, set gist.bad_tools=skip.")
        listing = "\n  ".join([f"{len(faults):,} tools cannot be served:", *faults])
        raise SnugpackError(f"{source}{listing}\nTo go on without them, set gist.bad_tools=skip.")
    for fault in faults:
        say_once(f"{source}{fault} It is left out.")


def read_tool(function: Json, key: str, *, keep_names: bool = False) -> Tool:
    """Without ``keep_names``, arguments and values get ids, in an order drawn from ``key``."""
    name, rng = function["name"], random.Random(key)
    try:
        schema = parameters(function)
        properties, slots, arguments = schema["properties"], [], {}
        for n, argument in enumerate(properties if keep_names else rng.sample(sorted(properties), len(properties))):
            description, types, allowed = _argument(argument, properties[argument])
            if keep_names:
                values = _by_name(allowed)
                titles = tuple((key, one.title) for key, one in values.items())
                slot = Slot(argument, description, titles, tuple(one.description for one in values.values()))
            else:
                values = {f"s{n}.{m}": one for m, one in enumerate(rng.sample(allowed, len(allowed)))}
                slot = Slot(f"s{n}", description, tuple((key, _shown(one.value)) for key, one in values.items()))
            slots.append(slot)
            plain = {key: one.value for key, one in values.items()}
            arguments[slot.id] = Argument(argument, types, plain, argument in schema["required"])
        unread: set[str] = set()
        signature = Signature(name, arguments, rules(schema, unread))
        documentation = Documentation(_described(function, name), tuple(slots), name if keep_names else None)
    except SnugpackError as error:
        raise SnugpackError(f"the tool {name} cannot be expressed: {error}") from None
    if unread:
        say_once(f"The tool {name} has a value of the wrong kind in {', '.join(sorted(unread))}, which is ignored.")
    for pattern in unreadable_patterns(signature.rules):
        say_once(f"The tool {name} has the pattern {pattern!r}, which cannot be read, so a call may break it.")
    return Tool(documentation, signature)


def with_names(tool: Tool) -> Tool:
    """A tool that was read with ids, under its real names."""
    slots, arguments = [], {}
    for slot in tool.documentation.slots:
        argument = tool.signature.arguments[slot.id]
        values = {_shown(value): value for value in argument.values.values()}
        slots.append(Slot(argument.name, slot.description, tuple((key, "") for key in values)))
        arguments[argument.name] = replace(argument, values=values)
    documentation = replace(tool.documentation, slots=tuple(slots), name=tool.signature.name)
    return Tool(documentation, replace(tool.signature, arguments=arguments))


def _argument(name: str, schema: Any) -> tuple[str, list[str], list[_Value]]:
    """An argument's description, types and allowed values."""
    if isinstance(schema, dict) and isinstance(only := schema.get("allOf"), list) and len(only) == 1:
        schema = _schema(name, only[0]) | {key: value for key, value in schema.items() if key != "allOf"}
    schema = _schema(name, schema)
    choices: Any = next((schema[key] for key in CHOICES if key in schema), [{}])
    if not isinstance(choices, list) or not choices:
        raise SnugpackError(f"the choices of {name} must be a list of schemas.")
    choices = [_schema(name, choice) for choice in choices]
    branches = [schema | choice for choice in choices]
    types = [_types(name, branch) for branch in branches]
    kinds = list(dict.fromkeys(kind for some in types for kind in some)) if all(types) else []
    allowed = [_allowed(name, branch, some) for branch, some in zip(branches, types, strict=True)]
    description = _described(schema, name)
    if all(allowed):
        values = {
            json.dumps(value): _Value(value, *(_words(choice) if len(some) == 1 else ()))
            for choice, some in zip(choices, allowed, strict=True)
            for value in some
        }
        if len(values) > MOST_VALUES:
            raise SnugpackError(f"{name} has {len(values):,} values, over the limit of {MOST_VALUES:,}.")
        return description, kinds, list(values.values())
    # What is not enumerated is written as JSON, so the model has to be told its type and its inner layout.
    notes = [" or ".join(kinds)] if kinds and kinds != ["string"] else []
    if any(b.keys() & {"items", "prefixItems", "properties", "allOf", "enum", "const"} for b in branches):
        notes.append(json.dumps({key: schema[key] for key in _SHAPE if key in schema}, ensure_ascii=False))
    return f"{description} ({' '.join(notes)})" if notes else description, kinds, []


def _schema(name: str, schema: Any) -> Json:
    if not isinstance(schema, dict) and schema is not True:
        raise SnugpackError(f'{name} must be described by a schema, such as {{"type": "string"}}.')
    return {} if schema is True else schema


def _types(name: str, schema: Json) -> list[str]:
    types = type_names(schema.get("type", []))
    unknown = [kind for kind in types if kind not in TYPES]
    if unknown:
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


def _words(choice: Json) -> list[str]:
    return [str(choice.get(key) or "").strip() for key in ("title", "description")]


def _by_name(allowed: list[_Value]) -> dict[str, _Value]:
    """Where two values read alike, as 1 and "1" do, all go by their JSON."""
    named = {_shown(one.value): one for one in allowed}
    return named if len(named) == len(allowed) else {json.dumps(one.value, ensure_ascii=False): one for one in allowed}


def _shown(value: Any) -> str:
    """Booleans read True and False, as in SGD."""
    return str(value) if isinstance(value, str | bool) else json.dumps(value, ensure_ascii=False)
