"""Peak memory depends on the budget alone: not on the size of a step, its longest samples, or shared prompts.

python -m benchmarks.memory [--layers 2]
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import numpy as np
import torch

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    layers = parser.parse_args().layers
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # so that glibc returns freed tensors, and the peak is the tensors'
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.memory", *sys.argv[1:]], environment)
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
        peaks[name] = harness.isolated(partial(harness.timed, partial(trainer, step, layers))).peak
        print(f"{name:36}{peaks[name] / 1e6:8,.0f} MB at budget {BUDGET:,}", flush=True)
    base = peaks.pop("32 samples")
    outcomes = [harness.judge(f"{name} against 32", peak / base, 1.1, at_most=True) for name, peak in peaks.items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
