"""TRL's trainers on a CPU, with and without snugpack, on the same steps at 8 rows a micro-batch.

python -m benchmarks.packed_speed [--layers 2] [--steps 3] [--repeats 3] [CASE ...]
"""

import argparse
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import datasets
import numpy as np
import transformers
import trl

import snugpack
from benchmarks import harness
from benchmarks.dpo_speed import Tokenised, preference_rows
from benchmarks.harness import Result, Row, judge

Arm = tuple[Callable[[], Any], Callable[[Any], Any]]  # makes a trainer; is the context that it trains in


@contextmanager
def reporting(trainer: Any) -> Any:
    with snugpack.packed(trainer) as savings:
        yield
    print(f"  token ratio {savings.real / savings.computed:.2f}; with padding {savings.padded / savings.computed:.2f}")


def with_and_without(make: Callable[[], Any]) -> dict[str, Arm]:
    return {"snugpack": (make, reporting), "TRL": (make, nullcontext)}


def drawn(file: str, count: int, layers: int, **options: Any) -> list[list[Row]]:
    store, size = harness.tokenised(file, **options), harness.vocabulary(layers)
    return [[harness.folded(path, size) for path in store.paths(n)] for n in harness.draw_steps(store, count, 1)[0]]


def dpo(pairs: list[list[Row]], layers: int) -> dict[str, Arm]:
    def make() -> Any:
        args = harness.arguments(8, 8, trl.DPOConfig, learning_rate=1e-6, max_length=None, gradient_checkpointing=False)
        models = harness.smol_shape(layers), harness.smol_shape(layers)
        return Tokenised(*models, args, train_dataset=preference_rows(pairs), processing_class=harness.smol_tokenizer())

    return with_and_without(make)


def dpo_math(layers: int, steps: int) -> dict[str, Arm]:
    return dpo(drawn("math-preferences.jsonl", 8 * (steps + 1), layers, pairs=True), layers)


def dpo_dialogue(layers: int, steps: int) -> dict[str, Arm]:
    """The rejected answer is another row's."""
    rows = [row for (row,) in drawn("dialogue-state.jsonl", 8 * (steps + 1), layers)]
    pairs = []
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        prompt, answer = row["labels"].count(-100), [label for label in other["labels"] if label >= 0]
        pairs.append([row, {"input_ids": row["input_ids"][:prompt] + answer, "labels": [-100] * prompt + answer}])
    return dpo(pairs, layers)


def grpo(layers: int, steps: int) -> dict[str, Arm]:
    """A step is 2 prompts with 8 answers of 32 tokens each. The tokenizer is trained anew for the cut vocabulary."""
    lines = harness.data_file("dialogue-state.jsonl").read_text(encoding="utf-8").splitlines()
    prompts = [json.loads(lines[n])["prompt"] for n in np.random.default_rng(0).permutation(len(lines))]
    tokenizer = harness.smol_tokenizer()
    if layers < harness.LAYERS:
        tokenizer = tokenizer.train_new_from_iterator(prompts, harness.vocabulary(layers), show_progress=False)
    tokenizer.pad_token = tokenizer.eos_token
    rows = datasets.Dataset.from_dict({"prompt": prompts[: 2 * (steps + 1)]})

    def length(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    def make() -> Any:
        options = {"num_generations": 8, "max_completion_length": 32, "gradient_checkpointing": False}
        args = harness.arguments(16, 8, trl.GRPOConfig, learning_rate=1e-6, shuffle_dataset=False, **options)
        return trl.GRPOTrainer(harness.smol_shape(layers), length, args, rows, processing_class=tokenizer)

    return with_and_without(make)


def sft_trainer(kind: Any, rows: list[Row], layers: int, step: int, micro_batch: int, **options: Any) -> Any:
    args = harness.arguments(step, micro_batch, trl.SFTConfig, max_length=None, gradient_checkpointing=False, **options)
    dataset = datasets.Dataset.from_list(rows)
    return kind(harness.smol_shape(layers), args, train_dataset=dataset, processing_class=harness.smol_tokenizer())


def sft(layers: int, steps: int) -> dict[str, Arm]:
    """Steps of 32. TRL may take smaller micro-batches, and flatten them."""
    rows = [row for (row,) in drawn("dialogue-state.jsonl", 32 * steps, layers)]
    print(f"  token ratio {harness.token_ratio([rows[n : n + 32] for n in range(0, len(rows), 32)]):.2f}")
    rows = [{"input_ids": row["input_ids"][:8], "labels": row["input_ids"][:8]} for row in rows[:32]] + rows
    peer = partial(partial, sft_trainer, trl.SFTTrainer, rows, layers, 32)
    arms = {"snugpack": partial(sft_trainer, snugpack.trl.SFTTrainer, rows, layers, 32, 8)}
    arms |= {f"TRL, {n} a micro-batch": peer(n) for n in (8, 2, 1)}
    arms |= {f"TRL padding_free, {n} a micro-batch": peer(n, padding_free=True) for n in (4, 2)}
    return {name: (make, nullcontext) for name, make in arms.items()}


def nothing(layers: int, steps: int) -> dict[str, Arm]:
    """Random rows of one length."""
    tokens = np.random.default_rng(0).integers(1, harness.vocabulary(layers), (8 * (3 * steps + 1), 128)).tolist()
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return with_and_without(partial(sft_trainer, trl.SFTTrainer, rows, layers, 8, 8))


CASES = {dpo_math: 1.6, dpo_dialogue: 1.8, grpo: 2.0, sft: 1.3, nothing: 0.97}


def race(case: Any, layers: int, steps: int, repeats: int) -> bool:
    """Arms take turns, and each counts with its median."""
    print(f"{case.__name__}:", flush=True)
    arms = case(layers, steps)
    runs: dict[str, list[Result]] = {name: [] for name in arms}
    for _ in range(repeats):
        for name, arm in arms.items():
            runs[name].append(harness.isolated(partial(harness.timed, *arm)))
    # GRPO's advantages add up to 0, so its loss is only rounding.
    harness.check_same_losses({name: own[0] for name, own in runs.items()}, zero=1e-6 * (case is grpo))
    seconds = {name: statistics.median(run.seconds for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        times = ", ".join(f"{run.seconds:.1f}" for run in own)
        print(f"  {name:38}{seconds[name]:7.1f} s ({times}){max(run.peak for run in own) / 1e6:8,.0f} MB", flush=True)
    ours = seconds.pop("snugpack")
    return judge("against TRL's fastest" if case is sft else "speed", min(seconds.values()) / ours, CASES[case])


def main() -> None:
    names = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(names), help=f"any of {', '.join(names)}")
    parser.add_argument("--layers", type=int, default=2, help="30 is the whole of SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    outcomes = [race(names[name], options.layers, options.steps, options.repeats) for name in options.cases]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
