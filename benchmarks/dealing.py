"""How evenly a step is dealt to many processes, by simulation: 8 samples each, drawn with replacement.

python -m benchmarks.dealing
"""

import sys
import time

import numpy as np

from benchmarks import harness
from snugpack.plan.deal import deal_paths
from snugpack.plan.order import grouped_steps
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath

EACH, STEPS = 8, 5


def loads(paths: list[TokenPath], hands: list[list[int]], share: bool) -> np.ndarray:
    trees = [find_prefixes([paths[index] for index in hand]) for hand in hands]
    return np.array([tree.cost() if share else tree.lengths.sum() for tree in trees])


def simulate(pool: list[TokenPath], processes: int, grouped: bool) -> dict[str, float]:
    rng, size, rows = np.random.default_rng(processes), EACH * processes, []
    # Grouping needs an epoch to choose from; it is as large as the file, or as the steps drawn.
    epoch = [pool[index] for index in rng.integers(len(pool), size=max(len(pool), size * STEPS))]
    steps = (
        grouped_steps(find_prefixes(epoch), size, seed=0, epoch=0)
        if grouped
        else np.arange(size * STEPS).reshape(-1, size)
    )
    for step in steps[:STEPS]:
        paths = [epoch[index] for index in step]
        in_order = loads(paths, np.arange(size).reshape(processes, -1).tolist(), False)
        flat = loads(paths, deal_paths(paths, processes, share=False), False)
        started = time.perf_counter()
        hands = deal_paths(paths, processes, share=True)
        seconds = time.perf_counter() - started
        tree, even_share = loads(paths, hands, True), find_prefixes(paths).cost() / processes
        evenness = [load.mean() / load.max() for load in (in_order, flat, tree)]
        rows.append(
            [
                *evenness,
                tree.max() / max(map(len, paths)),
                tree.max() / flat.max(),
                tree.max() / even_share,
                1000 * seconds,
            ]
        )
    names = ("in order", "flat", "tree", "busiest/longest sample", "busiest, tree/flat", "busiest/even share", "ms")
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))


def main() -> None:
    print("The first three figures are the average process's tokens over the busiest one's.")
    worst = {"flat": 1.0, "tree": 1.0}
    for name in "dialogue-state.jsonl", "replies.jsonl", "math.jsonl":
        store = harness.tokenised(name)
        pool = [TokenPath.causal(*store.paths(index)[0]) for index in range(len(store))]
        deal_paths(pool[:16], 2, share=True)  # compiles
        for grouped in (False, True) if name.startswith("dialogue") else (False,):
            for processes in 8, 64, 512:
                figures = simulate(pool, processes, grouped)
                cells = ", ".join(f"{label} {value:.3f}" for label, value in figures.items())
                print(f"{name}, {'grouped' if grouped else 'shuffled'}, {processes} processes: {cells}")
                if not grouped:
                    worst = {mode: min(value, figures[mode]) for mode, value in worst.items()}
    outcomes = [harness.judge(f"least evenness, shuffled, {mode}", value, 0.95) for mode, value in worst.items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
