import json
import os

import datasets
import pytest

from snugpack import SnugpackError
from snugpack.data.files.find import source_of
from snugpack.data.files.packs import write_packs
from snugpack.recipe import read_recipe
from snugpack.settings.data import Data


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names, folder="d"):
    """Each file's one row is its own name."""
    for name in names:
        os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
        with open(path, "w") as file:
            file.write(json.dumps({"text": name}) if ".json" in name else name)


def read(split="train", **settings):
    return [row.text("text") for row in source_of(Data(**settings), split).rows(["text"])]


@pytest.mark.parametrize(
    ("training", "held"),
    [
        ("train_data.jsonl", "test_data.jsonl"),
        ("data.train.jsonl", "data.test.jsonl"),
        ("train_sft.jsonl", "test_sft.jsonl"),
        ("train (1).jsonl", "test (1).jsonl"),
        ("data.jsonl", "test.jsonl"),
        ("MathTrain.json", "MathVal.json"),
        ("trainset.jsonl", "devset.jsonl"),
        ("train_val.jsonl", "holdout.jsonl"),
        ("train/test_cases.jsonl", "test/cases.jsonl"),
        ("train_test_split/train-00000-of-00001.jsonl", "train_test_split/test-00000-of-00001.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("wiki.txt", "wiki_test.txt"),
        ("mytrain.jsonl", "mytest.jsonl"),
        ("data.jsonl", "held-out.jsonl"),
        ("notice.jsonl", "validate.jsonl"),
        ("latest_contest.jsonl", "eval.jsonl"),
    ],
)
def test_a_folder_keeps_its_held_out_part_from_training(training, held):
    make(training, held)
    assert (read(train="d"), read("eval", eval="d")) == ([training], [held])


def test_documents_named_for_their_subject_are_no_splits(caplog):
    make(*(names := ["blood_test.txt", "dev_notes.md", "train_times.txt"]))
    assert read(train="d") == names and not caplog.text


def test_what_may_be_a_copy_stops_the_run_unless_every_file_is_asked_for():
    make("a.json", "a.jsonl", "notes.txt")
    with pytest.raises(SnugpackError, match=r"a\.json may be a copy of a\.jsonl"):
        read(train="d")
    assert len(read(train="d", every_file=True)) == 3


def test_a_folder_without_the_part_asked_for_is_refused():
    make("train.jsonl", "extra.jsonl")
    make("test.jsonl", folder="e")
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})).save_to_disk("saved")
    for folder in "d", "saved":
        with pytest.raises(SnugpackError, match="has no validation or test split"):
            read("eval", eval=folder)
    with pytest.raises(SnugpackError, match="has no train split"):
        read(train="e")


@pytest.mark.parametrize("name", ["d", "d/**/*", "d/*"])
def test_what_a_run_wrote_is_not_read_as_data(tmp_path, monkeypatch, name):
    make("a.jsonl", "out/recipe.yaml", "out/results.json", "out/checkpoint-5/state.txt", "cache/text/1/facts.json")
    make("snugpack.json", "config.json", "merges.txt")
    monkeypatch.setenv("SNUGPACK_CACHE", "d/cache")
    write_packs(tmp_path / "d" / "packs.parquet", [], capacity=4, pad_id=None, files=[])
    assert source_of(Data(train=name)).files == [os.path.join("d", "a.jsonl")]


def test_links_are_followed_once():
    make("a.jsonl")
    make("b.jsonl", folder="elsewhere")
    make("c.jsonl", folder=".")
    for link, target in ("more", "../elsewhere"), ("again", "../elsewhere"), ("loop", "."), ("up", ".."):
        os.symlink(target, f"d/{link}")
    assert read(train="d") == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("[d/b.jsonl, d/a.jsonl]", ["b.jsonl", "a.jsonl"]),
        ("d/b.jsonl,d/sub", ["b.jsonl", "sub/c.jsonl"]),
        ("d/?.jsonl", ["a.jsonl", "b.jsonl"]),
        ("d/**/[bc].jsonl", ["b.jsonl", "sub/c.jsonl"]),
        ("[~/a.jsonl, ~/s*/*.jsonl, d/a.jsonl]", ["a.jsonl", "sub/c.jsonl"]),
        ("d/x,y.txt", ["x,y.txt"]),
        ("d/[v2] z/*.txt", ["[v2] z/z.txt"]),
    ],
)
def test_a_list_or_a_glob_names_files_in_order(tmp_path, monkeypatch, typed, expected):
    make("a.jsonl", "b.jsonl", "sub/c.jsonl", "x,y.txt", "[v2] z/z.txt")
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "d"))
    data = read_recipe([f"data.train={typed}"]).data
    assert read(train=data.train) == expected
    assert data.stem and not set(data.stem) & set("*?/")


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(SnugpackError, match="no data file matches"):
        read(train="d/*.jsonl")


@pytest.mark.parametrize("name", ["d", "d/*.jsonl"])
def test_the_file_to_evaluate_on_is_left_out_of_a_folder_or_a_glob(name, caplog):
    make("a.jsonl", "b.jsonl")
    assert read(train=name, eval="d/b.jsonl") == ["a.jsonl"]
    assert not caplog.text


@pytest.mark.parametrize(("train", "held"), [("d", "d"), ("d/a.jsonl", "d"), ("d", "d/*.jsonl")])
def test_a_folder_or_a_glob_to_evaluate_on_may_not_hold_what_is_trained(train, held):
    make("a.jsonl")
    with pytest.raises(SnugpackError, match=r"includes d.a\.jsonl, which data\.train trains on"):
        read("eval", train=train, eval=held)
    assert read("eval", train="d/a.jsonl", eval="d/a.jsonl") == ["a.jsonl"]
