"""A file's tools, in the form in which an OpenAI client offers them, and the tokens that each one gets."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.gist.data.schemas import Json
from snugpack.gist.data.signature import Argument, Signature
from snugpack.gist.data.tools import listed, read_tools, refuse_or_skip
from snugpack.settings.gist import Gist

MOST_TOOLS = 4096
CORE = ("name", "description", "parameters")
_SCHEMAS = ("parameters", "input_schema", "inputSchema")
_BEYOND_NAME = 2  # the fewest tokens that a tool gets beside those of its name


@dataclass(frozen=True)
class Definition:
    offered: Json  # as it is sent in ``tools``
    further: Json  # the file's other keys, such as ``strict``, which some servers pass on and others drop
    signature: Signature

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def text(self) -> str:
        return json.dumps(self.offered, ensure_ascii=False)


def read_definitions(gist: Gist) -> list[Definition]:
    """All tools that cannot be served are named in one message."""
    if not gist.tools:
        raise SnugpackError("Name a JSON file of tool definitions, as in tools=tools.json.")
    content, source = read_json(Path(gist.tools).expanduser(), unique_keys=True), f"{gist.tools}: "
    try:
        functions = listed(content)
    except SnugpackError as error:
        raise SnugpackError(f"{source}{error}") from None
    if len(functions) > MOST_TOOLS:
        raise SnugpackError(f"{source}it has {len(functions):,} tools, over the limit of {MOST_TOOLS:,}.")
    tools, faults = read_tools(functions, str, keep_names=True)
    by_name = {function["name"]: function for function in reversed(functions) if _is_among(function, tools)}
    definitions = [_definition(by_name[name], tool.signature) for name, tool in tools.items()]
    broken = [one for one in definitions if one.text.encode(errors="replace").decode() != one.text]
    faults += [f"the tool {one.name!a} holds half of a surrogate pair." for one in broken]
    refuse_or_skip(faults, skip=gist.bad_tools == "skip", source=source)
    if len(broken) == len(definitions):
        raise SnugpackError(f"{source}there are no tools to learn.")
    return [one for one in definitions if one not in broken]


def first_tokens(definition: Definition, tokenizer: Any, share: float) -> list[int]:
    """Return the ordinary tokens as which a tool's own begin: its signature, and then its description."""

    def encoded(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    count = max(math.floor(share * len(encoded(definition.text))), len(encoded(definition.name)) + _BEYOND_NAME)
    forms = [signature_text(definition, detail) for detail in (2, 1, 0)]
    form = next((form for form in forms if len(encoded(form)) <= count), forms[-1])
    return encoded(f"{form} {definition.offered['function'].get('description', '')} {definition.text}")[:count]


def signature_text(definition: Definition, detail: int = 2) -> str:
    """Return ``book(city: string, area?: bar|terrace)``. Less ``detail`` drops the types, and then the values."""

    def spelt(argument: Argument) -> str:
        is_listed = argument.values and argument.types != ["boolean"]
        kinds: Sequence[str] = list(argument.values) if is_listed else argument.types
        shown = kinds and detail >= (1 if is_listed else 2)
        return argument.name + ("" if argument.required else "?") + (f": {'|'.join(kinds)}" if shown else "")

    return f"{definition.name}({', '.join(map(spelt, definition.signature.arguments.values()))})"


def _is_among(function: Any, names: dict[str, Any]) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"] in names


def _definition(function: Json, signature: Signature) -> Definition:
    own = {"name": function["name"], "description": function.get("description") or ""}
    own["parameters"] = next(filter(None, map(function.get, _SCHEMAS)), {})
    further = {key: value for key, value in function.items() if key not in (*CORE, *_SCHEMAS) and value is not None}
    return Definition({"type": "function", "function": own}, further, signature)
