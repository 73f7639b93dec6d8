"""HD-Gist training on SGD: packed passes against one sample a pass, which is how the method was published.

    python -m benchmarks.gist_training FOLDER/train.json              # SmolLM2's shape, cut to --layers
    python -m benchmarks.gist_training FOLDER/train.json --layers 30 --steps 20 --gpu

FOLDER comes from `snugpack gist convert --use_index --json_instruction --add_prompt=v1`.
"""

import argparse
import sys
from functools import partial

from benchmarks import harness
from snugpack import Packing, Trainer
from snugpack.gist.data.sources import read_cases, some
from snugpack.gist.formatter import Formatter
from snugpack.gist.scheme import add_scheme
from snugpack.gist.training import GistLoss, Limit, TokenizedCases
from snugpack.plan.planner import Step
from snugpack.plan.sample import Sample, TokenPath
from snugpack.runner import TokenPlanner
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

STEP = 32


class Folded(GistLoss):
    """Within the cut vocabulary. Windows are found first, from the real tokens."""

    vocabulary = 0

    def samples(self, collated, **when):
        size = self.vocabulary
        return [
            Sample(tuple(TokenPath.causal(*harness.folded(path, size).values(), path.views) for path in sample.paths))
            for sample in super().samples(collated, **when)
        ]


def trainer(rows, formatter, mode, options):
    planner = TokenPlanner(Folded(formatter, reconstruct=0.1), Packing(mode=mode))
    planner.loss.vocabulary = harness.vocabulary(options.layers)
    args = harness.arguments(STEP, STEP, use_cpu=not options.gpu, bf16=options.gpu)
    model = harness.smol_shape(options.layers)
    return Trainer(model=model, args=args, train_dataset=rows, packing=planner.packing, _planner=planner)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed, after one that warms up")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    tokenizer = harness.smol_tokenizer()
    formatter = Formatter(tokenizer, add_scheme(tokenizer, Gist(mode="hd")))
    cases = some(read_cases(options.file, Data(), split="train", seed=0), 8192)
    limit = Limit(1500, "1,500 tokens")
    everything = TokenizedCases(cases, formatter, limit, rewrite=True)
    planner = TokenPlanner(GistLoss(formatter, reconstruct=0.1), Packing(order="grouped"))
    steps = planner.schedule(everything, STEP, 0)(0)
    for name, chosen in ("all steps", steps), ("the timed steps", steps[1 : options.steps + 1]):
        works = [planner.plan(Step(samples=[everything[index] for index in step], budget=2048)) for step in chosen]
        print(f"Token ratio in {name}: {sum(w.real for w in works) / sum(w.computed for w in works):.2f}")
    rows = TokenizedCases(
        [cases[index] for step in steps[: options.steps + 1] for index in step], formatter, limit, rewrite=True
    )
    results = {mode: harness.timed(partial(trainer, rows, formatter, mode, options)) for mode in ("off", "auto")}
    harness.check_same_losses(results, 0.02 if options.gpu else 1e-4)
    for mode, result in results.items():
        print(f"packing.mode={mode}: {STEP * options.steps / result.seconds:.2f} samples a second")
    sys.exit(not harness.judge("Speed-up", results["off"].seconds / results["auto"].seconds, 1.8))


if __name__ == "__main__":
    main()
