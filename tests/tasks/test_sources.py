import json
from collections import Counter

import pytest
from transformers import AutoModelForMaskedLM

from snugpack.errors import SnugpackError
from snugpack.gist.data.splits import training_cases
from snugpack.gist.data.toy import toy_records
from snugpack.recipe import read_recipe
from snugpack.tasks.base import find_task
from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.words import command, figures, logged, model_folder, questions, refusal, write_rows

SHORT = ["training.max_steps=2", "training.per_device_train_batch_size=4", "generate.before_and_after=0"]


def dialogues(count, turns=5):
    """One row for each turn."""
    return [
        {
            "prompt": "Track the state.\n" + "".join(f"user {n} says {t} here\n" for t in range(turn + 1)) + "State:",
            "completion": f" {turn}",
            "Dialogue": n,
        }
        for n in range(count)
        for turn in range(turns)
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    model_folder(folder / "base", max_position_embeddings=2048)
    tiny_encoder("bert", AutoModelForMaskedLM).save_pretrained(folder / "bert")
    tiny_tokenizer().save_pretrained(folder / "bert")
    write_rows(folder / "a.jsonl", questions(8))
    write_rows(folder / "b.jsonl", [{"text": f"hello number {n}"} for n in range(10)])
    write_rows(folder / "turns.jsonl", dialogues(20))
    for name, count in ("p", 6), ("q", 3):
        write_rows(
            folder / f"{name}.jsonl",
            [{"prompt": f"{name}{n}", "chosen": " yes", "rejected": " no"} for n in range(count)],
        )
    write_rows(folder / "films.jsonl", [{"text": f"good w{n}", "label": n % 2, "film": n // 4} for n in range(20)])
    write_rows(folder / "more.jsonl", [{"text": f"bad w{n}", "label": n % 2, "film": 5 + n // 2} for n in range(8)])
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def read(*words):
    recipe = read_recipe(["model.name=base", *words])
    return find_task(recipe).data


def places(rows):
    return Counter(rows.where(index) for index in range(len(rows)))


def test_a_weight_is_how_often_each_sample_comes_however_it_is_written(tmp_path):
    (tmp_path / "r.yaml").write_text("data:\n  train: {a: a.jsonl, b: [b.*]}\n  weights:\n    a: 2.25\n    b: 0.5\n")
    epoch = places(
        read("data.train.a=a.jsonl", "data.train.b=b.jsonl", "data.weights.a=2.25", "data.weights.b=.5").train
    )
    assert sorted(times for where, times in epoch.items() if where.startswith("a")) == [2] * 6 + [3] * 2
    assert [times for where, times in epoch.items() if where.startswith("b")] == [1] * 5
    assert places(read("data.train=a.jsonl,b.jsonl", "data.weights=2.25,0.5").train) == epoch
    assert read_recipe([str(tmp_path / "r.yaml")]).data.sources() == {"a": ["a.jsonl"], "b": ["b.*"]}
    assert not read("data.train=a.jsonl,b.jsonl").sources


def test_rows_are_held_out_of_each_source_before_it_is_repeated():
    sets = read("data.train=a.jsonl,b.jsonl", "data.weights.a=3", "data.eval_share=0.25")
    assert {name: len(rows) for name, rows in sets.eval_dataset.items()} == {"a": 2, "b": 2} and len(
        sets.train
    ) == 6 * 3 + 8
    assert not any(places(rows).keys() & places(sets.train).keys() for rows in sets.eval_dataset.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.train=a.jsonl,b.jsonl data.weights=1,2,3", "3 values, but data.train has 2"),
        ("data.train.a=a.jsonl data.weights.b=2", "no source of that name, only a"),
        ("data.train.a=a.jsonl data.weights.a=0", "must be above 0"),
        ("data.train.a=a.jsonl data.weights.a=much", "takes a number"),
        ("data.train.a=a.jsonl data.train.b=[ab].jsonl", "a.jsonl is in two sources"),
        ("data.train=a.jsonl data.split_by=id", "needs data.eval_share"),
        ("data.train=turns.jsonl data.eval_share=0.1 data.split_by=dialog", "no column dialog.*dialogue"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(SnugpackError, match=message):
        read(*words.split())


def test_each_source_and_set_has_its_figures_from_plan_to_eval(tmp_path):
    data = ["data.train.a=a.jsonl", "data.train.b=b.jsonl", "data.weights.a=2"]
    sets, out = ["data.eval.x=a.jsonl", "data.eval.y=b.jsonl"], tmp_path / "out"
    plan = figures("plan", "model.name=base", *data, *sets)
    assert [(one["name"], one["samples_read"], one["samples"]) for one in plan["sources"]] == [
        ("a", 8, 16),
        ("b", 10, 10),
    ]
    assert [(one["name"], one["samples"]) for one in plan["eval_sets"]] == [("x", 8), ("y", 10)]
    run = ["train", "model.name=base", *data, f"training.output_dir={out}", "generate.before_and_after=0"]
    run += ["training.num_train_epochs=1", "training.per_device_train_batch_size=13", "early_stopping.patience=1"]
    summary = figures(*run, *sets, "training.per_device_eval_batch_size=16")
    for source in plan["sources"]:
        assert [sum(logged(out, f"{source['name']}_{n}")) for n in ("samples", "tokens")] == [
            source["samples"],
            source["tokens"],
        ]
    assert summary["eval_loss"] == pytest.approx((summary["eval_x_loss"] + summary["eval_y_loss"]) / 2)
    assert summary["eval_x_loss"] < summary["eval_x_loss_before"] and (out / "loss.png").exists()
    each = figures("eval", out / "recipe.yaml")["sets"]
    assert [one["loss"] for one in each] == pytest.approx([summary["eval_x_loss"], summary["eval_y_loss"]], rel=1e-5)
    assert each[1]["loss"] == figures("eval", f"model.name={out}", "data.eval=b.jsonl")["loss"]
    more = [*run, "training.resume_from_checkpoint=true", "training.num_train_epochs=2", "data.eval.z=b.jsonl"]
    assert "data.weights.a was 2.0, and is 3.0" in refusal(*more, "data.weights.a=3")
    assert figures(*more)["steps"] == 4


def test_dpo_scores_its_reference_on_every_set(tmp_path):
    words = ["task=dpo", "model.name=base", "data.train=p.jsonl,q.jsonl", "data.weights=1,2", "data.eval_share=0.3"]
    summary = figures("train", *words, *SHORT, f"training.output_dir={tmp_path / 'out'}")
    assert [summary[f"eval_{name}_loss_before"] for name in "pq"] == pytest.approx([0.69315] * 2, abs=1e-4)


def test_a_classifier_holds_out_whole_groups_of_each_source(tmp_path):
    words = ["task=classify", "model.name=bert", "data.train.f=films.jsonl", "data.train.m=more.jsonl"]
    words += ["data.eval_share=0.25", "data.split_by=film", *SHORT, f"training.output_dir={tmp_path / 'out'}"]
    result = command("train", *words, "--json")
    assert "not used" not in result.stderr and {"eval_f_accuracy", "eval_m_accuracy"} < json.loads(result.stdout).keys()
    rows = [json.loads(line) for line in (tmp_path / "out/predictions.jsonl").read_text().splitlines()]
    assert sorted(Counter((row["set"], (row["row"] - 1) // {"f": 4, "m": 2}[row["set"]]) for row in rows).values()) == [
        2,
        4,
    ]


@pytest.mark.parametrize("words", [[], ["data.split_by=Dialogue"], ["data.ignore=dialogue"]])
def test_a_dialogue_stays_on_one_side_whether_or_not_a_column_names_it(words, caplog):
    sets = read("data.train=turns.jsonl", "data.eval_share=0.2", *words)
    train, held = ({(row - 1) // 5 for row in rows.sources[:, 1].tolist()} for rows in (sets.train, sets.eval_dataset))
    assert len(held) == 4 and len(sets.eval_dataset) == 20 and not train & held and not caplog.text


def test_rows_that_share_only_instructions_get_no_notice(tmp_path, caplog):
    rows = [row | {"prompt": "Follow these rules. " * 9 + row["prompt"]} for row in questions(19)]
    train, held = (
        write_rows(tmp_path / name, own)
        for name, own in (("t.jsonl", rows[10:]), ("h.jsonl", rows[1:2] * 3 + rows[:1]))
    )
    read(f"data.train={train}", f"data.eval={held}")
    assert not caplog.text


def test_gists_are_held_out_by_the_column_too(tmp_path):
    file = write_rows(
        tmp_path / "calls.jsonl", [row | {"user": n // 4} for n, row in enumerate(toy_records(12, "train"))]
    )
    recipe = read_recipe(["task=gist", f"data.train={file}", "data.eval_share=0.3", "data.split_by=user"])
    held = training_cases(recipe, 0, evaluating=True)[1]
    assert len(held) == 4 and len({(int(case.where.split()[-1]) - 1) // 4 for case in held}) == 1
