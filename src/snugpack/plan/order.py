"""``order=grouped``: steps whose samples share prefixes, drawn anew each epoch."""

import numpy as np

from snugpack.plan.prefixes import Prefixes


def grouped_steps(prefixes: Prefixes, size: int, *, seed: int, epoch: int) -> list[list[int]]:
    """Walk the prefix tree with every node's children in random order, cut the walk into steps, and shuffle those.

    The short step, if there is one, stays last.
    """
    rng = np.random.default_rng([seed, epoch])
    walk = _random_walk(prefixes, rng)
    steps = [walk[start : start + size] for start in range(0, len(walk), size)]
    full = len(walk) // size
    return [steps[index] for index in rng.permutation(full)] + steps[full:]


def _random_walk(prefixes: Prefixes, rng: np.random.Generator) -> list[int]:
    def close(children: list[list[int]]) -> list[int]:
        return [index for child in rng.permutation(len(children)).tolist() for index in children[child]]

    # The nodes on the way to the current path: each one's depth, and the walks of its finished children.
    nodes: list[tuple[int, list[list[int]]]] = [(0, [])]
    for index, depth in zip(prefixes.order.tolist(), [*prefixes.shared[1:].tolist(), 0], strict=False):
        walk = [index]
        while nodes[-1][0] > depth:
            walk = close([*nodes.pop()[1], walk])
        if nodes[-1][0] < depth:
            nodes.append((depth, []))
        nodes[-1][1].append(walk)
    return close(nodes[0][1])
