import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from snugpack import SnugpackError
from snugpack.recipe import read_recipe
from snugpack.run.folder import write_recipe
from tests.words import command, model_folder, questions, refusal, write_rows


def test_overrides_win_over_the_file_and_values_take_their_keys_types(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_text(
        "\ufeffmodel:\n  name: 007\n  lora: {rank: 4, targets: [q_proj]}\n  config: {rms_norm_eps: 1e-6}\n"
        "packing:\n  mode: off\n  budget: 100\ndata:\ntraining:\n  learning_rate: 2e-5\n  save_strategy: no\n",
        encoding="utf-8",
    )
    words = ["packing.budget=null", "--training.max_steps=1e3", "training.bf16=False", "prompt=a: ${b} = [c"]
    words += ["training.report_to=tensorboard,wandb", "training.lr_scheduler_kwargs.num_cycles=2", "data.too_long=Drop"]
    recipe = read_recipe([str(path), *words])
    assert (recipe.model.name, recipe.model.lora.targets, recipe.model.config) == (
        "007",
        ["q_proj"],
        {"rms_norm_eps": 1e-6},
    )
    assert (recipe.packing.mode, recipe.packing.budget, recipe.data.too_long) == ("off", None, "drop")
    assert recipe.prompt == "a: ${b} = [c"
    assert recipe.training == {
        "learning_rate": 2e-5,
        "save_strategy": "no",
        "max_steps": 1000,
        "bf16": False,
        "report_to": ["tensorboard", "wandb"],
        "lr_scheduler_kwargs": {"num_cycles": 2},
    }


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("packing.budgte=5", r"Unknown key packing\.budgte\. Did you mean packing\.budget\?"),
        ("training.learning_rat=1", r"Did you mean training\.learning_rate\?"),
        ("max_steps=1", r"Did you mean training\.max_steps\?"),
        ("modle.name=x", r"Unknown key modle\.name\. Did you mean model\.name\?"),
        ("packing.mode=fast", "one of auto, tree, flat, off"),
        ("packing.budget=0", "1 or more"),
        ("model.lora.alpha=0", "above 0. It scales"),
        ("data.eval_share=1", "0 or more and below 1"),
        ("task=sfft", "one of sft, dpo"),
        ("training.max_steps=1.5", "a whole number"),
        ("training.learning_rate=0,001", "a number"),
        ("training.learning_rate=nan", "a number"),
        ("model=x", "model is a section"),
        ("missing.yaml", "neither a recipe file nor KEY=VALUE"),
    ],
)
def test_a_bad_override_is_named(word, message):
    with pytest.raises(SnugpackError, match=message):
        read_recipe([word])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\tname: x\n", "line 2: not valid YAML"),
        ("model: {name: a}\nmodel: {name: b}\n", "line 2: the key model appears twice"),
        ("- a\n", "must hold keys and values"),
        ("a: &a [*a]\n", "nests more than 16"),
        (
            "a: &a [x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x,x]\nb: &b [" + "*a," * 30 + "]\nc: [" + "*b," * 30 + "]",
            "10,000",
        ),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(SnugpackError, match=message):
        read_recipe([str(tmp_path / "r.yaml")])


def test_null_gives_a_key_its_default(tmp_path):
    (path := tmp_path / "r.yaml").write_text("model: {lora: {rank: 4}}\ntraining: {learning_rate: 1, seed: ~}")
    assert read_recipe([str(path), "model.lora.rank=null", "training.learning_rate=null"]) == read_recipe([])


