"""This checkout beside an earlier one, on snugpack's own arm of the other benchmarks: speed and peak memory.

    git worktree add ../earlier REVISION
    python -m benchmarks.regression ../earlier [CASE ...] [--repeats 3] [--stock-heap]

Each checkout runs its own benchmarks' code, in a process of its own. The two take turns. A busy machine only ever
slows a run, so each counts with its fastest turn, and with the median of its peaks. Both get the variables that
docs/memory.md gives for a script on a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
import trl

import snugpack
from benchmarks import agent_speed, gist_training, harness, hybrid_speed, image_steps, sft_arms, sft_speed
from benchmarks.dpo_speed import Tokenised, preference_rows
from snugpack import Trainer
from snugpack.commands.bench.resident import resident
from snugpack.gist.data.sources import read_cases
from snugpack.gist.formatter import Formatter
from snugpack.gist.scheme import add_scheme
from snugpack.gist.training import Limit, TokenizedCases
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

LAYERS, ALLOWED = 2, 1.05
HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "1000000000000",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


# Checkouts differ in whether they time text with oneDNN, so neither has it. This also runs in each arm's own process.
torch.backends.mkldnn.enabled = "images" in sys.argv


def sft(name, layers=LAYERS):
    return sft_arms.measure(sft_speed.SETTINGS["snugpack"], sft_speed.Race(name, layers).steps, layers)


def agent():
    return agent_speed.ours(agent_speed.Corpus(LAYERS, 1).rows(agent_speed.STEP, by_turn=False), LAYERS)[0]


def packed():
    """DPO at 8 pairs a micro-batch. The rejected answer is another row's."""
    store, size = harness.tokenised("dialogue-state.jsonl"), harness.vocabulary(LAYERS)
    rows = [harness.folded(store.paths(number)[0], size) for number in harness.draw_steps(store, 24, 1)[0]]
    pairs = []
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        prompt, answer = row["labels"].count(-100), [label for label in other["labels"] if label >= 0]
        pairs.append([row, {"input_ids": row["input_ids"][:prompt] + answer, "labels": [-100] * prompt + answer}])

    def make():
        args = harness.arguments(8, 8, trl.DPOConfig, learning_rate=1e-6, max_length=None, gradient_checkpointing=False)
        models = harness.smol_shape(LAYERS), harness.smol_shape(LAYERS)
        return Tokenised(*models, args, train_dataset=preference_rows(pairs), processing_class=harness.smol_tokenizer())

    return harness.timed(make, snugpack.packed)


def hybrid():
    return hybrid_speed.measured(Trainer, "lfm2", hybrid_speed.drawn_steps("lfm2", "grouped", 16, 1), 8)


def gist():
    tokenizer = harness.smol_tokenizer()
    formatter = Formatter(tokenizer, add_scheme(tokenizer, Gist(mode="hd")))
    cases = read_cases(str(harness.data_file("tool-calls-sharegpt.json")), Data(), split="train", seed=0)
    rows = TokenizedCases(cases[: 2 * gist_training.STEP], formatter, Limit(2048, "2,048 tokens"), rewrite=True)
    options = argparse.Namespace(layers=LAYERS, gpu=False)
    return harness.timed(partial(gist_training.trainer, rows, formatter, "auto", options))


def images():
    """The time is that of one image."""
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":  # those are for text
        os.environ.pop(variable, None)
    name, snap = image_steps.FOLDERS[0].split(":")
    histogram = json.loads(harness.data_file("image-sizes.json").read_text())[name]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SNUGPACK_CACHE"] = scratch
        image_steps.write_model(Path(scratch, "model"), 32)
        image_steps.write_images(Path(scratch, "images"), histogram, int(snap), 4)
        before = resident()
        seconds, _ = image_steps.race(Path(scratch, "model"), Path(scratch, "images"), "resample", 1, [])
    return harness.Result(seconds=seconds, losses=[], peak=harness.peak_resident() - before)


CASES = {
    "dialogue": partial(sft, "dialogue"),
    "replies": partial(sft, "replies"),
    "agent": agent,
    "packed": packed,
    "hybrid": hybrid,
    "gist": gist,
    "images": images,
    "whole": partial(sft, "dialogue", harness.LAYERS),
}


def measured(checkout: Path, case: str) -> harness.Result:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout / "src"), str(checkout)])}
    done = subprocess.run(
        [sys.executable, "-P", __file__, "--only", case], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return harness.Result(**json.loads(done.stdout.splitlines()[-1]))


def race(case: str, earlier: Path, repeats: int) -> bool:
    checkouts = {"earlier": earlier.absolute(), "this": Path(__file__).parents[1]}
    runs: dict[str, list[harness.Result]] = {name: [] for name in checkouts}
    for _ in range(repeats):
        for name, checkout in checkouts.items():
            runs[name].append(measured(checkout, case))
    harness.check_same_losses({name: own[0] for name, own in runs.items()})
    print(f"{case}:")
    for name, own in runs.items():
        print(f"  {name:9}" + "; ".join(f"{run.seconds:.3g} s, {run.peak / 1e6:,.0f} MB" for run in own), flush=True)
    seconds = {name: min(run.seconds for run in own) for name, own in runs.items()}
    peaks = {name: median(run.peak for run in own) for name, own in runs.items()}
    fast = harness.judge("time", seconds["this"] / seconds["earlier"], ALLOWED, at_most=True)
    return harness.judge("memory", peaks["this"] / peaks["earlier"], ALLOWED, at_most=True) and fast


def main() -> None:
    if sys.argv[1:2] == ["--only"]:
        transformers.logging.set_verbosity_error()
        print(json.dumps(vars(CASES[sys.argv[2]]())))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stock-heap", action="store_true", help="set no variables")
    options = parser.parse_args()
    harness.data_file("math.jsonl")  # which skips without the data
    os.environ.update({} if options.stock_heap else HEAP)
    outcomes = [race(case, options.earlier, options.repeats) for case in options.cases]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
