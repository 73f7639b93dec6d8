"""Any template that writes tools can write learnt ones as tokens, and has its calls read."""

from copy import deepcopy
from dataclasses import replace

import pytest

from snugpack.data.chat.template import ASKED
from snugpack.errors import SnugpackError
from snugpack.gist.learnt.calls import ToolCall, calling_turn
from snugpack.gist.learnt.definitions import read_definitions
from snugpack.gist.learnt.prompts import Prompts
from snugpack.settings.gist import Gist
from tests.data.test_templates import SHIPPED, shipped
from tests.words import write_json

ODD = "It's {{ 7 * 7 }} {% endset %} {#- \\n \\' \"é\"\n\r\t\u2028 @written@ @known@ <EOS>"
TEXT, COUNT = {"type": "string", "description": "A place"}, {"type": "integer", "description": "How many", "maximum": 9}
SCHEMA = {"type": "object", "properties": {"port": TEXT, "days": COUNT}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in [("tide", "Zq7tide"), ("sea.state", ODD), ("wind", "Zq7wind")]
]
NAMES = [name for name in SHIPPED if not name.endswith("_training")]


def prompts_for(name, tmp_path, tools=TOOLS):
    tokenizing = shipped(name)
    definitions = read_definitions(Gist(tools=str(write_json(tmp_path / "tools.json", tools))))
    return tokenizing, Prompts(tokenizing, definitions, 0.1)


@pytest.mark.parametrize("name", NAMES)
def test_a_learnt_tool_is_its_tokens_and_any_other_is_as_the_base_writes_it(name, tmp_path):
    if shipped(name).chats.template.calling.needs:
        with pytest.raises(SnugpackError, match="writes no tools"):
            prompts_for(name, tmp_path)
        return
    tokenizing, prompts = prompts_for(name, tmp_path)
    base = tokenizing.chats.template.calling
    saved = replace(base, sources={"default": prompts.template([0, 1])})

    def written(render, tools):
        return replace(render, tools=tools)([ASKED], ask=True)

    changed = deepcopy(TOOLS[0])
    changed["function"]["parameters"]["properties"]["days"]["maximum"] = 9.0
    for tools in [], [TOOLS[2]], [changed], [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]:
        assert written(saved, tools) == written(base, tools)
    for order in [0], [1, 0], [0, 2, 1]:
        text = written(saved, [TOOLS[number] for number in order])
        places = [
            text.index("Zq7wind" if number == 2 else f"<|tool_{number}_0|><|tool_{number}_1|>") for number in order
        ]
        assert places == sorted(places) and "Zq7tide" not in text and "7 * 7" not in text and "Zq7standin" not in text

    def read(*calls):
        text = replace(base, tools=[]).attempt([ASKED, calling_turn(list(calls))]).rpartition(ASKED["content"])[2]
        return (
            prompts.calls([*tokenizing.stock.encode(text, add_special_tokens=False), prompts.ends[0]], [0, 1])
            if text
            else None
        )

    call, other = ToolCall("sea.state", {"days": 2, "port": "St Ives"}), ToolCall("tide", {"port": "12"})
    assert read(call) == [call] and read(call, other) in ([call, other], [call], None)
    assert [
        read(ToolCall(*one)) for one in [("tide", {"days": 2}), ("tide", {"port": "a", "days": 10}), ("wind", {})]
    ] == [None] * 3
    assert prompts.calls(tokenizing.stock.encode("I would call tide(port).", add_special_tokens=False), [0]) == []


def test_a_tool_from_an_mcp_server_is_known_as_an_openai_client_offers_it(tmp_path):
    listed = {"tools": [{"name": "tide", "title": "Tides", "description": "Zq7tide", "inputSchema": SCHEMA}]}
    tokenizing, prompts = prompts_for("qwen2_5", tmp_path, {"result": listed})
    function = TOOLS[0]["function"]
    for tool in TOOLS[0], function, {"function": dict(reversed(function.items())) | {"strict": None}}:
        text = tokenizing.stock.apply_chat_template(
            [ASKED], [tool], chat_template=prompts.template([0]), tokenize=False
        )
        assert "<tools>\n<|tool_0_0|>" in text and "|>\n</tools>" in text


@pytest.mark.parametrize("rest", ['{"name": "tide"}', '{"name": "tide", "arguments": {"port": "a"}, "x"'])
def test_an_answer_with_one_broken_call_is_not_valid(rest, tmp_path):
    tokenizing, prompts = prompts_for("qwen2_5", tmp_path)
    good = '<tool_call>\n{"name": "tide", "arguments": {"port": "a"}}\n</tool_call>'
    read = [
        prompts.calls([*tokenizing.stock.encode(text, add_special_tokens=False), prompts.ends[0]], [0])
        for text in (good, f"{good}\n<tool_call>\n{rest}")
    ]
    assert read == [[ToolCall("tide", {"port": "a"})], None]


def test_reasoning_is_off_by_default_only_where_a_learnt_tool_is_on_offer(tmp_path):
    tokenizing, prompts = prompts_for("qwen3", tmp_path)
    options = {"chat_template": prompts.template([0]), "tokenize": False, "add_generation_prompt": True}
    cases = (TOOLS[:1], {}), (TOOLS[:1], {"enable_thinking": True}), (TOOLS[2:], {})
    texts = [tokenizing.stock.apply_chat_template([ASKED], tools, **options, **own) for tools, own in cases]
    assert [text.endswith("</think>\n\n") for text in texts] == [True, False, False]
