"""Where a step's time goes: the share that is snugpack's own planning, gathering and Python.

It is all the time that lies outside the passes, plus all the time inside attention that is not the kernel itself.
The optimiser's time is left out of the step.

python -m benchmarks.overhead [--layers 2]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import snugpack
from benchmarks import harness
from snugpack.attach import attention
from snugpack.attention import gather, runs
from snugpack.commands.train import run
from snugpack.recipe import read_recipe
from snugpack.runner import Runner

SPENT: Counter[str] = Counter()


def clock(owner: Any, name: str, account: str, wrap: Callable[[Any], Any] = lambda function: function) -> None:
    function = getattr(owner, name)

    def clocked(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            SPENT[account] += time.perf_counter() - started

    setattr(owner, name, wrap(clocked))


class Restart(transformers.TrainerCallback):
    """The first step holds the probe and the choice of budget, and is left out."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            SPENT.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    layers = parser.parse_args().layers
    for name in "get_batch_samples", "training_step":
        clock(snugpack.Trainer, name, "step")
    clock(Runner, "run", "passes")
    clock(runs.Runs, "attend", "attention")
    clock(attention, "read_rule", "attention")
    clock(gather._CpuFlash, "backward", "attention", staticmethod)
    for name in "", "_backward":
        clock(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{name}", "kernel")
    transformers.trainer.DEFAULT_CALLBACKS.append(Restart)
    outcomes = []
    for file, grouped in ("dialogue-state", False), ("dialogue-state", True), ("replies", False), ("math", False):
        store = harness.tokenised(f"{file}.jsonl")
        drawn = harness.draw_steps(store, 32, 2, grouped=grouped)
        rows = [harness.folded(store.paths(index)[0], harness.vocabulary(layers)) for step in drawn for index in step]
        harness.timed(
            partial(snugpack.Trainer, harness.smol_shape(layers), harness.arguments(32, 8), None, rows), onednn=True
        )
        outcomes.append(report(f"sft, {file}{', grouped' * grouped}"))
    for name, words in other_tasks().items():
        with tempfile.TemporaryDirectory() as folder:
            common = ["max_steps=2", "per_device_train_batch_size=4", "save_strategy=no", f"output_dir={folder}"]
            run(
                read_recipe([f"task={name}", *words, "training.use_cpu=true", *(f"training.{word}" for word in common)])
            )
        outcomes.append(report(name))
    sys.exit(not all(outcomes))


def other_tasks() -> dict[str, list[str]]:
    """These run through the command's own code, on whole models."""
    smol = f"model.name={harness.MODEL}"
    return {
        "dpo": [smol, f"data.train={harness.data_file('math-preferences.jsonl')}"],
        "gist": [smol, "data.train=examples/gist-calls.jsonl"],
        "mlm": [
            "model.name=distilbert/distilbert-base-uncased",
            "model.config.attention_dropout=0",
            f"data.train={harness.data_file('replies.jsonl')}",
        ],
        "diffusion": ["model.name=google/ddpm-cifar10-32", "data.train=examples/images", "diffusion.pictures.count=0"],
    }


def report(name: str) -> bool:
    planning, gathering = SPENT["step"] - SPENT["passes"], SPENT["attention"] - SPENT["kernel"]
    print(f"{name}: planning {planning / SPENT['step']:.1%}, gathering {gathering / SPENT['step']:.1%}")
    return harness.judge("per cent of a step", 100 * (planning + gathering) / SPENT["step"], 10, at_most=True)


if __name__ == "__main__":
    main()
