"""A chat template that writes a learnt tool as its tokens, around any that writes tools.

Lines before the template put a stand-in, which has only the name, in the place of each tool that is exactly as it was
learnt. Lines after it replace what the template has written for a stand-in, which a trial has found, by the tool's
tokens. Any other tool, and so any that has changed, reaches the template as it came.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix

from snugpack.data.chat.template import ASKED, CALLED, DESCRIPTION, RETURNED, TOOLS, Renderer
from snugpack.errors import SnugpackError
from snugpack.gist.data.schemas import Json
from snugpack.gist.learnt.definitions import CORE, Definition

_ABOUT, _NAMES = "Zq7standin", ("Zq7first", "Zq7second")
_PLAIN_NAME = re.compile(r"[\w.-]+", re.ASCII)  # which no template escapes

_BEFORE = """\
{#- A tool that is exactly as it was learnt is written as its tokens. #}
{%- set learnt_tools = [
@known@
] %}
{%- set learnt = namespace(tools=[], known=[], found=[], further=[], text='') %}
{%- if tools %}
    {%- for learnt_tool in tools %}
        {%- set learnt.found = [] %}
        {%- if learnt_tool is mapping %}
            {%- set given = learnt_tool.function if learnt_tool.function is mapping else learnt_tool %}
            {%- set learnt.further = [] %}
            {%- for key, value in given | items %}
                {%- if key not in ['name', 'description', 'parameters'] and value is not none %}
                    {%- set learnt.further = learnt.further + [[key, value]] %}
                {%- endif %}
            {%- endfor %}
            {%- set core = [given.name or '', given.description or '', given.parameters or {}] %}
            {%- set spelt = (core + [learnt.further]) | tojson %}
            {%- for known in learnt_tools %}
                {%- if known[0] == spelt %}{%- set learnt.found = known %}{%- endif %}
            {%- endfor %}
        {%- endif %}
        {%- if learnt.found %}
            {%- set learnt.known = learnt.known + [learnt.found] %}
            {%- set learnt.tools = learnt.tools + [@stand_in@] %}
        {%- else %}
            {%- set learnt.tools = learnt.tools + [learnt_tool] %}
        {%- endif %}
    {%- endfor %}
    {%- set tools = learnt.tools %}
{%- endif %}
@switches@{%- set learnt_prompt %}
"""
_SWITCH = "{%- if learnt.known and @name@ is undefined %}{%- set @name@ = false %}{%- endif %}\n"
_AFTER = """{{ '' }}{% endset %}
{%- set learnt.text = learnt_prompt %}
{%- for known in learnt.known %}
    {%- set learnt.text = learnt.text | replace(@written@, known[2]) %}
{%- endfor %}
{{- learnt.text }}"""


class Shortening:
    """How one template writes a stand-in. Making it refuses a template in which that cannot be replaced.

    The ``switches`` of reasoning were off in learning, and so are by default wherever a learnt tool is on offer.
    """

    def __init__(self, render: Renderer, switches: Sequence[str] = ()) -> None:
        self._render, self._switches = render, "".join(_SWITCH.replace("@name@", name) for name in switches)
        self._pieces = _written_for_stand_in(render)
        if not self._pieces or not self._is_sound():
            raise SnugpackError("Its chat template writes no tool in one piece, so none can become tokens.")

    def sources(self, known: Sequence[tuple[Definition, str]]) -> dict[str, str]:
        """Return the templates by name, for these tools and the text of their tokens."""
        rows = []
        for number, (definition, tokens) in enumerate(known):
            name = definition.name if _PLAIN_NAME.fullmatch(definition.name) else f"Zq7tool{number}"
            rows += [(key, name, tokens) for key in _keys(definition.offered, definition.further)]
        return self._sources(rows)

    def _sources(self, rows: Sequence[tuple[str, str, str]]) -> dict[str, str]:
        """A row has a tool as it is spelt, its stand-in's name, and its tokens."""
        stand_in = json.dumps(_stand_in("@name@")).replace('"@name@"', "learnt.found[1]").replace("}}", "} }")
        start, _, end = _BEFORE.replace("@stand_in@", stand_in).partition("@known@")
        end = end.replace("@switches@", self._switches)
        before = start + ",\n".join(f"    [{', '.join(map(_literal, row))}]" for row in rows) + end
        after = _AFTER.replace("@written@", " + known[1] + ".join(map(_literal, self._pieces)))
        name = "tool_use" if "tool_use" in self._render.sources else "default"
        return {**self._render.sources, name: before + self._render.sources[name].removesuffix("\n") + after}

    def _is_sound(self) -> bool:
        """Try a learnt tool in each place among others, and that nothing changes without one."""
        tool: Json = TOOLS[0]
        mark, name = "Zq7tokens", tool["function"]["name"]
        other = {"type": "function", "function": {**tool["function"], "name": "g", "description": "Zq7other"}}
        shortened = replace(self._render, sources=self._sources([(key, name, mark) for key in _keys(tool, {})]))
        for messages in [ASKED], [ASKED, CALLED, RETURNED]:
            for tools in [], [other]:
                pair = (replace(one, tools=tools).attempt(messages, ask=True) for one in (shortened, self._render))
                if len(set(pair)) > 1:
                    return False
            for tools in [tool], [tool, other], [other, tool], [other, tool, other]:
                text = replace(shortened, tools=tools).attempt(messages, ask=True)
                if text.count(mark) != 1 or _ABOUT in text or DESCRIPTION in text:
                    return False
        return True


def as_saved(sources: Mapping[str, str]) -> str | dict[str, str]:
    return dict(sources) if len(sources) > 1 else sources["default"]


def _written_for_stand_in(render: Renderer) -> list[str]:
    """Return the stretch around a stand-in's description, cut at each place where it has its name.

    What separates two tools is left out, and so is any list of names elsewhere.
    """
    first, second = _NAMES
    text = replace(render, tools=list(map(_stand_in, _NAMES))).attempt([ASKED], ask=True)
    parts = text.replace(second, first).split(_ABOUT)
    if len(parts) < 3:
        return []
    head, *inner, between = parts[: len(parts) // 2 + 1]
    before = commonprefix([head[::-1], between[::-1]])[::-1].lstrip()  # noqa: RUF071
    after = commonprefix([parts[-1], between[: len(between) - len(before)]]).rstrip()  # noqa: RUF071
    return _ABOUT.join([before, *inner, after]).split(first)


def _stand_in(name: str) -> Json:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": _ABOUT, "parameters": parameters}}


def _keys(offered: Json, further: Json) -> list[str]:
    """Return what ``spelt`` is in the template for this tool, without its further keys and with them."""
    core = [offered["function"][key] for key in CORE]
    return list(dict.fromkeys(json.dumps([*core, [*own.items()]], ensure_ascii=False) for own in ({}, further)))


def _literal(text: str) -> str:
    """Whatever the text holds stays text. Braces are kept apart from percent signs, which some readers look for."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")
    return "'" + escaped.replace("{%", "{' + '%").replace("%}", "%' + '}") + "'"
