"""What leaves a run is what was trained, and nothing else. The oracle is the stock library, by itself."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    GenerationConfig,
    TrainingArguments,
    pipeline,
)

import snugpack
from snugpack.files import private_cache
from tests.tasks import every_task
from tests.words import CHATML, command, figures, logged, model_folder, questions, refusal, small_tokenizer, write_rows

LORA = "model.lora.rank=4"
ASKED = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = every_task.prepare(tmp_path_factory.mktemp("inputs"))
    write_rows(folder / "chats.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": "yes"}]}] * 2)
    return folder


@pytest.fixture(autouse=True)
def inputs(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))


def words(*more, data="rows.jsonl"):
    usual = "training.max_steps=2", "training.learning_rate=0.02", "training.use_cpu=true", "packing.budget=256"
    return "train", "model.name=llama", f"data.train={data}", *usual, *more


def stock_answer(folder):
    return pipeline("text-generation", folder)(ASKED, do_sample=False, max_new_tokens=8)[0]["generated_text"][-1]


# In the stock library.


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("weights", [[], [LORA], [LORA, "model.init=random"]])
def test_the_stock_pipeline_answers_and_stops_as_generate_does(task, weights):
    write_rows(Path("pairs.jsonl"), [{"prompt": "hello", "chosen": "yes", "rejected": "no"}] * 2)
    given = [f"task={task}", *weights, "training.max_steps=30", "training.output_dir=run"]
    figures(*words(*given, data="chats.jsonl" if task == "sft" else "pairs.jsonl"))
    own = figures("generate", "model.name=run", "prompt=hello", "generate.max_new_tokens=8")["completion"]
    assert task == "dpo" or own == "yes"
    moved = shutil.move("run", "elsewhere")
    assert stock_answer(moved)["content"] == own
    assert Path(moved, "model.safetensors").exists() == (not weights)  # or some program would load the bare base


def test_the_base_joins_an_adapter_only_if_it_is_needed_and_wanted():
    figures(*words(LORA, "data.chat=false", "training.output_dir=plain"))
    figures(*words(LORA, "model.lora.with_base=false", "training.output_dir=alone"))
    figures(*words(LORA, "training.output_dir=both"))
    assert [Path(run, "base").exists() for run in ("plain", "alone", "both")] == [False, False, True]
    assert Path("both/base/model.safetensors").samefile("llama/model.safetensors")


def test_an_adapter_with_added_tokens_loads_in_the_stock_library():
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([f"<{n}>" for n in range(30)], special_tokens=True)
    tokenizer.save_pretrained("llama")
    write_rows(Path("rows.jsonl"), [{"prompt": "hello", "completion": "<29>"}] * 2)
    figures(*words(LORA, "model.lora.merge=true", "training.output_dir=run"))
    ids = tokenizer("hello<29>", return_tensors="pt").input_ids
    adapted, merged = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("run", "run/merged"))
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("weights", [[], [LORA, "model.lora.merge=true"]])
def test_the_stock_pipeline_gives_a_classifiers_names_and_probabilities(weights):
    rows = [{"text": f"good w{n} film", "label": ("praise", "blame", "neither")[n % 3]} for n in range(9)]
    write_rows(Path("reviews.jsonl"), rows)
    given = "task=classify", "model.name=bert", "data.eval=reviews.jsonl", "training.output_dir=run"
    own = Path(figures(*words(*given, *weights, data="reviews.jsonl"))["predictions"]).read_text().splitlines()
    for folder in ["run", "run/merged"][: 1 + bool(weights)]:
        stock = pipeline("text-classification", folder)([row["text"] for row in rows])
        assert stock == [
            {"label": one["prediction"], "score": pytest.approx(one["probability"], abs=1e-5)}
            for one in map(json.loads, own)
        ]


@pytest.mark.parametrize("run", ["mlm", "gist"])
def test_the_stock_class_loads_the_very_weights_that_were_trained(run, monkeypatch):
    trainers, stock_train = [], snugpack.Trainer.train
    monkeypatch.setattr(
        snugpack.Trainer, "train", lambda self, *args: trainers.append(self) or stock_train(self, *args)
    )
    figures(*every_task.words(run, "run"), "training.max_steps=2")
    auto = AutoModelForMaskedLM if run == "mlm" else AutoModelForCausalLM
    ids = AutoTokenizer.from_pretrained("run")("good film", return_tensors="pt").input_ids
    torch.testing.assert_close(auto.from_pretrained("run")(ids).logits, trainers[0].model.eval()(ids).logits)


def test_diffusers_draws_the_picture_that_generate_does():
    figures(*every_task.words("diffusion", "run"), "training.max_steps=2")
    drawing = "diffusion.pictures.steps=2", "generate.count=1", "generate.size=16x16", "diffusion.pictures.guidance=7.5"
    (own,) = figures("generate", "model.name=run", "prompt=a cat", *drawing, "generate.seed=1")["pictures"]
    stock = diffusers.DiffusionPipeline.from_pretrained("sd")
    stock.scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config, clip_sample=False)
    stock.load_lora_weights("run")
    (picture,) = stock("a cat", 16, 16, num_inference_steps=2, generator=torch.manual_seed(1)).images
    np.testing.assert_allclose(np.asarray(Image.open(own), float), np.asarray(picture, float), atol=1)


@pytest.mark.parametrize("how", ["packs", "packs of another template", "tokens", "text"])
def test_chats_that_were_written_out_are_still_asked_through_their_template(how):
    chat = [*ASKED, {"role": "assistant", "content": "yes"}]
    template = (
        CHATML.replace("{{ m.role }}", "{{ m.role }}!").replace("assistant", "assistant!") if "other" in how else CHATML
    )
    Path("own.jinja").write_text(template)
    text = small_tokenizer().apply_chat_template(chat, tokenize=False)
    write_rows(Path("text.jsonl"), [{"text": text}])
    write_rows(Path("tokens.jsonl"), [{"input_ids": small_tokenizer()(text, add_special_tokens=False).input_ids}])
    figures("pack", "model.name=llama", "data.train=chats.jsonl", "data.max_length=64", "data.chat_template=own.jinja")
    figures(*words("training.output_dir=run", data="packs.parquet" if "packs" in how else f"{how}.jsonl"))
    asked = figures("generate", "model.name=run", "prompt=hello", "generate.max_new_tokens=1")["prompt"]
    assert asked == small_tokenizer(template).apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    assert 3 in AutoModelForCausalLM.from_pretrained("run").generation_config.eos_token_id


# The figures.


def stock_loss(folder, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), small_tokenizer()
    total = count = 0
    for row in rows:
        ids = tokenizer(row["prompt"] + row["completion"] + "</s>", return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer(row["prompt"]).input_ids), -100)
        own = int((labels != -100).sum())
        total, count = total + own * model(ids, labels=labels).loss.item(), count + own
    return total / count


UNEVEN = [row | {"completion": " no" * (1 + 20 * (n > 3))} for n, row in enumerate(questions(7))]
EVALUATED = "data.chat=false", "data.eval=uneven.jsonl", "training.output_dir=run"


@pytest.mark.parametrize(
    "more",
    [
        "training.per_device_eval_batch_size=1",
        "training.per_device_eval_batch_size=4",
        "training.dataloader_drop_last=true training.per_device_eval_batch_size=4",
        "packing.weighting=sample",
    ],
)
def test_eval_loss_is_the_mean_over_all_tokens(more):
    write_rows(Path("uneven.jsonl"), UNEVEN)
    own = figures(*words(*EVALUATED, *more.split()))["eval_loss"]
    assert own == pytest.approx(stock_loss("run", UNEVEN), rel=1e-5)
    assert own == pytest.approx(figures("eval", "model.name=run", "data.eval=uneven.jsonl")["loss"], rel=1e-5)


def test_two_processes_count_no_evaluation_row_twice():
    write_rows(Path("uneven.jsonl"), UNEVEN[2:])
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "snugpack"
    subprocess.run([*launch, *words(*EVALUATED, "training.per_device_eval_batch_size=2")], check=True, timeout=300)
    own = json.loads(Path("run/results.json").read_text())["eval_loss"]
    assert own == pytest.approx(stock_loss("run", UNEVEN[2:]), rel=1e-5)


def test_no_command_calls_a_row_held_out_that_was_trained_on():
    own = figures(*words("data.eval_share=0.3", "training.seed=7", "training.output_dir=run"))
    asked = "eval", "model.name=run", "data.train=rows.jsonl"
    assert figures(*asked, "data.eval_share=0.3")["loss"] == pytest.approx(own["eval_loss"], rel=1e-5)
    assert "held out data.eval_share=0.3" in refusal(*asked, "data.eval_share=0.5")
    both = figures(*words("data.eval=rows.jsonl", "training.output_dir=all"))
    assert both["eval_rows_trained_on"] == 9 and "held-out" not in both["answers_to"]
    assert "trained on all" in refusal("eval", "model.name=all", "data.train=rows.jsonl", "data.eval_share=0.3")
    write_rows(Path("rows.jsonl"), questions(12))
    assert "has changed since" in refusal(*asked, "data.eval_share=0.3")


def test_a_recipe_finds_its_own_run():
    for name in "ab":
        Path(name).mkdir()
        shutil.copy("rows.jsonl", name)
    recipes = {"a": ("a", 0.1), "b": ("b", 0.1), "faster": ("a", 0.2), "untrained": (".", 0.1)}
    for name, (folder, rate) in recipes.items():
        training = {"max_steps": 1, "learning_rate": rate, "use_cpu": True}
        recipe = {"model": {"name": "llama"}, "data": {"train": f"{folder}/rows.jsonl"}, "training": training}
        Path(f"{name}.yaml").write_text(json.dumps(recipe))
    runs = {name: figures("train", f"{name}.yaml")["output_dir"] for name in ("a", "b", "faster")}
    for name, folder in runs.items():
        assert figures("eval", f"{name}.yaml")["model"] == folder
        assert figures("train", f"{name}.yaml", "training.resume_from_checkpoint=true")["output_dir"] == folder
    assert "has not been trained" in refusal("eval", "untrained.yaml")


def test_a_resumed_run_keeps_its_schedule_and_its_loss():
    given = "task=dpo", "training.output_dir=run"
    figures(*words(*given, "dpo.beta=0.5", "training.lr_scheduler_type=constant", data="pairs.jsonl"))
    figures(*words(*given, "training.max_steps=4", "training.resume_from_checkpoint=true", data="pairs.jsonl"))
    rates = [one.get("learning_rate") for one in json.loads(Path("run/trainer_state.json").read_text())["log_history"]]
    assert rates.count(0.02) == 4 and "beta: 0.5" in Path("run/recipe.yaml").read_text()


# Nothing else.


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the client, which uploads into the folder ``hub``."""
    made = SimpleNamespace(repos=[], uploads=0)

    def create_repo(api, name, private, **_):
        made.repos.append((name, private, api.token))
        return SimpleNamespace(repo_id=f"someone/{name}")

    def upload_folder(api, folder_path, ignore_patterns, path_in_repo=None, **_):
        made.uploads += 1
        for name in filter_repo_objects(files_in(folder_path), ignore_patterns=ignore_patterns):
            target = Path("hub", path_in_repo or "", name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(folder_path, name), target)

    monkeypatch.setattr(HfApi, "create_repo", create_repo)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    return made


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("weights", [[], [LORA]])
def test_the_finished_folder_is_uploaded_and_holds_no_token_and_no_row(weights, hub):
    write_rows(Path("rows.jsonl"), [{"prompt": f"Jane Roe {n}", "completion": "made-up"} for n in range(4)])
    given = *weights, "training.push_to_hub=true", "training.hub_token=hf_SECRET", "training.output_dir=run"
    summary = figures(*words(*given))
    assert hub.repos == [("run", True, "hf_SECRET")] and hub.uploads == 1 and summary["uploaded"] == "someone/run"
    saved = files_in("run")
    assert files_in("hub") == {name: content for name, content in saved.items() if not name.startswith("checkpoint")}
    assert not [name for name, content in saved.items() if b"SECRET" in content or b"Jane" in content]
    assert stock_answer("hub") == stock_answer("run")
    again = figures(*words(*given, "training.resume_from_checkpoint=true"))
    assert again == summary and "Jane Roe" in again["answers"][0]["prompt"] and hub.uploads == 2


