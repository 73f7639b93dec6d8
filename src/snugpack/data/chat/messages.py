"""OpenAI and ShareGPT conversations, in the one form that chat templates take."""

from typing import Any

from snugpack.data.examples import Message
from snugpack.data.files.row import Row

MOST_MESSAGES = 2000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}


def read_messages(row: Row, value: Any, name: str) -> list[Message]:
    messages = row.parsed(value, name)
    messages = [messages] if isinstance(messages, dict) else messages
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        row.fail(f'{name} must be a list of messages, such as {{"role": "user", "content": "Hello"}}.')
    if len(messages) > MOST_MESSAGES:
        row.fail(f"{len(messages):,} messages, over the limit of {MOST_MESSAGES:,}.")
    return [_message(row, {key.lower(): item for key, item in message.items()}) for message in messages]


def read_tools(row: Row, value: Any) -> list[dict[str, Any]]:
    tools = row.parsed(value or [], "tools")
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        row.fail("tools must be a list of function definitions.")
    row.as_text(tools)  # checks the nesting
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(row: Row, given: Message) -> Message:
    speaker = given.pop("role", None) or given.pop("from", None)
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        row.fail(f"a message has the role {speaker!r}. Use system, user, assistant or tool.")
    content = given.pop("content", given.pop("value", None))
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if role == "call":
        role, content, calls = "assistant", "", content
    if content is None and not calls:
        row.fail(f"a message from {speaker} has no content.")
    row.as_text(given)
    message = {key: item for key, item in given.items() if item is not None} | {"role": role}
    message["content"] = _content(row, content)
    if calls:
        calls = row.parsed(calls, "a tool call")
        message["tool_calls"] = [_call(row, call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(row: Row, content: Any) -> str:
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image", "audio", "input_audio", "video")
    if not isinstance(content, list) or not all(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    ):
        return "" if content is None else row.as_text(content)
    for part in content:
        if "text" not in part:
            row.fail(f"a message holds {part['type']}, and only text can be trained.")
    return "".join(row.as_text(part["text"]) for part in content)


def _call(row: Row, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        row.fail("a tool call must have a name and arguments.")
    arguments = row.parsed(function.get("arguments") or {}, "a tool call's arguments")
    row.as_text([function["name"], arguments])
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
