"""How long does it take to plan an epoch of a million images? The target is two seconds.

    python benchmarks/image_planner.py

The peer is the least that any bucketing sampler does: group the indices by size, shuffle, and slice into batches.
"""

import json
import os
import random
import time
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path

import numpy as np

from snugpack import superbatches


def plain_buckets(sizes, batch_size):
    buckets = defaultdict(list)
    for index, size in enumerate(sizes):
        buckets[size].append(index)
    batches = []
    for indices in buckets.values():
        random.shuffle(indices)
        batches += [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    random.shuffle(batches)
    return batches


def folders(images):
    rng = np.random.default_rng(0)
    if "SNUGPACK_DATA" in os.environ:
        histogram = json.loads((Path(os.environ["SNUGPACK_DATA"]) / "image-sizes.json").read_text())["uncropped"]
        sizes, counts = np.array([size.split("x") for size in histogram], dtype=int), np.array([*histogram.values()])
        yield "uncropped, redrawn", rng.choice(sizes, images, p=counts / counts.sum())
    else:
        print("Skipping the real histogram: SNUGPACK_DATA is not set.")
    yield "random sides, multiples of 8", rng.integers(32, 129, (images, 2)) * 8
    yield "random sides", rng.integers(256, 1025, (images, 2))


def timed(plan, *arguments):
    start = time.perf_counter()
    result = plan(*arguments)
    return time.perf_counter() - start, sum(map(len, result))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    print("| Sizes | Buckets | Batch | Passes | Seconds | Against plain bucketing |\n|---|--:|--:|--:|--:|--:|")
    for name, array in folders(parser.parse_args().images):
        sizes = list(map(tuple, array.tolist()))
        for batch_size in 1, 8, 32, 1024:
            seconds, passes = timed(superbatches, sizes, batch_size)
            peer, _ = timed(plain_buckets, sizes, batch_size)
            print(
                f"| {name} | {len(set(sizes)):,} | {batch_size} | {passes:,} | {seconds:.2f} | {peer / seconds:.2f}x |"
            )


if __name__ == "__main__":
    main()
