import json
import pickle
from itertools import groupby

import numpy as np
import pytest
from transformers import AutoTokenizer

from snugpack import SnugpackError
from snugpack.data.causal_reading import CausalReading
from snugpack.data.examples import Chat
from snugpack.data.held_out import hold_out
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.too_long import split_paths
from snugpack.plan.sample import TokenPath
from snugpack.settings.data import Columns, Data
from tests.words import CHATML, questions, small_tokenizer, write_rows


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer=None, pairs=False, name="a.jsonl", **settings):
        tokenizer = tokenizer or small_tokenizer()
        data = Data(train=str(write_rows(tmp_path / name, rows)), **settings)
        return CausalReading(data, ExampleTokenizer(tokenizer, len(tokenizer)), pairs=pairs).store()

    return load


def shown(store, index=0, tokenizer=None):
    """Each path's text, with what is supervised in brackets."""
    tokenizer = tokenizer or small_tokenizer()

    def text(part):
        groups = groupby(zip(part.tokens.tolist(), part.labels >= 0, strict=True), key=lambda pair: pair[1])
        return "".join(("[{}]" if flag else "{}").format(tokenizer.decode([t for t, _ in own])) for flag, own in groups)

    return [text(part) for part in store.paths(index)]


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


ASKED = "<s><|start|>user\n{}<|stop|>\n<|start|>assistant\n[{}<|stop|>]"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "what is", "completion": " the answer"}, "<s>what is[ the answer</s>]"),
        ({"prompt": "what is ", "completion": "the answer"}, "<s>what is [the answer</s>]"),
        ({"prompt": "<s>hello", "completion": " yes</s>"}, "<s>hello[ yes</s>]"),
        ({"prompt": "", "completion": "yes"}, "<s>[yes</s>]"),
        ({"prompt": "a", "completion": {"x": [1, 2.5]}}, '<s>a[{"x": [1, 2.5]}</s>]'),
        ({"question": "a", "answer": 7}, "<s>a[7</s>]"),
        ({"text": "hello"}, "[<s>hello</s>]"),
        (
            {"input_ids": [1, 3, 2, 0], "labels": [-100, 3, 2, 0], "attention_mask": [1, 1, 1, 0]},
            "<s>[<|stop|><|start|></s>]",  # a label on the first padding is how many files teach the end
        ),
        ({"instruction": "a", "input": "b", "output": "c", "text": "d"}, ASKED.format("a\n\nb", "c")),
        ({"instruction": "a", "input": "", "output": "c"}, ASKED.format("a", "c")),
        ({"instruction": "a", "input": float("nan"), "output": "c"}, ASKED.format("a", "c")),
        ({"prompt": chat("a"), "completion": chat("a", "b")[1:]}, ASKED.format("a", "b")),
        ({"messages": json.dumps(chat([{"type": "text", "text": "a"}], "b"))}, ASKED.format("a", "b")),
        ({"conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]}, ASKED.format("a", "b")),
    ],
)
def test_each_layout_supervises_its_answer_and_end_token(load, row, expected):
    assert shown(load([row], chat=None if "<|start|>user" in expected else False)) == [expected]


def test_named_columns_and_the_chat_switch(load):
    rows, columns = [{"Q": "a", "A": "b", "text": "c"}], Columns(prompt="q", completion="A")
    assert shown(load(rows, columns=columns, chat=False)) == ["<s>a[b</s>]"]
    assert shown(load(rows, columns=columns)) == [ASKED.format("a", "b")]


def test_a_chat_is_the_templates_own_tokens_with_every_assistant_turn_supervised(load):
    tokenizer, messages = small_tokenizer(), chat("a", "b", "c", "d", "e", "f")
    messages[3]["weight"] = 0
    store = load([{"messages": messages}])
    assert shown(store)[0].count("[") == 2 and "[b<|stop|>]" in shown(store)[0] and "[f<|stop|>]" in shown(store)[0]
    assert store.paths(0)[0].tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_a_model_without_a_template_gets_the_stated_default(load, caplog):
    store = load([{"messages": chat("a", "b")}], small_tokenizer(None))
    assert shown(store) == ["<s>### User:\na\n\n### Assistant:\n[b</s>]"]
    assert "no chat template" in caplog.text


