"""The commands on a card, with no network."""

import math
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, product
from pathlib import Path

import pytest
import torch

from snugpack.attention.kernels import card_kernels
from snugpack.models import compute_dtype
from snugpack.recipe import read_recipe
from snugpack.trainer.arguments import training_arguments
from tests.cuda.cards import CARDS, SIMULATOR
from tests.tasks import every_task
from tests.words import command, figures, logged

pytestmark = pytest.mark.cuda(brief=12)

if SIMULATOR:  # these look for a real driver, unless they come first
    for library in "diffusers.pipelines.pipeline_utils", "peft", "transformers.trainer":
        import_module(library)

TEXT = "model.name=llama data.train=rows.jsonl"
LORA = "model.lora.rank=2 training.gradient_checkpointing=true"
TASKS = {
    "sft": f"{TEXT} data.eval_share=0.2",
    "classify": f"task=classify model.name=bert data.train=reviews.jsonl {LORA}",
    "dpo": f"{every_task.RUNS['dpo']} {LORA}",
    "mlm": every_task.RUNS["mlm"],
    "gist": f"{every_task.RUNS['gist']} model.lora.rank=2",
    "diffusion": every_task.RUNS["diffusion"],
}
STEP = "training.max_steps=1 training.per_device_train_batch_size=2 generate.before_and_after=0"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    pytest.importorskip("diffusers")
    return every_task.prepare(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(autouse=True)
def offline_among_the_files(prepared, monkeypatch):
    monkeypatch.chdir(prepared)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def half_precision():
    return "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"


def runs():
    """First each task in float16, and then each on one of the other cards."""
    *others, oldest = CARDS
    first = [*((oldest, task) for task in TASKS), *zip(cycle(others), TASKS)]
    return list(dict.fromkeys([*first, *product(CARDS, TASKS)]))


@pytest.mark.parametrize(("card", "task"), runs(), indirect=["card"])
def test_each_task_trains(card, task, tmp_path):
    words = f"{TASKS[task]} {STEP} packing.budget=1024 training.output_dir={tmp_path}"
    result = command("train", *words.split())
    assert result.exit_code == 0, result.stderr
    assert (
        "on the GPU" in result.stderr and f" {half_precision()}" in result.stderr and "Not using" not in result.stderr
    )
    assert math.isfinite(*logged(tmp_path))
    if SIMULATOR and task in ("sft", "dpo", "gist"):
        assert result.stderr.count("cannot load some kernels from the hub") == 1
    if task == "diffusion":
        drawn = figures("generate", f"model.name={tmp_path}", "prompt=cat", "diffusion.pictures.steps=1")
        assert Path(*drawn["pictures"]).is_file()


@pytest.mark.cuda(brief=2)
@pytest.mark.parametrize("card", sorted(CARDS), indirect=True)
def test_verify_checks_the_precision_and_the_kernel_of_training(card):
    result = figures("verify", *TEXT.split(), "training.per_device_train_batch_size=2")
    best = {"ampere": "flash", "own": card_kernels(torch.device("cuda", 0))[0].name}.get(card, "memory-efficient")
    assert (result["precision"], result["kernels"][0]) == (half_precision(), best)
    assert 1e-4 < result["gradient_difference"] < result["tolerance"] / 2


@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")
@pytest.mark.parametrize("quantize", ["null", "4bit"])
def test_use_cpu_keeps_the_model_on_the_cpu_in_float32(quantize, monkeypatch):
    seen, generate = [], import_module("snugpack.commands.generate")
    answer = generate.answer
    monkeypatch.setattr(generate, "answer", lambda model, *a, **k: seen.append(model) or answer(model, *a, **k))
    words = f"model.name=llama model.quantize={quantize} training.use_cpu=true prompt=what generate.max_new_tokens=1"
    figures("generate", *words.split())
    assert (seen[0].device.type, seen[0].dtype) == ("cpu", torch.float32)


@pytest.mark.parametrize(
    ("launched", "given", "precision", "said"),
    [
        ("fp16", "", "float16", None),
        ("no", "", "float32", "mixed_precision is no"),
        ("no", "training.fp16=true", "float16", None),
        ("bf16", "training.fp16=true", "float16", "override"),
        ("fp16", "training.fp16=false", "float32", "override"),
        ("fp16", "training.use_cpu=true", "float32", "needs an NVIDIA card"),
    ],
)
def test_the_launchers_precision_is_taken_or_overridden_aloud(launched, given, precision, said, monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    caplog.set_level("INFO", "snugpack")
    args = training_arguments(read_recipe([*TEXT.split(), *given.split()]), {})
    assert compute_dtype(args) == getattr(torch, precision) and args.fp16 == (precision == "float16")
    assert said in caplog.text if said else "accelerate" not in caplog.text
