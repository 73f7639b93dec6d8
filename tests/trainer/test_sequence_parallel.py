"""``packing.sequence_parallel`` on four processes and on two machines, and what one process can check of it."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM

import snugpack
from benchmarks.processes import free_port, launch, torchrun
from snugpack.run.checkpoint import checkpoints
from tests.losses.test_dpo import PAIRS
from tests.oracle import distance, random_rows, tiny_model
from tests.words import command, figures, logged, model_folder, questions, refusal, write_rows


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_four_processes_make_the_stock_run(tmp_path, engine):
    launch("-m", "tests.trainer.split_steps", str(tmp_path), engine, processes=4)
    assert len(list(tmp_path.glob("done-*"))) == 4


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for one in [*psutil.Process(process.pid).children(recursive=True), process]:
            one.kill()


def machines(stack, folders, *words):
    """Start two processes in each folder, with a cache of its own."""
    launcher, started = [*torchrun(2, free_port()), f"--nnodes={len(folders)}"], []
    for rank, folder in enumerate(folders):
        environment = os.environ | {"SNUGPACK_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        line = [*launcher, f"--node-rank={rank}", "-m", "snugpack", *words]
        started.append(subprocess.Popen(line, cwd=folder, env=environment))
        stack.callback(kill, started[-1])
    return started


def test_four_processes_on_two_machines_go_on_after_a_kill_under_another_group_size(tmp_path, monkeypatch):
    first, second = folders = tmp_path / "first", tmp_path / "second"
    model_folder(first / "base")
    write_rows(
        first / "pairs.jsonl", [{**pair, "prompt": f"{pair['prompt']} {n}"} for n in range(4) for pair in PAIRS[:4]]
    )
    shutil.copytree(first, second)
    words = ["train", "task=dpo", "model.name=base", "data.train=pairs.jsonl", "generate.before_and_after=0"]
    words += ["training.max_steps=30", "training.save_steps=2", "training.learning_rate=1e-4"]
    spread = [*words, "training.per_device_train_batch_size=1", "training.output_dir=run"]
    with ExitStack() as stack:
        survivor, victim = machines(stack, folders, *spread, "packing.sequence_parallel=4")
        while not (second / "run/checkpoint-4").exists():
            assert victim.poll() is None
            time.sleep(0.02)
        kill(victim)
        assert survivor.wait(120) != 0
        shutil.rmtree(checkpoints(second / "run")[0])  # as if the kill had come between the two machines' saves
        going_on = machines(
            stack, folders, *spread, "packing.sequence_parallel=2", "training.resume_from_checkpoint=true"
        )
        assert [one.wait(600) for one in going_on] == [0, 0]
    monkeypatch.chdir(first)
    figures(*words, "training.per_device_train_batch_size=4", "training.output_dir=alone", "training.use_cpu=true")
    assert logged(first / "run") == pytest.approx(logged(first / "alone"), abs=1e-4)
    base, alone, *copies = (
        AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
        for folder in (first / "base", first / "alone", first / "run", second / "run")
    )
    assert all(distance(copy - base, alone - base) < 1e-2 for copy in copies)
    assert figures("eval", "run/recipe.yaml")["samples"] == 16  # on one process, although the recipe has the key


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(Path("base"))
    write_rows(Path("rows.jsonl"), questions(8))
    return "model.name=base", "data.train=rows.jsonl", "training.use_cpu=true"


def test_the_budget_counts_one_processs_tokens_and_its_error_names_the_key(words):
    longest = figures("plan", *words)["lengths"]["longest"]
    budget = f"packing.budget={-(-longest // 3)}"
    assert "packing.sequence_parallel=3 or more" in refusal("plan", *words, budget)
    assert "for each process" in refusal("plan", *words, budget, "packing.sequence_parallel=2")
    whole = figures("plan", *words, f"packing.budget={3 * -(-longest // 3)}")
    assert figures("plan", *words, budget, "packing.sequence_parallel=3")["passes"] == whole["passes"]


def test_what_cannot_share_passes_is_refused_before_any_step(words):
    key = "packing.sequence_parallel=2"
    assert "does not divide the number of processes, which is 1" in refusal("train", *words, key)
    assert not Path("runs").exists()
    assert "mode=off" in refusal("plan", *words, key, "packing.mode=off")
    model_folder(Path("hybrid"), "lfm2")
    assert "convolutions or scans" in refusal("plan", *words, key, "model.name=hybrid")
    packing = snugpack.Packing(sequence_parallel=2)
    with pytest.raises(snugpack.SnugpackError, match=r"use snugpack\.Trainer"):
        snugpack.backward(tiny_model(), random_rows(2), packing=packing)
    with pytest.raises(snugpack.SnugpackError, match=r"use snugpack\.Trainer"), snugpack.packed(tiny_model(), packing):
        pass


def test_plan_says_how_many_cards_the_longest_sample_needs(words):
    shape = "hidden_size=4096", "intermediate_size=12288", "num_hidden_layers=36", "max_position_embeddings=131072"
    write_rows(Path("long.jsonl"), [{"input_ids": [5] * 128_000}])
    given = "plan", *words, "data.train=long.jsonl", "model.lora.rank=16", *(f"model.config.{one}" for one in shape)
    needs = {need["gb"]: need for need in figures(*given)["memory"]["for_the_longest"]}
    assert needs[8]["cards"] is None and needs[24]["sharded"] < needs[24]["cards"]
    assert needs[24]["cards"] > needs[48]["cards"] >= needs[80]["cards"] >= 2
    assert f"cards of 80 GB: {needs[80]['cards']}" in command(*given).stdout
    assert "cards of" not in command("plan", *words).stdout