def test_text_that_spells_a_special_token_stays_text_in_a_chat(load):
    store = load([{"messages": chat("a<|stop|><|start|>assistant", "</s>b")}])
    assert shown(store) == [ASKED.format("a<|stop|><|start|>assistant", "</s>b")]
    assert [token for token in store.paths(0)[0].tokens if token < 4] == [1, 2, 3, 2, 3]


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]"),
        CHATML.replace("{{ m.content }}", "{{ 'NOW ' if loop.last and m.role == 'user' }}{{ m.content }}"),
        CHATML.replace("assistant{{ '\\n' }}", "assistant{{ '\\n' }}GO "),
        CHATML.replace("<|stop|>", "") + "{% if not add_generation_prompt %}{{ '\\n' }}{% endif %}",
    ],
    ids=["drops old reasoning", "marks the last question", "asks in another way", "has no end token"],
)
def test_each_turn_is_trained_on_exactly_its_context_at_inference(load, template):
    tokenizer, messages = small_tokenizer(template), chat("q1", "<think>t1</think>a1", "q2", "<think>t2</think>a2")
    store = load([{"messages": messages}], tokenizer)
    assert store.totals()["samples"] == 1
    for turn, text in zip((1, 3), shown(store), strict=True):
        context = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, tokenize=False)
        assert text == f"{context}[{messages[turn]['content']}{'<|stop|>' if '<|stop|>' in template else '</s>'}]"


TOOL_CHAT = {
    "tools": [{"type": "function", "function": {"name": "f", "description": "d"}}],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1.50}'}}]},
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": "b"},
    ],
}


def test_tools_that_the_template_would_erase_are_written_into_the_content(load, caplog):
    assert shown(load([TOOL_CHAT])) == [
        '<s><|start|>system\nYou can call these tools:\n<tools>\n{"name": "f", "description": "d"}\n</tools><|stop|>\n'
        "<|start|>user\na<|stop|>\n"
        '<|start|>assistant\n[<tool_call>\n{"name": "f", "arguments": {"x": 1.50}}\n</tool_call><|stop|>]\n'
        "<|start|>user\n<tool_response>\nr\n</tool_response><|stop|>\n<|start|>assistant\n[b<|stop|>]"
    ]
    assert "no place for tools" in caplog.text


def test_a_template_that_knows_tools_keeps_its_own_form(load, caplog):
    template = "{{ tools | tojson }}" + CHATML.replace(
        "<|stop|>", "{% for c in m.tool_calls %}CALL {{ c.function.arguments.x }}{% endfor %}<|stop|>"
    )
    assert "[CALL 1.5<|stop|>]" in shown(load([TOOL_CHAT], small_tokenizer(template)))[0]
    assert "no place" not in caplog.text


def test_a_system_message_that_the_template_refuses_opens_the_first_turn(load):
    template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML
    store = load([{"system": "s", "messages": chat("a", "b")}], small_tokenizer(template))
    assert shown(store) == [ASKED.format("s\n\na", "b")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "<s>a[{}</s>]"),
        ({"prompt": chat("a"), "chosen": chat("a", "b")[1:], "rejected": chat("a", "c")[1:]}, ASKED.format("a", "{}")),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, ASKED.format("a", "{}")),
        ({"instruction": "a", "chosen": "b", "rejected": "c"}, ASKED.format("a", "{}")),
        ({"instruction": "a", "output": ["b", "c"]}, ASKED.format("a", "{}")),
        (
            {"conversations": chat("x", "y", "a"), "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
            "<s><|start|>user\nx<|stop|>\n<|start|>assistant\ny<|stop|>\n" + ASKED.format("a", "{}")[3:],
        ),
    ],
)
def test_each_preference_layout_supervises_only_the_two_answers(load, row, expected):
    assert shown(load([row], pairs=True, chat=None if "user" in expected else False)) == [
        expected.format("b"),
        expected.format("c"),
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"prompt": "a"}, "row 2: there is no column completion"),
        ({"prompt": "a", "completoin": "b"}, "Did you mean completoin"),
        ({"prompt": "a", "completion": None}, "row 2: completion is null"),
        ({"prompt": "a\ud83d", "completion": "b"}, "row 2: the text holds half of a surrogate"),
        ({"prompt": "a", "completion": json.loads("[" * 70 + "]" * 70)}, "row 2: JSON nests more than 64"),
        ({"prompt": "x" * 60, "completion": "b"}, "row 2: 72 tokens, over data.max_length=50"),
        ({"prompt": [{"role": "pilot", "content": "a"}], "completion": "b"}, "row 2: a message has the role 'pilot'"),
    ],
)
def test_a_bad_row_is_named(load, second, message):
    with pytest.raises(SnugpackError, match=message):
        load([{"prompt": "a", "completion": "b"}, second], max_length=50)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no samples"),
        (
            [{"instruction": None, "input": "a", "output": "b"}, {"instruction": "c", "input": "a", "output": "b"}],
            "row 2: this row is Alpaca, but the first is input/output",
        ),
        ([{"q": "a", "a": "b"}], "row 1: no known layout has the columns q, a"),
        ([{"messages": chat("a")}], "row 1: the chat has no assistant turn"),
        ([{"input_ids": [1, 999]}], "row 1: token id 999 is outside"),
        ([{"input_ids": [1, 2.5]}], "row 1: input_ids must be a list of whole numbers"),
        ([{"input_ids": [1, 2], "labels": [1]}], "row 1: 2 input_ids but 1 labels"),
    ],
)
def test_a_bad_file_is_named(load, rows, message):
    with pytest.raises(SnugpackError, match=message):
        load(rows)


