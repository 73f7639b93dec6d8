import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from snugpack.gist.embeddings import add_rows
from snugpack.gist.inference.model import load_checkpoint
from snugpack.models import load_base
from snugpack.recipe import read_recipe
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from tests.gist.kit import MODES, make_formatter, make_model

RECIPES = Path(__file__).parents[2] / "recipes"
EXAMPLES = RECIPES.with_name("examples")
BRIEF = "generate.max_new_tokens=2"


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_trains_and_its_checkpoint_scores_as_in_training(cli, train, sgd, mode, rank):
    """Training computes the loss in a forest, and `gist eval` from the compressed cache of the reloaded model."""
    turn = MODES.index(mode) + rank // 2
    words = [f"gist.mode={mode}", f"model.lora.rank={rank}", f"gist.reconstruct={turn % 2}", f"data.eval={sgd}"]
    out = train(*words, base="tied" if turn % 4 < 2 else "untied")
    results = json.loads((out / "results.json").read_text())
    scores = cli("gist", "eval", f"model.name={out}", f"data.train={sgd}", BRIEF)
    assert (scores["mode"], scores["samples"], scores["parse_failures"]) == (mode, 4, 4)
    assert scores["answer_loss"] == pytest.approx(results["eval_loss"], abs=1e-4)
    assert results["eval_loss"] < results["eval_loss_before"]


@pytest.mark.parametrize("spare", [0, 10])
def test_new_rows_start_at_the_mean_of_the_old_ones(spare):
    scheme = (formatter := make_formatter("hd")).scheme
    model = make_model(scheme.slot_gist + spare)
    old = [layer.weight[: scheme.slot_gist].clone() for layer in (model.model.embed_tokens, model.lm_head)]
    add_rows(model, scheme, formatter.tokenizer)
    for layer, rows in zip((model.model.embed_tokens, model.lm_head), old, strict=True):
        assert torch.equal(layer.weight[: len(rows)], rows)
        torch.testing.assert_close(layer.weight[scheme.tokens], rows.mean(0).expand(3, -1))


@pytest.mark.parametrize("base", ["tied", "untied"])
def test_under_lora_the_new_rows_train_and_the_old_ones_stay(train, bases, base):
    out = train("model.lora.rank=2", "model.lora.merge=true", "gist.reconstruct=1", base=base)
    before, (after, formatter) = (
        load_base(Model(name=str(bases[base]))),
        load_checkpoint(Model(name=f"{out}/merged"), Gist()),
    )
    assert all("lora_" in name or "trainable_tokens" in name for name in load_file(out / "adapter_model.safetensors"))
    for name in "model.embed_tokens.weight", "lm_head.weight":
        old, new = before.get_parameter(name), after.get_parameter(name).cpu()
        assert torch.equal(new[: len(old)], old.float())
        assert ((new[formatter.scheme.tokens] - old.mean(0)).abs().amax(1) > 1e-3).all()


def test_an_adapter_on_random_weights_can_be_loaded_again(cli, train, sgd):
    out = train("model.init=random", "model.config.hidden_size=16", "model.lora.rank=2", f"data.eval={sgd}")
    scores = cli("gist", "eval", out / "recipe.yaml", BRIEF)
    assert scores["answer_loss"] == pytest.approx(json.loads((out / "results.json").read_text())["eval_loss"], abs=1e-4)


def test_a_checkpoint_runs_and_resumes_only_under_its_own_mask(cli, checkpoint, train, sgd):
    for folder in checkpoint, checkpoint / "checkpoint-1":
        refusal = cli.refusal("gist", "eval", f"model.name={folder}", f"data.train={sgd}", "gist.mode=slots")
        assert "trained with gist.mode=hd" in refusal
    resumed = [checkpoint / "recipe.yaml", "training.resume_from_checkpoint=true", "gist.mode=off"]
    assert "trained with gist.mode=hd" in cli.refusal("train", *resumed)
    fixed = train("gist.mode=gist", "training.gist.num_gist_tokens=2")
    assert "trained with gist.k=2" in cli.refusal("gist", "eval", fixed / "recipe.yaml", "gist.k=3")


def test_a_model_without_gists_or_maskable_attention_is_refused(cli, bases, sgd, tmp_path):
    data = f"data.train={sgd}"
    assert "was not trained with gists" in cli.refusal("gist", "eval", f"model.name={bases['tied']}", data)
    words = ["task=gist", f"model.name={bases['mamba']}", data, f"training.output_dir={tmp_path}"]
    assert "has to mask attention" in cli.refusal("train", *words)


def test_the_papers_override_names_are_understood():
    words = ["training.gist.add_ctg_val_gist_token=False", "training.gist.inbatch_reconstruct_ratio=0.3"]
    words += ["training.gist.num_gist_tokens=4", "--training.eval_on_test=true", "wandb.tag=x", "model.cache_dir=c"]
    recipe = read_recipe([str(RECIPES / "gist-llama-7b.yaml"), *words])
    assert recipe.gist == Gist(mode="slots", reconstruct=0.3, k=4, eval_on_test=True)
    assert json.loads((RECIPES.parent / recipe.training["deepspeed"]).read_text())["zero_optimization"]["stage"] == 3


def test_the_debug_recipe_makes_its_own_data(cli, bases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [RECIPES / "gist-debug.yaml", "wandb.group=g", "wandb.run=r"]
    assert cli("train", *words, f"model.name={bases['tied']}", "training.max_steps=2")["output_dir"] == "exp/g/r"
    scores = cli("gist", "eval", *words, "gist.eval_samples=3", BRIEF)
    assert (scores["model"], scores["split"], scores["samples"]) == ("exp/g/r", "toy-dev", 3)


def test_plan_counts_calls_and_reports_turns_without_one(cli, bases):
    figures = cli("plan", "task=gist", f"model.name={bases['tied']}", f"data.train={EXAMPLES}/gist-calls.jsonl")
    assert figures["samples"] == 3 and "3 samples; 2 assistant turns make no call" in cli.notices
    assert figures["computed_tokens"]["tree"] < figures["computed_tokens"]["flat"] == figures["tokens"]
