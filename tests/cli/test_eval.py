from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.words import figures, model_folder, refusal, write_rows

ROWS = [{"prompt": f"question {n}", "completion": ["yes", "no", "hello"][n % 3]} for n in range(9)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on the first rows, through the chat template."""
    folder = tmp_path_factory.mktemp("eval")
    words = f"model.name={model_folder(folder / 'base')}", f"data.train={write_rows(folder / 'rows.jsonl', ROWS[:5])}"
    words += "data.chat=true", "data.eval_share=0.2", "training.learning_rate=0.01", "training.max_steps=40"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGPACK_CACHE", str(folder / "cache"))
        return figures("train", *words, "training.use_cpu=true", f"training.output_dir={folder / 'out'}")


def stock_scores(folder, prompt, completion):
    """The answer's log-probabilities, and whether greedy decoding writes it."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True).input_ids
    answer = tokenizer(f"{completion}<|stop|>", add_special_tokens=False).input_ids
    logprobs = model(torch.tensor([asked + answer])).logits[0, len(asked) - 1 : -1].log_softmax(-1)
    written = model.generate(torch.tensor([asked]), max_new_tokens=8)[0, len(asked) :].tolist()
    return logprobs[range(len(answer)), answer].detach(), written == answer


def test_eval_gives_the_loss_and_the_greedy_matches_of_the_stock_model(run, tmp_path):
    rows = write_rows(tmp_path / "test.jsonl", ROWS)
    scores = figures("eval", f"model.name={run['output_dir']}", f"data.eval={rows}", "packing.budget=40")
    logprobs, matched = zip(*(stock_scores(run["output_dir"], **row) for row in ROWS), strict=True)
    assert 0 < scores["exact_matches"] == sum(matched) < scores["samples"] == len(ROWS)
    assert scores["first_misses"] == [f"{rows}, row {n}" for n, right in enumerate(matched, 1) if not right]
    assert scores["loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-5)


def test_a_runs_recipe_is_evaluated_on_the_rows_that_it_held_out(run):
    scores = figures("eval", Path(run["output_dir"], "recipe.yaml"))
    assert scores["samples"] == 1 and scores["loss"] == pytest.approx(run["eval_loss"], rel=1e-5)
    every = Path(run["output_dir"]).with_name("rows.jsonl")
    assert figures("eval", Path(run["output_dir"], "recipe.yaml"), f"data.eval={every}")["samples"] == 5


def test_a_classifier_is_evaluated_without_the_unlabelled_rows_that_training_skipped(tmp_path):
    tiny_encoder("bert", AutoModelForMaskedLM).save_pretrained(tmp_path / "bert")
    tiny_tokenizer().save_pretrained(tmp_path / "bert")
    rows = [{"text": f"good w{n}", "label": n % 4 - 1} for n in range(12)]
    words = f"model.name={tmp_path / 'bert'}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
    words += "data.eval_share=0.3", "training.max_steps=1", "training.learning_rate=0.1", "training.use_cpu=true"
    trained = figures("train", "task=classify", *words, f"training.output_dir={tmp_path / 'out'}")
    scores = figures("eval", tmp_path / "out/recipe.yaml")
    assert (scores["loss"], scores["exact_match"]) == pytest.approx((trained["eval_loss"], trained["eval_accuracy"]))


def test_pairs_are_scored_by_their_chosen_answer_and_by_which_is_likelier(run, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in ROWS[:3]]
    scores = figures(
        "eval", "task=dpo", f"model.name={run['output_dir']}", f"data.eval={write_rows(tmp_path / 'p.jsonl', pairs)}"
    )
    good, bad = (
        [stock_scores(run["output_dir"], p["prompt"], p[side])[0] for p in pairs] for side in ("chosen", "rejected")
    )
    assert scores["loss"] == pytest.approx(-torch.cat(good).mean().item(), rel=1e-5)
    assert 0 < scores["chosen_likelier"] == sum(bool(a.sum() > b.sum()) for a, b in zip(good, bad, strict=True)) / 3 < 1


@pytest.mark.parametrize("name", ["generate", "eval", "merge"])
def test_a_run_that_has_saved_nothing_is_not_mistaken_for_its_base(run, tmp_path, name):
    (recipe := tmp_path / "recipe.yaml").write_bytes(Path(run["output_dir"], "recipe.yaml").read_bytes())
    assert "has not finished" in refusal(name, recipe, f"training.output_dir={tmp_path}")
