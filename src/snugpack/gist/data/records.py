"""Records of the D3ST format, ours or another converter's, into cases."""

import json
from functools import lru_cache
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.gist.data.case import Case, Expected
from snugpack.gist.data.documentation import NO_CALL, read_instruction
from snugpack.gist.data.sgd_turns import FORMAT
from snugpack.gist.data.signature import Argument, Malformed, Signature
from snugpack.gist.data.tools import Tool, with_names

_NEEDED = ("instruction", "input", "output")


def read_record(row: dict[str, Any], where: str, number: int, *, keep_names: bool = False) -> Case:
    version = row.get("format")
    if isinstance(version, int):
        check_version(version, FORMAT, "the record")
    dialogue, output = _text(row, "input"), _text(row, "output")
    others = row.get("others") or []
    if not isinstance(others, list) or not all(isinstance(other, dict) for other in others):
        raise SnugpackError('"others" must list functions, each with its "function" and "instruction".')
    if not keep_names and (others or output == NO_CALL):
        raise SnugpackError("it offers other functions, or needs no call. That takes gist.keep_names=true.")
    tools = tuple(_tool(one, keep_names) for one in (row, *others))
    if len({tool.signature.name for tool in tools}) < len(tools):
        raise SnugpackError("two of its functions have the same name.")
    answer, calls = (NO_CALL, []) if output == NO_CALL else _call(row, output, tools[0])
    return Case(
        uid=str(row.get("uid") or number),
        where=where,
        tools=tools,
        dialogue=dialogue,
        answer=answer,
        calls=calls,
        service=str(row["service"]) if row.get("service") else None,
        seen=row["seen"] if isinstance(row.get("seen"), bool) else None,
    )


def _call(row: dict[str, Any], output: str, tool: Tool) -> tuple[str, list[Expected]]:
    try:
        arguments = _tool(row, keep_names=False).signature.read(output)
    except Malformed as error:
        raise SnugpackError(f"the output does not fit the instruction: {error}.") from None
    # Without `names`, a slot's other surface forms are those listed with its target.
    listed = {name: forms for name, forms in _mapping(row.get("parameters")).items() if isinstance(forms, list)}
    forms = {}
    for name, value in arguments.items():
        matching = [listed[name]] if name in listed else [some for some in listed.values() if some[:1] == [value]]
        forms[name] = matching[0] if matching and value in matching[0] else [value]
    named = tool.documentation.name is not None
    answer = tool.signature.write(arguments if named else json.loads(output), named=named)
    return answer, [Expected(tool.signature.name, forms)]


def _tool(row: dict[str, Any], keep_names: bool) -> Tool:
    name = str(row.get("function") or "")
    if keep_names and not name:
        raise SnugpackError('gist.keep_names=true needs the name of each record\'s function, under "function".')
    return _function(_text(row, "instruction"), name, json.dumps(_mapping(row.get("names"))), keep_names)


def _text(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if isinstance(value, dict) and key != "input":
        return json.dumps(value)
    if not isinstance(value, str) or not value.strip():
        raise SnugpackError(f'"{key}" is missing, empty or not text. A record needs {", ".join(_NEEDED)}.')
    return value


def _mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return {key: entry for key, entry in value.items() if entry is not None} if isinstance(value, dict) else {}


@lru_cache(maxsize=1024)
def _function(instruction: str, name: str, names: str, keep_names: bool) -> Tool:
    """Turns of one dialogue repeat their instruction, and then share these objects."""
    documentation, real = read_instruction(instruction), json.loads(names)
    arguments = {s.id: Argument(str(real.get(s.id, s.id)), values=dict(s.values)) for s in documentation.slots}
    tool = Tool(documentation, Signature(name, arguments))
    return with_names(tool) if keep_names else tool
