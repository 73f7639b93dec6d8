import pytest

from snugpack import SnugpackError
from snugpack.recipe import read_recipe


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