def test_checkpoints_are_uploaded_if_asked_and_a_failed_upload_loses_nothing(hub, monkeypatch):
    figures(*words("training.push_to_hub=true", "training.hub_strategy=checkpoint", "training.output_dir=run"))
    assert files_in("hub/last-checkpoint") == files_in("run/checkpoint-2")

    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(HfApi, "upload_folder", offline)
    assert "no route. The model is in next" in refusal(*words("training.push_to_hub=true", "training.output_dir=next"))
    assert Path("next/results.json").exists()


def test_the_trainer_saves_no_token():
    args = TrainingArguments("out", hub_token="hf_SECRET", use_cpu=True)
    snugpack.Trainer(model=AutoModelForCausalLM.from_pretrained("llama"), args=args).save_model()
    assert b"SECRET" not in Path("out/training_args.bin").read_bytes() and args.hub_token == "hf_SECRET"


@pytest.mark.skipif(os.name == "nt", reason="a user's cache folder is private there")
def test_only_its_owner_can_open_the_cache(monkeypatch):
    monkeypatch.setenv("SNUGPACK_CACHE", str(Path("cache").absolute()))
    Path("cache/text").mkdir(0o755, parents=True)  # as an earlier release left it
    figures(*words())
    assert private_cache("latents").exists()
    assert {folder.stat().st_mode & 0o777 for folder in Path("cache").iterdir()} == {0o700}


