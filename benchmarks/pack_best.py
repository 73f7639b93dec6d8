"""What `best` gains on `bfd` at long capacities, where its work limit applies, and what that costs.

Lengths are drawn at random. Target: never more packs than `bfd`.

    python benchmarks/pack_best.py
"""

import sys
import time

import numpy as np

import snugpack

# Capacity, the most samples in a pack, and the lengths.
CASES = [
    (4096, None, "normal", 1400, 200),
    (4096, None, "lognormal", 6.6, 0.7),
    (4096, 4, "lognormal", 6.6, 0.7),
    (131_072, None, "normal", 45_000, 6000),
    (131_072, None, "lognormal", 8, 1),
    (131_072, 32, "lognormal", 8, 1),
]


def main():
    snugpack.pack([51, 27, 26, 23, 23] * 6, 100)  # loads the compiled loops
    print("| Capacity | Most per pack | One million lengths | `bfd` packs | `best` packs | Lower bound | Seconds |")
    print("|---|---|---|---|---|---|---|")
    for capacity, depth, shape, *parameters in CASES:
        drawn = getattr(np.random.default_rng(0), shape)(*parameters, 1_000_000)
        lengths = np.clip(drawn, 1, capacity).astype(np.int64)
        greedy = snugpack.pack(lengths, capacity, algorithm="bfd", max_per_pack=depth)
        start = time.perf_counter()
        best = snugpack.pack(lengths, capacity, max_per_pack=depth)
        print(
            f"| {capacity:,} | {depth or 'no limit'} | {shape}, mean {lengths.mean():,.0f} | {len(greedy):,} "
            f"| {len(best):,} | {best.lower_bound:,} | {time.perf_counter() - start:.1f} |"
        )
        if len(best) > len(greedy):
            sys.exit("Missed the target.")


if __name__ == "__main__":
    main()
