"""TRL's DPO and GRPO on a GPU, with and without snugpack.packed, on the model of ``gpu_speed``.

A step of DPO has 32 pairs from math-preferences. One of GRPO has 8 answers of 32 random tokens to each of 16 dialogue
prompts, so only the update is timed. Each arm gets the faster of two micro-batches.

python -m benchmarks.gpu_trl [--toy]
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import datasets
import numpy as np
import transformers
import trl

import snugpack
from benchmarks import gpu_speed, harness
from benchmarks.gpu_speed import GPU, REAL, STEP, STEPS
from benchmarks.harness import Result
from benchmarks.packed_cases import drawn, read

ANSWERS, ANSWER_TOKENS = 8, 32
MICRO_BATCHES = (8, 32) if REAL else (2,)
Make = Callable[[Any, int], Any]


def arguments(config: Any, step: int, micro_batch: int, **options: Any) -> Any:
    options |= {"gradient_checkpointing": False, "learning_rate": 1e-6} | gpu_speed.ON_THE_CARD
    return harness.arguments(step, min(step, micro_batch), config, **options)


def dpo(words: Any, micro_batch: int) -> Any:
    rows = datasets.Dataset.from_list(drawn(read("math-preferences.jsonl"), STEP // 4, STEPS + 1))
    args = arguments(trl.DPOConfig, STEP // 4, micro_batch, max_length=None)
    policy, reference = gpu_speed.model("sdpa"), gpu_speed.model("sdpa")
    return trl.DPOTrainer(policy, reference, args, train_dataset=rows, processing_class=words)


def grpo(words: Any, micro_batch: int) -> Any:
    def answer(prompts: list[str], trainer: Any) -> dict[str, Any]:
        shape = len(prompts), ANSWER_TOKENS
        ids = np.random.default_rng(trainer.state.global_step).integers(1, len(words), shape).tolist()
        return {"prompt_ids": words(prompts).input_ids, "completion_ids": ids, "logprobs": None}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(ids[0]) for ids in completion_ids]

    chosen = drawn(read("dialogue-state.jsonl"), STEP // ANSWERS, STEPS + 1)
    rows = datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in chosen])
    args = arguments(trl.GRPOConfig, STEP, micro_batch, num_generations=ANSWERS, shuffle_dataset=False)
    return trl.GRPOTrainer(gpu_speed.model("sdpa"), reward, args, rows, processing_class=words, rollout_func=answer)


def measure(make: Make, words: Any, under: Callable[[Any], Any], micro_batch: int) -> Result:
    return harness.timed(partial(make, words, micro_batch), under)


def race(make: Make, words: Any) -> bool:
    """GRPO's loss is only rounding, so the arms are compared by their gradients' norms."""
    arms = {"stock": nullcontext, "packed": snugpack.packed}
    results = {
        name: gpu_speed.fastest(name, partial(measure, make, words, under), MICRO_BATCHES)
        for name, under in arms.items()
    }
    print(f"{make.__name__}:")
    for name, result in results.items():
        memory = f"{result.peak / 1e9:7.1f} GB" if REAL else ""
        print(f"  {name:8}{result.seconds / STEPS:8.2f} s a step{memory}", flush=True)
    stock, packed = results.values()
    difference = float(np.abs(np.divide(packed.norms, stock.norms) - 1).max())
    is_same = harness.judge("the gradients' norms differ, in %", 100 * difference, 5 if GPU else 0.1, at_most=True)
    return (not REAL or harness.judge("speed", stock.seconds / packed.seconds, 1.0)) and is_same


def main() -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    words = gpu_speed.tokenizer()
    gpu_speed.describe_machine()
    outcomes = [race(make, words) for make in (dpo, grpo)]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
