"""Every algorithm on the 16,279,552 lengths of BERT's Wikipedia data (Krell et al., arXiv 2107.02027).

Each gets a fresh process, so its time includes loading the compiled loops, and its peak memory includes the input.
Targets: under a minute and 2 GB; with `best`, at most 8,144,000 packs of up to three, and 8,135,900 with no limit.

    SNUGPACK_DATA=... python benchmarks/pack_wikipedia.py
"""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import snugpack
from snugpack.commands.bench.resident import peak_resident

CASES = [
    *(("spfhp", depth) for depth in (2, 3, 8, None)),
    ("lpfhp", None),
    ("bfd", 3),
    ("nnlshp", 3),
    ("best", 3),
    ("best", None),
]
MOST_PACKS = {("best", 3): 8_144_000, ("best", None): 8_135_900}


def measure(file, algorithm, depth):
    peak_resident()  # where the system keeps no peak, this starts the watch
    counts = json.loads(file.read_text())["counts_by_length"]
    lengths = np.repeat([int(length) for length in counts], list(counts.values()))
    np.random.default_rng(0).shuffle(lengths)
    start = time.perf_counter()
    packs = snugpack.pack(lengths, 512, algorithm=algorithm, max_per_pack=depth)
    seconds = time.perf_counter() - start
    gigabytes = peak_resident() / 1e9
    assert (np.bincount(packs.indices, minlength=len(lengths)) == 1).all()
    assert np.add.reduceat(lengths[packs.indices], packs.offsets[:-1]).max() <= 512
    assert np.diff(packs.offsets).max() <= (depth or 512)
    return len(packs), packs.fill, packs.lower_bound, seconds, gigabytes


def main():
    if "SNUGPACK_DATA" not in os.environ:
        print("Skipped: set SNUGPACK_DATA to the folder that holds lengths-wikipedia-512.json.")
        return
    file = Path(os.environ["SNUGPACK_DATA"], "lengths-wikipedia-512.json")
    print("| Algorithm | Most per pack | Packs | Fill | Lower bound | Seconds | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in CASES:
            packs, fill, bound, seconds, gigabytes = pool.submit(measure, file, *case).result()
            print(
                f"| `{case[0]}` | {case[1] or 'no limit'} | {packs:,} | {fill:.3%} | {bound:,} "
                f"| {seconds:.1f} | {gigabytes:.2f} |"
            )
            if seconds >= 60 or gigabytes >= 2 or packs > MOST_PACKS.get(case, packs):
                missed.append(case)
    if missed:
        sys.exit(f"Missed the target: {missed}")


if __name__ == "__main__":
    main()
