"""Resident memory over a long gist run in bfloat16 on a CPU, in which the passes keep changing shape.

The heap is that of ``snugpack train``.

python -m benchmarks.long_run [--layers 30] [--steps 500] [--samples 2] [--stock-heap]
"""

import argparse
import os
import sys
from typing import Any

import transformers

from benchmarks import harness
from benchmarks.gist_training import Folded
from snugpack import Packing, Trainer
from snugpack.commands.bench.resident import resident
from snugpack.commands.heap import keep_few_kernels, tuned_heap
from snugpack.gist.data.sources import read_cases
from snugpack.gist.formatter import Formatter
from snugpack.gist.scheme import add_scheme
from snugpack.gist.training import Limit, TokenizedCases
from snugpack.runner import TokenPlanner
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

PARTS = 5


class Watch(transformers.TrainerCallback):
    """The most that was resident after any step, in each fifth of the run."""

    def __init__(self) -> None:
        self.peaks = [0] * PARTS

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        part = (state.global_step - 1) * PARTS // state.max_steps
        self.peaks[part] = max(self.peaks[part], resident())
        if state.global_step * PARTS // state.max_steps > part:
            print(f"  up to step {state.global_step:4}{self.peaks[part] / 1e6:8,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=harness.LAYERS)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--samples", type=int, default=2, help="in a step")
    parser.add_argument("--stock-heap", action="store_true", help="leave the heap to glibc, for comparison")
    options = parser.parse_args()
    if options.stock_heap:
        os.environ["GLIBC_TUNABLES"] = ""  # glibc has read it already, and snugpack takes it for the user's choice
    keep_few_kernels()
    tokenizer = harness.smol_tokenizer()
    formatter = Formatter(tokenizer, add_scheme(tokenizer, Gist(mode="hd")))
    cases = read_cases(str(harness.data_file("tool-calls-sharegpt.json")), Data(), split="train", seed=0)
    rows = TokenizedCases(cases, formatter, Limit(2048, "2,048 tokens"), rewrite=True)
    loss = Folded(formatter, reconstruct=0.1)
    loss.vocabulary = harness.vocabulary(options.layers)
    changes = {"bf16": True, "max_steps": options.steps, "train_sampling_strategy": "random"}
    args, planner = harness.arguments(options.samples, options.samples, **changes), TokenPlanner(loss, Packing())
    model, watch = harness.smol_shape(options.layers), Watch()
    trainer = Trainer(model=model, args=args, train_dataset=rows, callbacks=[watch], _planner=planner)
    trainer.remove_callback(transformers.PrinterCallback)
    with tuned_heap(trainer):
        trainer.train()
    growth = max(watch.peaks[2:]) / max(watch.peaks[:2])
    sys.exit(not harness.judge("the last three fifths against the first two", growth, 1.1, at_most=True))


if __name__ == "__main__":
    main()
