import json

import pytest

from snugpack import SnugpackError
from snugpack.data.causal_reading import CausalReading
from snugpack.data.examples import Plain
from snugpack.data.tokens import ExampleTokenizer
from snugpack.settings.data import Columns, Data
from tests.data.readings import assistant, example, examples, learnt, reading, text, user
from tests.words import CHATML, small_tokenizer

PAIR = {"prompt": "a", "completion": "b"}
CHAT = [user("a"), assistant("b")]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLED = [CHAT[0], assistant("", tool_calls=[CALL])]
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"question": "a", "context": "c", "answer": "b"}, {"chat": True}, [user("a\n\nc"), CHAT[1]]),
        ({"instruction": "a", "input": "i", "context": "c", "output": "b"}, {}, [user("a\n\ni\n\nc"), CHAT[1]]),
        (
            {"instruction": "a", "input": "i", "output": "b"},
            {"columns": Columns(prompt="Instruction")},
            [user("a\n\ni"), CHAT[1]],
        ),
        ({"system_prompt": "s", "question": "a", "response": "b"}, {"chat": True}, [SYSTEM, *CHAT]),
        ({"systemInstruction": {"parts": [{"text": "s"}]}, "contents": CHAT}, {}, [SYSTEM, *CHAT]),
        ({"system": [text("s")], "conversation": [{"human": "a", "assistant": "b"}]}, {}, [SYSTEM, *CHAT]),
        ({"system": "s", "messages": [SYSTEM, *CHAT]}, {}, [SYSTEM, *CHAT]),
        ({"prompt": [text("a")], "completion": [text("b")]}, {}, CHAT),
        ({"messages": CHAT[:1], "response": "b"}, {}, CHAT),
        ({"text": CHAT}, {}, CHAT),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, {}, CHAT),
        ({"prompt": CHAT[:1], "completion": json.dumps(CHAT)}, {}, [CHAT[0], assistant(json.dumps(CHAT))]),
        ({"prompt": CHAT[:1], "completion": {"content": "b"}}, {}, CHAT),
        ({"prompt": CHAT[:1], "completion": {"title": "b"}}, {}, [CHAT[0], assistant('{"title": "b"}')]),
        ({"messages": CHAT[:1], "response": {"choices": [{"message": CHAT[1]}]}}, {}, CHAT),
        ({"prompt": CHAT[:1], "completion": [CALL]}, {}, CALLED),
        ({"prompt": "a", "completion": "", "tool_calls": [CALL]}, {"chat": True}, CALLED),
        ({"messages": [CHAT[0], assistant("", tool_calls=[{"function": "f", "params": {"x": 1}}])]}, {}, CALLED),
        ({"messages": [user("a", tool_calls="null"), assistant("b", tool_calls="[]")], "tools": "null"}, {}, CHAT),
        ({"messages": [{"type": "human", "content": "a"}, {"type": "ai", "content": "b"}]}, {}, CHAT),
        ({"input": {"messages": CHAT[:1]}, "output": "b"}, {}, CHAT),
        ({"prompt": "a", "instructions": "b"}, {"chat": True, "columns": Columns(completion="instructions")}, CHAT),
        ({**PAIR, "reasoning_content": "r"}, {"chat": True}, [CHAT[0], assistant("b", reasoning_content="r")]),
    ],
)
def test_columns_that_belong_to_a_chat_are_in_it(tmp_path, caplog, row, settings, expected):
    assert example(tmp_path, row, **settings).messages == expected
    assert not caplog.text


@pytest.mark.parametrize("row", [PAIR, {"text": "t"}, {"messages": CHAT}, {"input_ids": [5, 6]}])
def test_unused_columns_are_told_in_one_line_with_their_first_rows(tmp_path, caplog, row):
    rows = [row | {"id": 0, "topic": "t", "note": ""}, row | {"id": 1, "note": None}, row | {"id": 2, "note": "n"}]
    assert len(examples(tmp_path, rows)) == 3
    (line,) = caplog.messages
    assert "not used: topic (first in row 1); note (first in row 3)" in line


def test_a_recording_beside_a_text_that_is_asked_for_alone_is_reported(tmp_path, caplog):
    assert example(tmp_path, {"text": "t", "audio": "a.wav"}, columns=Columns(text="text")) == Plain(None, "t")
    assert "not used: audio" in caplog.text


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("label", "True", "False"), ("label", "desirable", "undesirable"), ("kto_tag", 1, 0)],
)
def test_answers_that_a_kto_file_calls_bad_are_skipped_and_listed(tmp_path, caplog, column, good, bad):
    rows = [{"messages": [user("a"), assistant(said)], column: mark} for said, mark in (("42", good), ("WRONG", bad))]
    assert learnt(reading(tmp_path, rows).store()) == ["42<|stop|>"]
    (line,) = caplog.messages
    assert f"{column} marks the answer as bad (1): row 2" in line


