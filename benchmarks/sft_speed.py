"""Fine-tuning on a CPU: snugpack against the padded Trainer and the best peer, on the same steps of 32 samples.

python -m benchmarks.sft_speed [--layers 2] [CASE ...]
"""

import argparse
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import transformers
import trl

import snugpack
from benchmarks import harness
from benchmarks.harness import Result, Row, judge
from snugpack.data.padding import pad_rows

STEP = 32


@dataclass(frozen=True)
class Case:
    file: str
    steps: int
    usual: int  # the micro-batch that people run
    micro_batches: tuple[int, ...]  # the others that the padded Trainer may use
    flattened: tuple[int, ...]  # and those for TRL's padding_free
    target: float | None
    grouped: bool = False


CASES = {
    "dialogue": Case("dialogue-state.jsonl", 3, 8, (1, 2), (2, 4), 2.0),
    "grouped": Case("dialogue-state.jsonl", 4, 8, (1, 2), (2,), 5.0, grouped=True),
    "replies": Case("replies.jsonl", 12, 32, (2, 4, 8), (8, 16, 32), 2.0),
    "math": Case("math.jsonl", 3, 8, (1, 2), (2, 4, 8), None),
}


def padded(rows: list[Row], layers: int, micro_batch: int) -> Any:
    args = harness.arguments(STEP, micro_batch)
    return transformers.Trainer(harness.smol_shape(layers), args, pad_rows, rows)


def padding_free(rows: list[Row], layers: int, micro_batch: int) -> Any:
    options = {"padding_free": True, "max_length": None, "gradient_checkpointing": False}
    args = harness.arguments(STEP, micro_batch, trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True}, **options)
    return trl.SFTTrainer(
        harness.smol_shape(layers),
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=harness.smol_tokenizer(),
    )


def packed(rows: list[Row], layers: int, micro_batch: int) -> Any:
    return snugpack.Trainer(harness.smol_shape(layers), harness.arguments(STEP, micro_batch), train_dataset=rows)


def race(case: Case, layers: int, shuffled_speeds: dict[str, float]) -> bool:
    store, size = harness.tokenised(case.file), harness.vocabulary(layers)
    drawn = harness.draw_steps(store, STEP, case.steps, grouped=case.grouped)
    steps = [[harness.folded(store.paths(index)[0], size) for index in step] for step in drawn]
    warm_up = [{"input_ids": row["input_ids"][:8], "labels": row["input_ids"][:8]} for row in steps[0]]
    rows = warm_up + [row for step in steps for row in step]
    tokens, ratio = sum(len(row["input_ids"]) for step in steps for row in step), harness.token_ratio(steps)
    usual = f"padded, {case.usual} a micro-batch"
    arms = {"snugpack": (packed, case.usual), usual: (padded, case.usual)}
    arms |= {f"padded, {n} a micro-batch": (padded, n) for n in case.micro_batches}
    arms |= {f"TRL padding_free, {n} a micro-batch": (padding_free, n) for n in case.flattened}
    print(f"{case.file}{', order=grouped' * case.grouped}: {case.steps} steps, token ratio {ratio:.2f}", flush=True)
    results: dict[str, Result] = {}
    for name, (make, micro_batch) in arms.items():
        result = results[name] = harness.isolated(partial(harness.timed, partial(make, rows, layers, micro_batch)))
        print(f"  {name:38}{tokens / result.seconds:8,.0f} real tokens/s{result.peak / 1e6:8,.0f} MB", flush=True)
    harness.check_same_losses(results)
    ours = results.pop("snugpack")
    shuffled_speed = shuffled_speeds.setdefault(case.file, tokens / results[usual].seconds)
    best = min(result.seconds for result in results.values())
    return all(
        [
            judge("against the padded, shuffled Trainer", tokens / ours.seconds / shuffled_speed, case.target or 1),
            judge("against the best peer", best / ours.seconds, max(1, 0.85 * ratio)),
            judge("memory against the padded run", ours.peak / results[usual].peak, 1, at_most=True),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--layers", type=int, default=2, help="30 is the whole of SmolLM2-135M")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    # The grouped case is judged against the shuffled one, so that runs too, and first.
    chosen = [name for name in CASES if name in options.cases or (name == "dialogue" and "grouped" in options.cases)]
    speeds: dict[str, float] = {}
    outcomes = [race(CASES[name], options.layers, speeds) for name in chosen]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
