import json

import pytest

from snugpack import SnugpackError
from tests.data.readings import assistant, example, learnt, reading, text, user

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "d", "parameters": SCHEMA}
CALLS = [("1", {"port": "Oban"}), ("2", {"port": "Wick"})]
RESULTS = [("1", "high"), ("2", "low")]
ASKED, ANSWERED = user("Tides?"), assistant("Mixed.")


def tide_call(arguments, key="arguments"):
    return {"name": "tide", key: arguments}


WITH_IDS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": TIDE}],
        "messages": [
            ASKED,
            assistant(
                "Looking.",
                refusal=None,
                annotations=[],
                tool_calls=[{"id": n, "type": "function", "function": tide_call(json.dumps(a))} for n, a in CALLS],
            ),
            *({"role": "tool", "tool_call_id": n, "content": said} for n, said in RESULTS),
            ANSWERED,
        ],
    },
    "Responses": {
        "tools": [{"type": "function", **TIDE}],
        "input": [
            {"type": "message", **user([{"type": "input_text", "text": "Tides?"}])},
            assistant([{"type": "output_text", "text": "Looking.", "annotations": []}]),
            *({"type": "function_call", "call_id": n, **tide_call(json.dumps(a))} for n, a in CALLS),
            *({"type": "function_call_output", "call_id": n, "output": said} for n, said in RESULTS),
            ANSWERED,
        ],
    },
    "Anthropic": {
        "tools": [{"name": "tide", "description": "d", "input_schema": SCHEMA}],
        "messages": [
            ASKED,
            assistant([text("Looking."), *({"type": "tool_use", "id": n, **tide_call(a, "input")} for n, a in CALLS)]),
            user([{"type": "tool_result", "tool_use_id": n, "content": [text(said)]} for n, said in RESULTS]),
            ANSWERED,
        ],
    },
}
WITHOUT_IDS = {
    "legacy functions": {
        "functions": [TIDE],
        "messages": [
            ASKED,
            assistant("Looking.", function_call=tide_call(json.dumps(CALLS[0][1]))),
            {"role": "assistant", "function_call": tide_call(CALLS[1][1], "parameters")},
            *({"role": "function", "name": "tide", "content": said} for _, said in RESULTS),
            ANSWERED,
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([TIDE]),
        "conversations": [
            {"from": "human", "value": "Tides?"},
            {"from": "gpt", "value": "Looking."},
            {"from": "function_call", "value": json.dumps([tide_call(a) for _, a in CALLS])},
            *({"from": "observation", "value": said} for _, said in RESULTS),
            {"from": "gpt", "value": "Mixed."},
        ],
    },
    "ms-swift": {
        "tools": [json.dumps({"type": "function", "function": TIDE})],
        "messages": [
            ASKED,
            assistant("Looking."),
            *({"role": "tool_call", "content": json.dumps(tide_call(json.dumps(a)))} for _, a in CALLS),
            *({"role": "tool_response", "content": said} for _, said in RESULTS),
            ANSWERED,
        ],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [TIDE]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tides?"}]},
            {
                "role": "model",
                "parts": [{"text": "Looking."}, *({"functionCall": tide_call(a, "args")} for _, a in CALLS)],
            },
            {"role": "user", "parts": [{"functionResponse": tide_call(said, "response")} for _, said in RESULTS]},
            {"role": "model", "parts": [{"text": "Mixed."}]},
        ],
    },
}


@pytest.mark.parametrize("name", [*WITH_IDS, *WITHOUT_IDS])
def test_every_spelling_of_a_tool_chat_gives_the_same_chat_without_a_notice(tmp_path, caplog, name):
    chat, ids = example(tmp_path, (WITH_IDS | WITHOUT_IDS)[name]), name in WITH_IDS
    calls = [{**({"id": n} if ids else {}), "type": "function", "function": tide_call(a)} for n, a in CALLS]
    results = [
        {"role": "tool", "name": "tide", "content": said, **({"tool_call_id": n} if ids else {})} for n, said in RESULTS
    ]
    assert chat.messages == [ASKED, assistant("Looking.", tool_calls=calls), *results, ANSWERED]
    assert json.dumps(chat.tools) == json.dumps([{"type": "function", "function": TIDE}])
    assert not caplog.text


def test_text_and_the_calls_after_it_end_in_one_end_token(tmp_path):
    row = {**WITHOUT_IDS["ms-swift"], "messages": WITHOUT_IDS["ms-swift"]["messages"][:4]}
    (said,) = learnt(reading(tmp_path, [row]).store())
    assert said.startswith("Looking.") and "Wick" in said and said.count("<|stop|>") == 1


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([{"tool_call_id": "2"}, {"tool_call_id": "1"}], [("g", "2"), ("f", "1")]),
        ([{}, {"name": "f"}], [("g", "2"), ("f", "1")]),
        ([{}, {}], [("f", "1"), ("g", "2")]),
        ([{}], [(None, None)]),
        ([{"tool_call_id": "9"}, {"name": "g"}], [(None, "9"), ("g", "2")]),
    ],
)
def test_a_result_is_named_after_its_call_only_where_that_is_certain(tmp_path, results, expected):
    calls = assistant("", tool_calls=[{"id": "1", "name": "f"}, {"id": "2", "name": "g"}])
    chat = example(
        tmp_path, {"messages": [ASKED, calls, *({"role": "tool", "content": "r", **own} for own in results)]}
    )
    assert [(message.get("name"), message.get("tool_call_id")) for message in chat.messages[2:]] == expected


