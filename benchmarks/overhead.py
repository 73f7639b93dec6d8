"""Where a step's time goes: the share that is snugpack's own planning, gathering and Python.

It is all the time that lies outside the model's forward and backward and the optimiser, plus all the time inside
attention that is not the kernel itself.

python -m benchmarks.overhead [--layers 2]
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers

import snugpack
from benchmarks import harness
from snugpack.attention import gather, hook, runs
from snugpack.trainer.engine import Engine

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
    clock(Engine, "run_pass", "passes")
    clock(runs.Runs, "attend", "attention")
    clock(hook, "read_rule", "attention")
    clock(gather._CpuFlash, "backward", "attention", staticmethod)
    for name in "", "_backward":
        clock(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{name}", "kernel")
    outcomes = []
    for file, grouped in ("dialogue-state", False), ("dialogue-state", True), ("replies", False), ("math", False):
        store = harness.tokenised(f"{file}.jsonl")
        drawn = harness.draw_steps(store, 32, 3, grouped=grouped)
        rows = [harness.folded(*store.parts(index)[0], harness.vocabulary(layers)) for step in drawn for index in step]
        trainer = snugpack.Trainer(
            harness.smol_shape(layers), harness.arguments(32, 8), None, rows, callbacks=[Restart()]
        )
        seconds = harness.timed(lambda trainer=trainer: trainer).seconds
        planning, gathering = SPENT["step"] - SPENT["passes"], SPENT["attention"] - SPENT["kernel"]
        print(f"{file}{', grouped' * grouped}: planning {planning / seconds:.1%}, gathering {gathering / seconds:.1%}")
        outcomes.append(harness.judge("per cent of a step", 100 * (planning + gathering) / seconds, 10, at_most=True))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
