import json
from pathlib import Path

import pytest

from snugpack import SnugpackError
from snugpack.gist.data.sources import read_cases
from snugpack.gist.data.splits import evaluation_cases, training_cases
from snugpack.recipe import read_recipe
from snugpack.settings.data import Data
from tests.gist.kit import RECORDS

CALLS = Path(__file__).parents[2] / "examples" / "gist-calls.jsonl"


def cases_of(path, seed=0):
    return read_cases(str(path), Data(), split="train", seed=seed)


def test_each_call_is_a_sample_with_the_dialogue_before_it():
    first, second, third = cases_of(CALLS)
    assert first.dialogue == "USER: I need a table for two. SYSTEM: In which city? USER: York, on the terrace."
    assert first.tool.signature.read(first.answer) == {"city": "York", "seats": 2, "area": "terrace"}
    assert (second.tool.signature.name, third.tool.signature.name, third.uid) == ("order_shirt", "book_table", "2:5")
    assert 'CALL: order_shirt {"colour": "red", "size": "large"} TOOL: Ordered.' in third.dialogue
    assert len({cases_of(CALLS, seed)[0].tool.documentation for seed in range(5)}) > 1


def test_calls_made_together_each_see_the_ones_before(tmp_path):
    row = json.loads(CALLS.read_text().splitlines()[0])
    row["messages"][-1]["tool_calls"] *= 2
    (tmp_path / "two.jsonl").write_text(json.dumps(row))
    first, second = cases_of(tmp_path / "two.jsonl")
    assert (first.uid, second.uid) == ("1:3", "1:3.1") and second.dialogue.startswith(
        f"{first.dialogue} CALL: book_table"
    )


def test_a_call_of_an_undefined_tool_names_its_row(tmp_path):
    (tmp_path / "bad.jsonl").write_text(CALLS.read_text().replace('"name": "order_shirt", "desc', '"name": "x", "desc'))
    with pytest.raises(SnugpackError, match=r"bad\.jsonl, row 2: message 2 calls order_shirt"):
        cases_of(tmp_path / "bad.jsonl")


def test_real_sharegpt_conversations_give_a_sample_for_every_call(shared_data, caplog):
    path = shared_data / "tool-calls-sharegpt.json"
    turns = [turn for row in json.loads(path.read_text()) for turn in row["conversations"]]
    calls = [json.loads(turn["value"]) for turn in turns if turn["from"] == "function_call"]
    assert [(c.tool.signature.name, c.calls[0].forms) for c in cases_of(path)] == [
        (call["name"], {name: [value] for name, value in call["arguments"].items()}) for call in calls
    ]
    assert "row 260: in the call of track_calories, [150, 350, 800] is not of type number" in caplog.text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Each file's first record has the file's name as its uid, and only train's service is A alone."""
    monkeypatch.chdir(tmp_path)
    for name in "train", "dev", "test", "v5/train", "v5/dev", "v5/test":
        path = Path("out", f"{name}.json")
        path.parent.mkdir(exist_ok=True)
        other = {"service": "A" if "train" in name else "B"}
        path.write_text(json.dumps([RECORDS[0] | {"uid": name, "service": "A"}, RECORDS[1] | other]))


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("data.train=out", "dev"),
        ("data.train=out/train.json", "dev"),
        ("data.train=out data.config_name=d3st_prompt+date_jsonInstruct --training.eval_on_test=true", "test"),
        ("data.train=out data.config_name=x5_d3st_prompt+date_jsonInstruct", "v5/dev"),
        ("data.train=out/train.json data.config_name=x5 training.eval_on_test=true", "v5/test"),
        ("data.eval=out/v5/test.json", "v5/test"),
        ("data.eval=out/dev.json training.eval_on_test=true", "test"),
    ],
)
def test_the_recipe_picks_the_split_and_the_variant(folder, words, file):
    name, cases = evaluation_cases(read_recipe(words.split()), 0)
    assert (name, cases[0].uid, [case.seen for case in cases]) == (file.replace("/", "-"), file, [True, False])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.train=out data.config_name=x2_d3st", "needs the folder out.v2"),
        ("data.train=out data.config_name=x6_d3st", "x1 to x5"),
        (f"data.train={CALLS}", "comes with no dev.json"),
        ("task=gist", "Set data.train"),
    ],
)
def test_a_split_that_is_not_there_is_not_replaced_by_another(folder, words, message):
    with pytest.raises(SnugpackError, match=message):
        evaluation_cases(read_recipe(words.split()), 0)


def test_holding_out_keeps_a_dialogue_on_one_side():
    train, held = training_cases(read_recipe([f"data.train={CALLS}", "data.eval_share=0.3"]), 0, evaluating=False)
    assert sorted([case.uid for case in side] for side in (train, held)) == [["1:3"], ["2:1", "2:5"]]


def test_a_column_of_context_reaches_the_dialogue_and_a_bad_answer_is_left_out(tmp_path):
    row = json.loads(CALLS.read_text().splitlines()[0]) | {"context": "It is sunny."}
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row | {"reward": reward}) + "\n" for reward in (0, 1)))
    (case,) = cases_of(tmp_path / "a.jsonl")
    assert "It is sunny." in case.dialogue and case.uid == "2:3"