@pytest.mark.parametrize("words", [["--help"], ["train", "packing.budget=none at all"]])
def test_help_and_a_bad_value_do_not_wait_for_torch(words):
    code = (
        "import sys; from snugpack.cli import main\n"
        "try: main()\n"
        "finally: print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True).stdout.endswith("[]\n")


TEXTS = ["007", "1.10", "1e3", "false", "No", "null", "~", "None", "", " a", "a,b", "[a]", "{a: b}", "two\nlines"]


@pytest.mark.parametrize("text", TEXTS)
def test_a_quoted_value_stays_text_and_is_saved_as_text(text, tmp_path):
    fields = {"data": {"template_args": {"a": text, "b": [text]}, "split_by": text, "eval_share": 0.5}}
    fields |= {"diffusion": {"caption": text}, "training": {"run_name": text}, "gist": {"offer": text}}
    (tmp_path / "r.yaml").write_text(json.dumps(fields))
    recipe = read_recipe([str(tmp_path / "r.yaml")])
    write_recipe(tmp_path, recipe)
    for one in recipe, read_recipe([str(tmp_path / "recipe.yaml")]):
        found = one.data.split_by, one.diffusion.caption, one.training["run_name"], one.gist.offer
        assert one.data.template_args == {"a": text, "b": [text]} and found == (text,) * 4
        assert {type(value) for value in found} == {str}


def test_a_quoted_number_serves_a_key_that_takes_no_text(tmp_path):
    (tmp_path / "r.yaml").write_text("training: {learning_rate: '2e-5', bf16: 'false'}")
    assert read_recipe([str(tmp_path / "r.yaml")]).training == {"learning_rate": 2e-5, "bf16": False}


@pytest.mark.parametrize("start", ["a: [" + "1," * 30_000, "a: " + "[" * 30])
def test_a_recipe_past_its_limits_is_refused_before_its_end_is_read(start, tmp_path):
    (tmp_path / "r.yaml").write_text(start + " " * 2000 + "\n1, 'no end")
    with pytest.raises(SnugpackError, match="over 10,000 values, or nests more than 16"):
        read_recipe([str(tmp_path / "r.yaml")])


def test_a_tilde_is_the_home_folder_in_paths_and_nowhere_else(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "r.yaml").write_text("model: {cache_dir: ~/hub}\ndata: {eval: ~}\ntraining: {deepspeed: ~/zero.json}")
    recipe = read_recipe(["~/r.yaml", "data.train=~/a.csv,~/b.csv", "pack.out=~/p.parquet", "prompt=~/a"])
    paths = recipe.model.cache_dir, recipe.training["deepspeed"], *recipe.data.train, recipe.pack.out
    assert list(map(Path, paths)) == [tmp_path / name for name in ("hub", "zero.json", "a.csv", "b.csv", "p.parquet")]
    assert (recipe.prompt, recipe.data.eval) == ("~/a", None)


@pytest.mark.parametrize("name", ["a,b.csv", "[v2] rows [1]", "[ab]*.csv"])
def test_a_files_name_or_a_glob_is_no_list(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "*" not in name:
        Path(name).touch()
    assert read_recipe([f"data.train={name}"]).data.train == name


def test_the_version_is_the_installed_packages():
    assert command("--version").stdout == f"snugpack {version('snugpack')}\n"


def test_an_empty_value_leaves_a_key_unset_unless_it_takes_free_text(tmp_path):
    (tmp_path / "r.yaml").write_text("model: {quantize: '', lora: {rank: 'null'}}\ndata: {chat_template: ''}")
    assert read_recipe([str(tmp_path / "r.yaml")]) == read_recipe([])


def test_a_null_in_the_models_configuration_is_saved(tmp_path):
    write_recipe(tmp_path, read_recipe(["model.config.sliding_window=null"]))
    assert read_recipe([str(tmp_path / "recipe.yaml")]).model.config == {"sliding_window": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {config: {rms_norm_eps: '1e-5'}}", "model.config: .*rms_norm_eps.*without quotes"),
        ("training: {lr_scheduler_type: cosine_with_min_lr}", "lr_scheduler_kwargs: .*min_lr"),
        ("training: {lr_scheduler_type: cosine_with_min_lr, lr_scheduler_kwargs: {min_lr: '1e-6'}}", "without quotes"),
        ("training: {lr_scheduler_type: cosine, lr_scheduler_kwargs: '{cycles: 2}'}", "lr_scheduler_kwargs: .*cycles"),
        ("training: {seed: -1}", "training.seed=-1 must be 0 or more"),
    ],
)
def test_a_value_that_transformers_would_stumble_on_is_named(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    words = f"model.name={model_folder(tmp_path / 'm')}", f"data.train={write_rows(tmp_path / 'a.jsonl', questions(3))}"
    assert re.search(message, refusal("plan", tmp_path / "r.yaml", *words))
