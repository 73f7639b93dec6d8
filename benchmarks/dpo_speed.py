"""DPO on a CPU: snugpack against TRL's DPOTrainer, on the same steps of 32 pairs.

Both score the reference in advance, which is TRL's fastest way. The times include that.

python -m benchmarks.dpo_speed [--layers 2] [--steps 3] [--budget 1024]
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks import harness
from benchmarks.harness import Result, Row, judge
from snugpack import Packing
from snugpack.data.samples import Facts
from snugpack.data.store import Record, Store, write_store
from snugpack.losses.dpo import Dpo
from snugpack.plan.sample import Sample, TokenPath
from snugpack.runner import TokenPlanner
from snugpack.tasks.dpo import DpoTrainer

STEP = 32


class Tokenised(trl.DPOTrainer):
    """TRL's trainer on rows that are already tokens, which is needed once the vocabulary is cut."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def preference_rows(pairs: list[list[Row]]) -> Any:
    rows = []
    for good, bad in pairs:
        prompt = good["labels"].count(-100)
        answers = {"chosen_ids": good["input_ids"][prompt:], "rejected_ids": bad["input_ids"][prompt:]}
        rows.append({"prompt_ids": good["input_ids"][:prompt], **answers})
    return datasets.Dataset.from_list(rows)


def peer(pairs: list[list[Row]], layers: int, micro_batch: int, step: int = STEP) -> Any:
    options = {"precompute_ref_log_probs": True, "max_length": None, "gradient_checkpointing": False}
    args = harness.arguments(step, micro_batch, trl.DPOConfig, learning_rate=1e-6, **options)
    return Tokenised(
        harness.smol_shape(layers),
        args=args,
        train_dataset=preference_rows(pairs),
        processing_class=harness.smol_tokenizer(),
    )


def write_pairs(folder: Path, pairs: list[list[Row]]) -> None:
    samples = (Sample(tuple(TokenPath.causal(row["input_ids"], row["labels"]) for row in pair)) for pair in pairs)
    write_store(folder, (Record([own], 0, number) for number, own in enumerate(samples, 1)), Facts)


def ours(folder: Path, layers: int, budget: int | None, step: int = STEP) -> Any:
    args = harness.arguments(step, min(step, 8), learning_rate=1e-6)
    rows, planner = Store(folder, ["pairs"]), TokenPlanner(Dpo(), packing := Packing(budget=budget))
    return DpoTrainer(
        model=harness.smol_shape(layers),
        args=args,
        train_dataset=rows,
        packing=packing,
        _planner=planner,
        origin="",
    )


def whole_run(make: Any) -> Result:
    started = time.perf_counter()
    result = harness.timed(make)
    return replace(result, seconds=time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--budget", type=int, default=1024, help="the default keeps memory under TRL's least")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    store, size = harness.tokenised("math-preferences.jsonl", pairs=True), harness.vocabulary(options.layers)
    indices = [index for step in harness.draw_steps(store, STEP, options.steps) for index in step]
    pairs = [[harness.folded(part, size) for part in store.paths(index)] for index in indices]
    ratio = harness.token_ratio([sum(pairs[n : n + STEP], []) for n in range(0, len(pairs), STEP)])  # noqa: RUF017
    tokens = sum(len(row["input_ids"]) for pair in pairs for row in pair)
    print(f"math-preferences.jsonl: {options.steps} steps, token ratio {ratio:.2f}")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(Path(folder), pairs)
        arms = {"snugpack": partial(ours, Path(folder), options.layers, options.budget)}
        arms |= {f"TRL, {n} a micro-batch": partial(peer, pairs, options.layers, n) for n in (8, 2, 1)}
        for name, make in arms.items():
            result = results[name] = harness.isolated(partial(whole_run, make))
            print(f"  {name:24}{tokens / result.seconds:8,.0f} real tokens/s{result.peak / 1e6:8,.0f} MB", flush=True)
    harness.check_same_losses(results)
    own, usual = results.pop("snugpack"), results["TRL, 8 a micro-batch"]
    best = min(results.values(), key=lambda result: result.seconds)
    outcomes = [
        judge("against 8 pairs a micro-batch", usual.seconds / own.seconds, 1.8),
        judge("memory against that", own.peak / usual.peak, 1, at_most=True),
        judge("against the fastest setting", best.seconds / own.seconds, 1.15),
        judge("memory against that", own.peak / best.peak, 1, at_most=True),
        harness.check_prediction(
            partial(harness.smol_shape, options.layers),
            [pairs[n : n + STEP] for n in range(0, len(pairs), STEP)],
            best.seconds / own.seconds,
        ),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
