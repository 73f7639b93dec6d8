"""A file that has been through ``datasets`` or pandas gives the tokens of the JSON Lines that it came from."""

import json
import random

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from snugpack import SnugpackError
from snugpack.data.causal_reading import CausalReading
from snugpack.data.files.reprs import from_repr
from snugpack.data.tokens import ExampleTokenizer
from snugpack.settings.data import Data
from tests.words import small_tokenizer, write_rows

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|stop|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
WORDS = [
    "yes",
    "007",
    "NA",
    "1.50",
    "it's",
    '"so"',
    "a,b",
    "a;b",
    "é/中",
    "x\ny",
    "x\r\ny",
    "\\n",
    "[1 2]",
    "text",
    "None",
]
KEYS = ["port", "day", "size", "open"]


def text(rng):
    return " ".join(["so", *rng.choices(WORDS, k=rng.randint(1, 3))])


def turns(rng, count):
    return [{"role": ("user", "assistant")[n % 2], "content": text(rng)} for n in range(count)]


def plain(rng):
    return {"prompt": text(rng), "completion": text(rng)}


def alpaca(rng):
    return {"instruction": text(rng), "output": text(rng), **rng.choice([{}, {"input": text(rng)}])}


def chat(rng):
    messages = turns(rng, rng.choice([2, 4]))
    if len(messages) == 4 and rng.random() < 0.5:
        messages[1]["weight"] = 0
    return {"messages": messages}


def parts(rng):
    messages = turns(rng, 2)
    if rng.random() < 0.5:
        messages[0]["content"] = [{"type": "text", "text": text(rng)}]
    return {"messages": messages}


def calls(rng):
    """Two keys that are always there come first, since a struct has one order of keys for all its rows."""
    values = {"port": text(rng), "day": rng.randint(0, 9), rng.choice(KEYS[2:]): [rng.choice([0.5, 2.25])]}
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in values}}
    call = {"type": "function", "function": {"name": "tide", "arguments": values}}
    return {
        "tools": [{"type": "function", "function": {"name": "tide", "description": text(rng), "parameters": schema}}],
        "messages": [*turns(rng, 1), {"role": "assistant", "content": "", "tool_calls": [call]}],
    }


def pairs(rng):
    return {"prompt": turns(rng, 1), "chosen": turns(rng, 2)[1:], "rejected": [{"role": "assistant", "content": "no"}]}


def blocks(rng):
    use = {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": text(rng)}}
    said = [[{"type": "text", "text": text(rng)}], [{"type": "text", "text": text(rng)}, use]]
    return {"messages": [message | {"content": own} for message, own in zip(turns(rng, 2), said, strict=True)]}


def ids(rng):
    tokens = [rng.randrange(4, 300) for _ in range(rng.randint(3, 40))]
    return {"input_ids": tokens, "labels": [-100, *tokens[1:]]}


def exports(rows, source):
    """Each way of saving the rows, as a file's name and what writes it."""
    loaded = datasets.Dataset.from_json(str(source), cache_dir=str(source.parent / "arrow"))
    frame = pd.read_json(source, lines=True, dtype=False)
    frame.index = frame.index * 2 + 1  # as after a filter
    ways = {
        "loaded": loaded.save_to_disk,
        "loaded.parquet": loaded.to_parquet,
        "loaded.jsonl": loaded.to_json,
        "loaded.csv": loaded.to_csv,
        "frame.csv": frame.to_csv,
        "frame.xlsx": frame.replace("\r", "_x000D_", regex=True).to_excel,  # as Excel keeps a carriage return
        "frame.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        **{
            f"{form}.json": lambda path, form=form: frame.to_json(path, orient=form)
            for form in ("columns", "index", "split")
        },
        "twice.csv": lambda path: pd.read_csv(source.with_name("frame.csv"), dtype=str, na_filter=False).to_csv(path),
    }
    if not any(isinstance(message["content"], list) for row in rows for message in row.get("messages", ())):
        structs = source.with_name("structs.parquet")  # which cannot mix strings with lists
        ways[structs.name] = frame.to_parquet
        ways["structs.csv"] = lambda path: pd.read_parquet(structs).to_csv(path)
        ways["structs.jsonl"] = lambda path: pd.read_parquet(structs).to_json(path, orient="records", lines=True)
    return ways


