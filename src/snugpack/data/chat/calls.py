"""Tool definitions, calls and results, in the form of OpenAI's chats."""

from itertools import groupby
from typing import Any

from snugpack.data.examples import Message
from snugpack.data.fields import Fields, snake_case
from snugpack.data.files.row import Row

CALL_IDS = ("tool_call_id", "call_id", "tool_use_id")
_ARGUMENTS = ("arguments", "args", "input", "parameters", "params", "tool_input")
_SCHEMAS = ("input_schema", "parameters_json_schema")


def read_tools(row: Row, value: Any) -> list[dict[str, Any]]:
    tools = []
    for given in _objects(row, row.parsed(value or [], "tools") or [], "tools"):
        fields = Fields.of(row, given)
        group = fields.take("function_declarations", "tool_spec")
        if group is not None:  # Gemini's, and Bedrock's
            fields.close("a tool")
        tools += [_tool(row, tool) for tool in ([given] if group is None else _objects(row, group, "tools"))]
    return tools


def read_calls(row: Row, value: Any) -> list[dict[str, Any]]:
    return [read_call(Fields.of(row, call)) for call in _objects(row, value, "a tool call")]


def read_call(outer: Fields) -> dict[str, Any]:
    row, identity = outer.row, outer.take(*CALL_IDS, "id")
    outer.take("type")
    nested = outer.take("function")
    if isinstance(nested, str) and not nested.lstrip().startswith(("{", '"')):  # just the name
        nested = {"name": nested}
    inner = outer if nested is None else Fields.of(row, _objects(row, nested, "a tool call", single=True)[0])
    name = inner.take("name", "tool_name", "tool")
    if not isinstance(name, str) or not name:
        row.fail("a tool call must have a name and arguments.")
    arguments = (outer if inner.peek(*_ARGUMENTS) is None else inner).take(*_ARGUMENTS)
    for key, value in inner.rest().items() if arguments is None else ():
        if isinstance(value, dict) or str(value).startswith("{"):
            row.fail(f"a tool call has {key} and no arguments. Rename it, or add empty arguments.")
    for _ in range(2):  # JSON text is often encoded once more when its message is
        arguments = row.parsed(arguments or {}, "a tool call's arguments")
    row.as_text([name, arguments])
    outer.close("a tool call")
    inner.close("a tool call")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": identity, **call} if identity else call


def with_results_named(messages: list[Message]) -> list[Message]:
    """Give each tool's result the ``name`` and ``tool_call_id`` of its call, which some templates need."""
    named: list[Message] = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        own = list(group)
        named += _matched(own, named[-1].get("tool_calls", [])) if is_result and named else own
    return named


def _matched(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """By id, or else by name, or else by order if no call is left without a result."""
    waiting = [{"name": call["function"]["name"], "tool_call_id": call.get("id")} for call in calls]
    matched = list(results)
    for key in "tool_call_id", "name", None:
        for place, result in enumerate(results):
            if matched[place] is not result or not (result.get(key) if key else len(results) == len(calls)):
                continue
            fits = (call for call in waiting if all(not v or result.get(k, v) == v for k, v in call.items()))
            call = next(fits, None)
            if call:
                waiting.remove(call)
                matched[place] = {**{name: value for name, value in call.items() if value}, **result}
    return matched


def _tool(row: Row, given: dict[str, Any]) -> dict[str, Any]:
    """Its other fields go to the template in their order, as they will at inference."""
    wrapped = given.get("function") is not None
    function = _objects(row, given["function"], "a tool", single=True)[0] if wrapped else given
    if not isinstance(function.get("name"), str) or not function["name"]:
        row.fail(f"a tool is not a function with a name; it has {', '.join(function) or 'nothing'}.")
    own = {}
    for key, value in function.items():
        if key == "cache_control":
            row.leave_unused(f"the key {key} of a tool")
        elif key == "parameters" or (snake_case(key) in _SCHEMAS and "parameters" not in function):
            schema = row.parsed(value, key) if isinstance(value, str) and value.startswith("{") else value
            own["parameters"] = schema["json"] if isinstance(schema, dict) and list(schema) == ["json"] else schema
        elif wrapped or (key, value) != ("type", "function"):
            own[key] = value
    tool = {**given, "function": own} if wrapped else {"type": "function", "function": own}
    row.as_text(tool)  # checks the nesting
    return tool


def _objects(row: Row, value: Any, name: str, *, single: bool = False) -> list[dict[str, Any]]:
    """One object or a list of them, where the whole and each item may be JSON text."""
    value = row.parsed(value, name)
    items = [row.parsed(item, name) for item in value] if isinstance(value, list) and not single else [value]
    if not all(isinstance(item, dict) for item in items):
        row.fail(f"{name} must be an object with a function's name{'' if single else ', or a list of those'}.")
    return items
