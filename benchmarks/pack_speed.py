"""Best-fit decreasing on one million lengths, against the lightbinpack package.

Target: at least as fast as the quickest of its three best-fit functions, at every capacity. It is given a list, which
is what it reads fastest, and the longest length as a hint. Our times include checking the lengths and shuffling the
packs, and leave out the first call, which loads the compiled loops.

    python benchmarks/pack_speed.py
"""

import sys
from functools import partial
from timeit import repeat

import lightbinpack
import numpy as np

import snugpack

SAMPLES = 1_000_000


def fastest(call, times=5):
    return min(repeat(call, number=1, repeat=times))


def main():
    print("| Capacity | Lengths | lightbinpack | ours, from an array | ours, from a list | Packs: theirs, ours |")
    print("|---|---|---|---|---|---|")
    worst = float("inf")
    for capacity in 512, 4096, 131_072:
        rng = np.random.default_rng(0)
        shapes = {
            "uniform": rng.integers(1, capacity + 1, SAMPLES),
            "log-normal": np.clip(rng.lognormal(np.log(capacity / 8), 1, SAMPLES), 1, capacity).astype(np.int64),
        }
        for shape, array in shapes.items():
            listed, longest = array.tolist(), int(array.max())
            peers = {
                "bfd": partial(lightbinpack.bfd, listed, capacity),
                "obfd": partial(lightbinpack.obfd, listed, capacity, longest),
                "obfdp": partial(lightbinpack.obfdp, listed, capacity, longest),
            }
            name = min(peers, key=lambda name: fastest(peers[name], times=1))
            theirs = fastest(peers[name])
            ours = partial(snugpack.pack, capacity=capacity, algorithm="bfd")
            packs = len(ours(array))
            seconds = [fastest(partial(ours, lengths)) for lengths in (array, listed)]
            worst = min(worst, theirs / max(seconds))
            cells = " | ".join(f"{1000 * time:.0f} ms ({theirs / time:.1f}x)" for time in seconds)
            print(
                f"| {capacity:,} | {shape} | {1000 * theirs:.0f} ms (`{name}`) | {cells} "
                f"| {len(peers[name]()):,}, {packs:,} |"
            )
    if worst < 1:
        sys.exit(f"Missed the target: {worst:.2f}x in the worst case.")


if __name__ == "__main__":
    main()