@pytest.mark.parametrize(
    "turn",
    [
        [assistant("42", reasoning_content="Sevens.", reasoning="Sevens.")],
        [assistant("42", thinking="Sevens.")],
        [assistant([{"type": "thinking", "thinking": "Sevens."}, text("4"), text("2")])],
        [assistant([{"type": "thinking", "thinking": [text("Sevens.")]}, text("42")])],
        [assistant([{"type": "reasoning", "value": "Sevens."}, {"type": "text", "value": "42"}])],
        [{"role": "model", "parts": [{"text": "Sevens.", "thought": True}, {"text": "42"}]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Sevens."}]}, assistant("42")],
        [assistant("Sevens.", channel="analysis"), assistant("42")],
    ],
)
def test_every_spelling_of_reasoning_becomes_reasoning_content(tmp_path, caplog, turn):
    assert example(tmp_path, {"messages": [ASKED, *turn]}).messages[1:] == [
        assistant("42", reasoning_content="Sevens.")
    ]
    assert not caplog.text


@pytest.mark.parametrize(
    ("of_user", "mark"),
    [
        *(({}, {key: no}) for key in ("loss", "train", "weight", "loss_weight") for no in (False, 0.0, "False")),
        ({}, {"masked": True}),
        ({"mask": True}, {"mask": True}),
        ({"mask": 0}, {"mask": 0}),
    ],
)
def test_a_turn_that_is_marked_as_not_to_be_learnt_is_only_context(tmp_path, of_user, mark):
    messages = [user("a", **of_user), assistant("WRONG", **mark), user("b", **of_user), assistant("42", loss=True)]
    assert learnt(reading(tmp_path, [{"messages": messages}]).store()) == ["42<|stop|>"]


@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        ([assistant("a", weight=0.5)], "weight is 0.5, but a turn is either learnt or not"),
        ([assistant("a", loss_scale=2)], "loss_scale is 2"),
        ([assistant("a", mask=True)], "mask could mean either"),
        ([assistant("a", weight=1, loss=False)], "says both"),
        ([assistant("a", train_detail=[{"begin_offset": 0}])], "train_detail chooses spans"),
        ([assistant([{**text("a"), "train": False}, text("b")])], "a part is marked"),
        ([assistant("a", loss=False), {"role": "tool_call", "content": '{"name": "f"}'}], "only some of the messages"),
        ([assistant([text("a"), {"type": "chart", "chart": 1}])], "a part of the kind 'chart'"),
        ([assistant([{"type": "text"}])], "has no text"),
        ([user([{"type": "tool_use", "name": "f", "input": {}}])], "only the assistant's can"),
        ([assistant("", tool_calls=[{"arguments": {}}])], "must have a name"),
        ([assistant("", tool_calls=[{"name": "f", "arguments": "{x"}])], "arguments must be JSON"),
        ([{"role": "assistant", "contnet": "a"}], "has no content"),
    ],
)
def test_a_message_that_cannot_be_trained_as_it_says_stops_the_run(tmp_path, turn, problem):
    with pytest.raises(SnugpackError, match=f"row 1: .*{problem}"):
        example(tmp_path, {"messages": [ASKED, *turn]})


def test_what_is_not_read_goes_to_the_template_or_is_reported(tmp_path, caplog):
    thought = {"type": "thinking", "thinking": "t", "signature": "s"}
    reply = assistant([thought], tool_calls=[{"index": 0, "function": {"name": "f"}}], endTurn=True)
    chat = example(tmp_path, {"messages": [user("a", train=True), reply]})
    assert chat.messages[1]["endTurn"] is True
    (line,) = caplog.messages
    assert all(words in line for words in ("key signature of a part", "key index of a tool call", "weight of a user"))


def test_json_that_is_not_parts_stays_json(tmp_path):
    found = [{"type": "file", "size": 3}, {"text": "a"}]
    chat = example(tmp_path, {"messages": [ASKED, assistant([{"name": "Bo"}]), {"role": "tool", "content": found}]})
    assert [message["content"] for message in chat.messages[1:]] == ['[{"name": "Bo"}]', json.dumps(found)]
    for answer in [{"type": "PERSON", "text": "Bo"}], {"role": "user", "name": "Bo"}:
        assert example(tmp_path, {"prompt": "a", "completion": answer}, chat=False).completion == json.dumps(answer)
