"""Jinja that goes before a template and gives it what it lacks.

Training renders with these very lines, and they are saved with the model, so stock ``apply_chat_template`` gives the
form that was trained. They write nothing themselves, and leave other chats as they were.
"""

from collections.abc import Collection, Mapping
from typing import Any

TOOLS, SYSTEM = "tools", "system"

NOTICES = {
    TOOLS: "The chat template has no place for tools, so they are written into the messages, by the saved one too.",
    SYSTEM: "The chat template has no place for a system message, so it opens the first turn, in the saved one too.",
}

_TOOLS = r"""{#- Tools, calls and results are written into the messages. #}
{%- macro content_text(content) %}
    {%- if content is string %}{{ content }}
    {%- elif content is mapping %}{{ content | tojson }}
    {%- elif content %}{% for part in content %}{{ part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{%- set inlined = namespace(messages=[], lines=[], parts=[]) %}
{%- if tools %}
    {%- if messages[0].role == 'system' %}
        {%- set inlined.lines = [content_text(messages[0].content), ''] %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set inlined.lines = inlined.lines + ['You can call these tools:', '<tools>'] %}
    {%- for tool in tools %}
        {%- set inlined.lines = inlined.lines + [(tool.function if tool.function is defined else tool) | tojson] %}
    {%- endfor %}
    {%- set inlined.messages = [{'role': 'system', 'content': (inlined.lines + ['</tools>']) | join('\n')}] %}
    {%- set inlined.lines = [] %}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- set first = loop.first or messages[loop.index0 - 1].role != 'tool' %}
        {%- set listed = message.content is not string and message.content is not mapping and message.content %}
        {%- set inlined.parts = ([] if first else inlined.parts + [{'type': 'text', 'text': '\n'}])
            + [{'type': 'text', 'text': '<tool_response>\n'}]
            + (listed or [{'type': 'text', 'text': content_text(message.content)}])
            + [{'type': 'text', 'text': '\n</tool_response>'}] %}
        {%- if loop.last or messages[loop.index].role != 'tool' %}
            {%- set shows = inlined.parts | selectattr('type', 'in', ['image', 'image_url']) | list %}
            {%- set results = inlined.parts if shows else content_text(inlined.parts) %}
            {%- set inlined.messages = inlined.messages + [{'role': 'user', 'content': results}] %}
        {%- endif %}
    {%- elif message.tool_calls %}
        {%- set inlined.lines = [content_text(message.content)] if content_text(message.content) else [] %}
        {%- for entry in message.tool_calls %}
            {%- set function = entry.function if entry.function is defined else entry %}
            {%- set given = function.arguments or {} %}
            {%- set given = given if given is string else given | tojson %}
            {%- set written = '{"name": ' + function.name | tojson + ', "arguments": ' + given + '}' %}
            {%- set inlined.lines = inlined.lines + ['<tool_call>', written, '</tool_call>'] %}
        {%- endfor %}
        {%- set text = inlined.lines | join('\n') %}
        {%- set thought = message.reasoning_content %}
        {%- set inlined.messages = inlined.messages + [
            {'role': message.role, 'content': text, 'reasoning_content': thought, 'thinking': thought} if thought
            else {'role': message.role, 'content': text}] %}
        {%- set inlined.lines = [] %}
    {%- else %}
        {%- set inlined.messages = inlined.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = inlined.messages %}
{%- set tools = none %}
"""

_SYSTEM = r"""{#- A system message opens the first turn. #}
{%- if messages | length > 1 and messages[0].role == 'system' %}
    {%- set opening = messages[0].content %}
    {%- set opening = (opening if opening is string else opening | map(attribute='text') | join) + '\n\n' %}
    {%- set first = messages[1].content %}
    {%- set first = opening + first if first is string else [{'type': 'text', 'text': opening}] + first %}
    {%- set messages = [{'role': messages[1].role, 'content': first}] + messages[2:] %}
{%- endif %}
"""

_PARTS = """{#- Text is given as a list of parts. #}
{%- set listed = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set listed.messages = listed.messages + [
        dict(message, content=[{'type': 'text', 'text': message.content}]) if message.content is string else message] %}
{%- endfor %}
{%- set messages = listed.messages %}
"""


def amendments(needs: Collection[str], *, parts: bool) -> str:
    """``parts`` says that the template reads only lists of parts, where the other lines make text."""
    return _TOOLS * (TOOLS in needs) + _SYSTEM * (SYSTEM in needs) + _PARTS * (parts and bool(needs))


def defaults(args: Mapping[str, Any]) -> str:
    """Values for variables that the caller does not set. Python writes JSON's values as Jinja reads them."""
    return "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in args.items()
    )