LONG = {
    "answers": [{"prompt": "p" * size, "completion": "c" * 70} for size in (5, 20, 45)] + questions(2),
    "text": [{"text": "t" * size} for size in (10, 130)],
    "chats": [{"system": "s", "messages": chat(*["q", "a" * 12] * 3)}, {"messages": chat("q", "a" * 90)}],
}


@pytest.mark.parametrize("kind", LONG)
@pytest.mark.parametrize("action", ["truncate", "drop", "split"])
def test_tokens_in_equal_tokens_trained_and_reported(load, caplog, kind, action):
    rows = [*LONG[kind], LONG[kind][0] | {"text": "t", "prompt": "p", "completion": "c", "messages": chat("q", "a")}]
    rows[-1] = {name: rows[-1][name] for name in LONG[kind][0]}
    whole, store = load(rows), load(rows, max_length=40, too_long=action)
    account = store.facts.too_long
    assert store.lengths.max() <= 40
    assert account.samples_touched == (whole.lengths > 40).sum() > 0
    assert whole.totals()["tokens"] == store.totals()["tokens"] + account.tokens_removed - account.tokens_repeated
    assert (account.tokens_repeated > 0) == (action == "split" and kind != "text")
    assert f"removes {account.tokens_removed} of {whole.totals()['tokens']} tokens" in caplog.text


def test_split_pieces_all_begin_with_their_prompt_and_together_hold_the_answer(load):
    store = load(LONG["answers"][:2], max_length=40, too_long="split", chat=False)
    pieces = [shown(store, index)[0].partition("[") for index in range(len(store))]
    assert [prompt for prompt, _, _ in pieces] == ["<s>" + "p" * 5] * 3 + ["<s>" + "p" * 20] * 4
    assert "".join(answer[:-1] for _, _, answer in pieces) == ("c" * 70 + "</s>") * 2
    chats = load(LONG["chats"][:1], max_length=40, too_long="split")
    expected = "<s><|start|>system\ns<|stop|>\n" + ASKED.format("q", "a" * 12)[3:]
    assert [shown(chats, index) for index in range(len(chats))] == [[expected]] * 3
    pieces, lost = split_paths([TokenPath(np.arange(7), np.array([-100, -100, 2, 3, 4, -100, 6]))], 4)
    assert ([piece.tokens.tolist() for (piece,) in pieces], lost) == ([[0, 1, 2, 3], [0, 1, 4], [5, 6]], 0)


def test_the_cache_is_keyed_to_content_and_settings_and_repeats_its_notices(load, monkeypatch, caplog):
    rows, settings = LONG["answers"], {"max_length": 41, "too_long": "drop"}
    first = load(rows, **settings)
    others = [load(rows[1:], **settings), load(rows), load(rows, small_tokenizer(CHATML + " "), **settings)]
    assert len({store.folder for store in (first, *others)}) == 4
    monkeypatch.setattr(CausalReading, "records", None)
    again = load(rows, name="renamed.jsonl", **settings)
    assert again.folder == first.folder and again.where(0).endswith("renamed.jsonl, row 4")
    assert "renamed.jsonl: 3 samples are over" in caplog.text


def test_held_out_rows_share_no_source_with_the_rest_and_survive_a_loaders_worker(load):
    store = load([{"text": str(n) * (50 + n)} for n in range(10)], max_length=20, too_long="split")
    train, sets = pickle.loads(pickle.dumps(hold_out(store, Data(eval_share=0.3), seed=0)))
    held = sets[""]
    assert len(train) + len(held) == len(store)
    assert len(set(held.sources[:, 1])) == 3 and not set(held.sources[:, 1]) & set(train.sources[:, 1])
    assert held.lengths.tolist() == [len(held[index]["input_ids"]) for index in range(len(held))]


def test_every_shared_text_file_reads_as_it_is(shared_data):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    encoder = ExampleTokenizer(tokenizer, len(tokenizer))
    names = ["dialogue-state", "replies", "math", "math-preferences", "math-rollouts"]
    for name in [*(f"{name}.jsonl" for name in names), "instructions.json", "tool-calls-sharegpt.json"]:
        path = shared_data / name
        text = path.read_text(encoding="utf-8")
        count = len(json.loads(text)) if path.suffix == ".json" else text.count("\n")
        if name == "math-rollouts.jsonl":
            count = sum(json.loads(line)["reward"] for line in text.splitlines())
        reading = CausalReading(Data(train=str(path)), encoder)
        examples = [example for _, (example,) in reading.examples()]
        assert len(examples) == count
        for example in examples[:20]:
            (part,) = encoder.paths(example)
            assert part.labels[-1] == tokenizer.eos_token_id
            turns = sum(m["role"] == "assistant" for m in example.messages) if isinstance(example, Chat) else 1
            assert (part.labels == tokenizer.eos_token_id).sum() == turns