def trained(path, pairs=False, **settings):
    tokenizer = small_tokenizer(TEMPLATE)
    reading = CausalReading(Data(train=str(path), **settings), ExampleTokenizer(tokenizer, len(tokenizer)), pairs=pairs)
    samples = (sample for record in reading.records() for sample in record.samples)
    return [(tokenizer.decode(path.tokens), path.labels.tolist()) for sample in samples for path in sample.paths]


@pytest.mark.parametrize("draw", [plain, alpaca, chat, parts, calls, blocks, pairs, ids])
def test_an_exported_file_gives_the_tokens_of_its_source(tmp_path, draw):
    rng = random.Random(draw.__name__)
    rows = [draw(rng) for _ in range(8)]
    source = write_rows(tmp_path / "source.jsonl", rows)
    expected = trained(source, draw is pairs)
    assert len(expected) >= len(rows)
    for name, write in exports(rows, source).items():
        write(str(tmp_path / name))
        assert trained(tmp_path / name, draw is pairs) == expected, name


@pytest.mark.parametrize(
    ("answers", "text", "notice"),
    [
        ([{"n": 1}, {"n": 2.5}], '{"n": 1.0}', "completion has whole numbers stored as fractions"),
        (
            [{"a": None, "b": 1}, {"a": 2, "b": 1}],
            '{"b": 1}',
            "completion has objects that were given each other's keys",
        ),
        ([{"a": None, "b": 1}], '{"a": null, "b": 1}', None),
        ([pd.Timestamp("2024-01-31")], "2024-01-31", None),
        (pyarrow.array([0.1], pyarrow.float32()), "0.1", None),
        (pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())), '{"a": 1}', None),
    ],
)
def test_what_parquet_has_lost_stops_the_run_if_it_is_trained(tmp_path, caplog, answers, text, notice):
    table = pyarrow.table({"prompt": ["a"] * len(answers), "completion": answers, "score": [1.0] * len(answers)})
    parquet.write_table(table, tmp_path / "a.parquet")
    if notice:
        with pytest.raises(SnugpackError, match=f"{notice}.*data.as_stored=true"):
            trained(tmp_path / "a.parquet")
    assert trained(tmp_path / "a.parquet", chat=False, as_stored=bool(notice))[0][0] == f"<s>a{text}</s>"
    assert not caplog.text


def test_an_answer_that_python_printed_is_trained_only_if_asked(tmp_path):
    pd.DataFrame([{"prompt": "a", "completion": {"x": True}}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(SnugpackError, match="row 2: completion holds an object as Python prints it"):
        trained(tmp_path / "a.csv")
    assert trained(tmp_path / "a.csv", chat=False, as_stored=True)[0][0] == "<s>a{'x': True}</s>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"type": "text", "text": "a"}], "completion": "b", "chat_template_kwargs": {"tools_on": None}},
        {"contents": [{"role": role, "parts": [{"text": "a"}]} for role in ("user", "model")]},
        {"input": {"messages": [{"role": "user", "content": "a"}]}, "output": "b"},
    ],
)
def test_structures_that_python_printed_are_read_without_a_notice(tmp_path, caplog, row):
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    assert trained(tmp_path / "a.csv") == trained(write_rows(tmp_path / "a.jsonl", [row])) and not caplog.text


@pytest.mark.parametrize("heading", ["body", "What was said?"])
def test_a_cell_beside_the_index_of_pandas_does_not_displace_the_header(tmp_path, heading):
    pd.DataFrame({heading: ["text", "a"]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(SnugpackError, match=f"no known layout has the columns {heading.lower()[:4]}"):
        trained(tmp_path / "a.csv")


def test_a_list_that_numpy_has_shortened_is_refused(tmp_path):
    pd.DataFrame({"input_ids": [np.arange(2000) % 300]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(SnugpackError, match="row 2: input_ids has lost its middle"):
        trained(tmp_path / "a.csv")


@pytest.mark.parametrize("text", ["[__import__('os')]", "[1, 2", "{'a' 1}", "[1] 2", "{'a':}", "['\\x']", "[']"])
def test_a_printed_value_is_parsed_and_never_run(text):
    with pytest.raises(ValueError):
        from_repr(text)


def test_json_lines_keep_their_own_nulls_and_quotes(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": None}}}
    messages = [
        {"role": "user", "content": '"a"', "tool_calls": None},
        {"role": "assistant", "content": '"b"', "tool_calls": [call]},
    ]
    ((text, _),) = trained(write_rows(tmp_path / "a.jsonl", [{"messages": messages}]))
    assert '"a"' in text and f'"b"{json.dumps(call["function"])}' in text