def test_a_label_that_may_be_a_grade_has_to_be_settled_unless_no_answer_has_it(tmp_path):
    with pytest.raises(SnugpackError, match=r"row 1: label is 0.*data\.at_least\.label=1.*data\.ignore=label"):
        examples(tmp_path, [PAIR | {"label": 0}])
    assert len(examples(tmp_path, [PAIR | {"label": 0}], ignore=["label"])) == 1
    assert len(examples(tmp_path, [{"text": "t", "label": False}])) == 1


def test_json_text_of_messages_is_a_chat_in_pairs_too_unless_that_is_turned_off(tmp_path):
    sides = {"chosen": CHAT, "rejected": CALLED}
    as_text = {name: json.dumps(chat) for name, chat in sides.items()}
    assert examples(tmp_path, [as_text], pairs=True) == examples(tmp_path, [sides], pairs=True)
    assert example(tmp_path, PAIR | {"prompt": as_text["chosen"]}, chat=False) == Plain(as_text["chosen"], "b")


def test_parts_are_never_trained_as_their_source_without_a_word(tmp_path, caplog):
    assert example(tmp_path, {"text": [text("a"), text("b")]}) == Plain(None, "ab")
    for result in [{"json": {"n": 1}}], {"type": "json", "value": {"n": 1}}:
        returned = user([{"toolResult": {"content": result}}])
        assert example(tmp_path, {"messages": [*CALLED, returned]}).messages[2]["content"] == '{"n": 1}'
    assert not caplog.text
    with pytest.raises(SnugpackError, match=r"row 1: .* spells a list of parts"):
        example(tmp_path, {"messages": [user(json.dumps([text("a")]))] * 2})


def test_position_ids_cut_a_row_into_samples(tmp_path):
    store = reading(tmp_path, [{"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]}]).store()
    assert [[path.tokens.tolist() for path in sample.paths] for sample in store[0]["snugpack_samples"]] == [
        [[5, 6, 7]],
        [[8, 9]],
    ]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (PAIR | {"sample_weight": 0.5}, "rows cannot be weighted"),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, "loss_mask cannot be used"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "numbers the samples of a pack"),
        ({"messages": CHAT, "loss_mask": [0, 0]}, "loss_mask cannot be used"),
        ({"messages": [CHAT[0], assistant("b", compute_loss=False)]}, "compute_loss seems to say"),
        ({"messages": [CHAT[0], assistant("", tool_calls=[{"name": "f", "kw": {"x": 1}}])]}, "kw and no arguments"),
        ({"messages": []}, "has no messages"),
        ({"messages": [CHAT[0], assistant("", tool_calls=[{"name": "f"}] * 2000)]}, "more than 2,000 messages"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "must be an object"),
        ({"messages": CHAT, "tools": [{"type": "web_search"}]}, "not a function with a name"),
    ],
)
def test_a_column_that_cannot_be_honoured_stops_the_run(tmp_path, row, problem):
    with pytest.raises(SnugpackError, match=f"row 1: .*{problem}"):
        example(tmp_path, row)


@pytest.mark.parametrize(
    ("row", "chat", "advice"),
    [
        (PAIR, False, "plain text, without a chat template; data.chat=true"),
        (PAIR, None, "through the chat template; data.chat=false"),
        ({"instruction": "a", "output": "b"}, None, "through the chat template; data.chat=false"),
        ({"messages": CHAT}, False, "always go through the chat template"),
    ],
)
def test_the_facts_say_which_form_is_trained_and_how_to_get_the_other(tmp_path, caplog, row, chat, advice):
    assert advice in reading(tmp_path, [row], chat=chat).store().facts.form
    assert not caplog.text


def test_every_piece_of_a_split_chat_keeps_the_templates_arguments(tmp_path):
    row = {"messages": CHAT * 4, "chat_template_kwargs": '{"tone": "DRY"}'}
    store = reading(tmp_path, [row], template="{{ tone }}" + CHATML, max_length=20, too_long="split").store()
    assert [small_tokenizer().decode(store.paths(n)[0].tokens)[:3] for n in range(len(store))] == ["DRY"] * 4


def test_real_files_give_no_notice_unless_they_grade_their_rows(shared_data):
    clean = ["replies.jsonl", "math.jsonl", "math-preferences.jsonl", "instructions.json", "tool-calls-sharegpt.json"]
    tokenizer = ExampleTokenizer(small_tokenizer(), len(small_tokenizer()))
    for name in "dialogue-state.jsonl", *clean:
        own = CausalReading(Data(train=str(shared_data / name)), tokenizer, pairs="preferences" in name)
        assert sum(1 for _ in own.records()) == own.findings.rows
        assert own.findings.notices() == []
