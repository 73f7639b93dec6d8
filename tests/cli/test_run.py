"""``snugpack run`` on programs that know nothing of snugpack."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAINING = """
import os, sys
assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch, transformers

class Own(transformers.Trainer):
    def train(self):
        return super().train()

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": [*range(3, 63), n], "labels": [*range(3, 63), n]} for n in range(8)]
args = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1, logging_steps=1, use_cpu=True,
    save_strategy="no", report_to="none", disable_tqdm=True,
)
trainer = Own(transformers.LlamaForCausalLM(config), args, train_dataset=rows)
trainer.train()
"""


def run(folder, *words, **options):
    command = [sys.executable, "-m", "snugpack", "run", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize("how", [["show.py"], ["-m", "show"]])
def test_arguments_streams_and_the_status_are_the_programs_own(how, tmp_path):
    shown = "[__name__, sys.argv[1:], sys.path, input(), sys.modules['sitecustomize'].MINE]"
    (tmp_path / "show.py").write_text(f"import json, sys; print(json.dumps({shown})); sys.exit(7)")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 1")
    words = [*how, "--help", "-m", "a b", "", "--", "--json", "$HOME"]
    options = {"input": "typed\n", "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(tmp_path)}}
    stock = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True, **options)
    ours = run(tmp_path, *words, **options)
    assert ours.returncode == stock.returncode == 7 and json.loads(ours.stdout) == json.loads(stock.stdout)
    assert ours.stderr.count("saved no work, since no transformers.Trainer") == 1


@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(3)", 3)])
def test_a_signal_reaches_the_program(handler, status, tmp_path):
    code = f"import signal, sys, time; signal.signal(signal.SIGTERM, {handler}); print(flush=True); time.sleep(60)"
    (tmp_path / "wait.py").write_text(code)
    with subprocess.Popen([sys.executable, "-m", "snugpack", "run", "wait.py"], cwd=tmp_path, stdout=-1) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == status


@pytest.mark.parametrize(("words", "message"), [([], "Name what to run"), (["absent.py"], "neither a script nor")])
def test_nothing_to_run_gets_one_message(words, message, tmp_path):
    done = run(tmp_path, *words)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_two_processes_under_a_launcher_are_packed_and_reported_together(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run(tmp_path, *launcher, "train.py", env={**os.environ, "TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert re.findall(r"snugpack run saved .* computed (\d+) of (\d+)", done.stderr) == [("128", "488")]
    assert not list(tmp_path.glob("snugpack-run-*"))


def test_a_program_that_gains_nothing_is_told_why(tmp_path):
    ending = "with snugpack.packed(trainer):\n    trainer.train()\n"
    (tmp_path / "train.py").write_text(TRAINING.removesuffix("trainer.train()\n") + "import snugpack\n" + ending)
    done = run(tmp_path, "train.py")
    assert "snugpack.packed saved 74%" in done.stderr
    assert done.stderr.endswith("snugpack run saved no work. The program already packs its Own.\n")


def test_the_example_imports_nothing_of_ours_and_rewards_what_it_says():
    source = (ROOT / "examples" / "grpo_floor_plans.py").read_text("utf-8")
    exec(source, example := {"__name__": "example"})
    answers = [{"a": [0, 0, 2, 2], "b": [2, 0, 4, 2]}, {"a": [0, 0, 2, 2], "b": [1, 1, 3, 3]}, {"a": [0, 0, 2]}, [1], 5]
    completions = [[{"content": text}] for text in (*map(json.dumps, answers), "{")]
    assert example["parses"](completions) == [1, 1, 0, 0, 0, 0]
    assert example["rooms_apart"](completions) == [1, 0, 0, 0, 0, 0] and "import snugpack" not in source