# The screen.


def test_a_default_run_shows_its_plan_and_its_result_and_ends_with_a_command_that_works():
    launch = sys.executable, "-m", "snugpack", *words(LORA, "training.output_dir=my run")
    shown = subprocess.run(launch, capture_output=True, text=True, check=True, timeout=300)
    starts = [line.split()[0] for line in shown.stderr.splitlines()]
    assert starts[:4] == ["Data:", "Prompts", "Training", "Plan:"] and set(starts[4:]) == {"step"}
    assert not any(word in shown.stdout + shown.stderr for word in ("forest", "budget", "layout", "Warning"))
    following = shlex.split(shown.stdout.splitlines()[-1])
    assert following[:2] == ["snugpack", "generate"] and command(*following[1:]).exit_code == 0
    assert "Layout: forest" in command(*words(), "--verbose").stderr


# An adapter and its base.


@pytest.mark.parametrize(
    "more", ["model.lora.use_dora=true", "model.config.rms_norm_eps=0.5", "data.chat_template=own.jinja"]
)
def test_the_stock_pipeline_has_the_runs_wording_and_logits_wherever_the_run_is(more):
    Path("own.jinja").write_text("hello " + CHATML)
    GenerationConfig(eos_token_id=small_tokenizer().convert_tokens_to_ids(["</s>", "<|im_end|>"])).save_pretrained(
        "llama"
    )
    figures(*words(LORA, more, "model.lora.merge=true", "training.output_dir=run", data="chats.jsonl"))
    shutil.move("run", "moved")
    stock, merged = pipeline("text-generation", "moved"), AutoModelForCausalLM.from_pretrained("moved/merged")
    assert stock.tokenizer.chat_template == AutoTokenizer.from_pretrained("moved").chat_template
    ids = torch.arange(9)[None]
    torch.testing.assert_close(stock.model(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    losses = [
        figures("eval", f"model.name={name}", "data.eval=chats.jsonl")["loss"] for name in ("moved", "moved/merged")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_the_base_in_a_run_stands_in_for_one_that_is_gone():
    figures(*words(LORA, "training.output_dir=run"))
    before = figures("eval", "model.name=run", "data.eval=rows.jsonl")["loss"]
    shutil.rmtree("llama")
    figures("merge", "model.name=run")
    for name in "run", "run/checkpoint-2", "run/merged":
        assert figures("eval", f"model.name={name}", "data.eval=rows.jsonl")["loss"] == pytest.approx(before, abs=1e-4)


def test_an_adapter_is_refused_once_its_base_has_been_trained_on():
    figures(*words("training.output_dir=whole"))
    figures(*words(LORA, "model.name=whole", "training.output_dir=run"))
    figures(*words("training.output_dir=whole", "training.max_steps=3", "training.resume_from_checkpoint=true"))
    for given in ["merge"], ["eval", "data.eval=rows.jsonl"], ["generate", "prompt=hello"], words():
        assert "are not those that run was trained on" in refusal(*given, "model.name=run")
    assert not Path("run/merged").exists()


def test_what_people_keep_beside_a_model_stays_there():
    private = {"train.json": '[{"text": "Jane"}]', "notes.txt": "Jane", "token": "hf_a", "mine.yaml": "hub_token: hf_a"}
    private |= {"hf_token.txt": "hf_a", "columns.json": '{"text": ["Jane"]}', "secrets.json": '{"key": "a"}'}
    needed = {"LICENSE.txt": "", "tokenizer.model": "", "modules.json": "[]", "other.json": '{"size": 3}', "own.py": ""}
    for name, text in (private | needed).items():
        Path("llama", name).write_text(text)
    figures(*words("training.output_dir=whole"))
    figures(*words(LORA, "model.lora.merge=true", "training.output_dir=run"))
    for folder in "whole", "whole/checkpoint-2", "run/merged", "run/base":
        assert set(os.listdir(folder)) & {*private, *needed} == set(needed)


# Which rows a model has seen, and what its loss on them is.


def test_rows_inside_packs_and_longer_chats_are_not_called_held_out():
    figures("pack", "model.name=llama", "data.train=rows.jsonl", "data.max_length=128")
    assert figures(*words("data.eval=rows.jsonl", data="packs.parquet"))["eval_rows_trained_on"] > 0
    turn = [*ASKED, {"role": "assistant", "content": "yes"}]
    write_rows(Path("longer.jsonl"), [{"messages": turn * 2}])
    assert figures(*words("data.eval=chats.jsonl", data="longer.jsonl"))["eval_rows_trained_on"] == 2
    streamed = figures(*words("data.eval=rows.jsonl", "data.streaming=true", "training.output_dir=stream"))
    assert "held" not in streamed["answers_to"]
    assert "trained on all of those" in refusal(
        "eval", "model.name=stream", "data.train=rows.jsonl", "data.eval_share=0.3"
    )


def test_a_run_that_goes_on_from_another_holds_out_only_what_that_did():
    write_rows(Path("rows.jsonl"), questions(20))
    figures(*words("data.eval_share=0.2", "training.output_dir=first"))
    assert "held out data.eval_share=0.2" in refusal(*words("model.name=first", "data.eval_share=0.4"))
    assert "training.seed was 42" in refusal(*words("model.name=first", "data.eval_share=0.2", "training.seed=1"))
    assert figures(*words("model.name=first", "data.eval_share=0.2"))["answers_to"] == "held-out prompts"


@pytest.mark.parametrize("more", ["training.label_smoothing_factor=0.2", "model.name=mixtral"])
def test_eval_loss_leaves_out_what_only_steers_training(more):
    model_folder(Path("llama"))  # without dropout, whose draws an evaluation moves
    model_folder(Path("mixtral"), "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    own = figures(*words(more, "data.eval=chats.jsonl", "training.output_dir=run"))["eval_loss"]
    assert own == pytest.approx(figures("eval", "model.name=run", "data.eval=chats.jsonl")["loss"], rel=1e-5)
    figures(*words(more, "training.output_dir=unevaluated"))
    assert logged(Path("run")) == pytest.approx(logged(Path("unevaluated")), rel=1e-5)


def test_a_recipe_on_other_columns_of_the_file_has_not_been_trained():
    write_rows(Path("both.jsonl"), [{"prompt": f"question {n}", "en": "yes", "de": "no"} for n in range(4)])
    given = words()[3:]
    for language in "en", "de":
        fields = {"model": {"name": "llama"}, "data": {"train": "both.jsonl", "columns": {"completion": language}}}
        Path(f"{language}.yaml").write_text(json.dumps(fields))
    figures("train", "en.yaml", *given)
    assert figures("eval", "en.yaml")["model"] == str(Path("runs/both-sft"))
    assert "has not been trained" in refusal("eval", "de.yaml")
