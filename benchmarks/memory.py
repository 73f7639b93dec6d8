"""Peak memory depends on the budget alone: not on the size of a step, its longest samples, or shared prompts.

python -m benchmarks.memory [--layers 2] [--only steps|evaluation]
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import transformers

import snugpack
from benchmarks import harness
from benchmarks.harness import Row

BUDGET = 4608


def trainer(rows: list[Row], layers: int) -> Any:
    """A short step comes first, so that the optimiser's state exists during the measured one."""
    args = harness.arguments(len(rows), len(rows), use_cpu=not torch.cuda.is_available())
    short = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * len(rows)
    model = harness.smol_shape(layers)
    return snugpack.Trainer(model, args, train_dataset=short + rows, packing=snugpack.Packing(budget=BUDGET))


def evaluation_peak(layers: int, kind: Any, preprocess: Any, *, metrics: bool = True) -> int:
    """Eight rows of 1,000 tokens in one batch. Logits are what matters here, so the vocabulary is whole."""
    before = psutil.Process().memory_info().rss
    config = harness.smol_shape(layers).config
    config.vocab_size = harness.VOCABULARY
    model = transformers.LlamaForCausalLM(config)
    tokens = np.random.default_rng(0).integers(harness.VOCABULARY, size=(8, 1000)).tolist()
    args = harness.arguments(8, 8, per_device_eval_batch_size=8)
    options = {"compute_metrics": lambda seen: {}, "preprocess_logits_for_metrics": preprocess} if metrics else {}
    evaluator = kind(model, args, **options)
    evaluator.remove_callback(transformers.PrinterCallback)
    evaluator.evaluate([{"input_ids": row, "labels": row} for row in tokens])
    return harness.peak_resident() - before


def evaluation(layers: int) -> list[bool]:
    def argmax(logits: Any, labels: Any) -> Any:
        return logits.argmax(-1)

    def shifted(logits: Any, labels: Any) -> Any:
        return logits[:, :-1].argmax(-1) == labels[:, 1:]

    cases = {
        "the loss alone": partial(evaluation_peak, layers, snugpack.Trainer, None, metrics=False),
        "argmax": partial(evaluation_peak, layers, snugpack.Trainer, argmax),
        "a function of whole rows": partial(evaluation_peak, layers, snugpack.Trainer, shifted),
        "all logits": partial(evaluation_peak, layers, snugpack.Trainer, None),
        "argmax, stock Trainer": partial(evaluation_peak, layers, transformers.Trainer, argmax),
    }
    peaks = {}
    for name, case in cases.items():
        peaks[name] = harness.isolated(case)
        print(f"evaluation, {name:24}{peaks[name] / 1e6:8,.0f} MB", flush=True)
    return [
        harness.judge("argmax against the loss alone", peaks["argmax"] / peaks["the loss alone"], 1.25, at_most=True)
    ]


def steps(layers: int) -> list[bool]:
    store, size = harness.tokenised("dialogue-state.jsonl"), harness.vocabulary(layers)
    rng = np.random.default_rng(0)

    def rows(indices: Any) -> list[Row]:
        return [harness.folded(store.paths(index)[0], size) for index in indices]

    prompt, answers = rng.integers(size, size=4000).tolist(), rng.integers(size, size=(64, 12)).tolist()
    cases = {
        "32 samples": rows(rng.choice(len(store), 32)),
        "320 samples": rows(rng.choice(len(store), 320)),
        "the 32 longest samples": rows(np.argsort(store.lengths)[-32:]),
        "64 answers to a 4,000-token prompt": [{"input_ids": prompt + a, "labels": [-100] * 4000 + a} for a in answers],
    }
    peaks = {}
    for name, step in cases.items():
        peaks[name] = harness.isolated(partial(harness.timed, partial(trainer, step, layers), onednn=True)).peak
        print(f"{name:36}{peaks[name] / 1e6:8,.0f} MB at budget {BUDGET:,}", flush=True)
    base = peaks.pop("32 samples")
    return [harness.judge(f"{name} against 32", peak / base, 1.1, at_most=True) for name, peak in peaks.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--only", choices=["steps", "evaluation"])
    options = parser.parse_args()
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # so that glibc returns freed tensors, and the peak is the tensors'
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.memory", *sys.argv[1:]], environment)
    parts = {"steps": steps, "evaluation": evaluation}
    outcomes = [met for name, part in parts.items() if options.only in (None, name) for met in part(options.layers)]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
