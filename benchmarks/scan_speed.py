"""One Gated DeltaNet mixer of Qwen3.5-0.8B on the same forests: snugpack's blocks against tree-recurrence.

That package brings no attention that runs on a CPU, so only the mixer is compared. It has to be installed.

python -m benchmarks.scan_speed
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
import tree_recurrence

from benchmarks import harness, hybrid_speed
from snugpack.attach.mixers import Mixers
from snugpack.plan.batches import Forest, build_forest
from snugpack.plan.cuts import cut_tree

SAMPLES, BUDGET = 16, 2048


def ours(mixer: Any, forest: Forest, states: torch.Tensor) -> torch.Tensor:
    with Mixers(frozenset([mixer])).attachment(forest)(mixer):
        return mixer(states)


def theirs(mixer: Any, forest: Forest, states: torch.Tensor) -> torch.Tensor:
    """Their segments end at every branch point, and ours only at a leaf."""
    edges = np.unique([*forest.offsets, *(sees[-1] + 1 for sees in forest.sees if len(sees))])
    runs = np.searchsorted(forest.offsets, edges[:-1], side="right") - 1
    keys = [np.r_[forest.sees[run], forest.offsets[run] : end] for run, end in zip(runs, edges[1:], strict=True)]
    return mixer(
        states,
        tree_kv_index=torch.tensor(np.concatenate(keys)),
        tree_cu_seqlens_q=torch.tensor(edges, dtype=torch.int32),
        tree_cu_seqlens_k=torch.tensor(np.cumsum([0, *map(len, keys)]), dtype=torch.int32),
    )


def timed(run: Callable[..., torch.Tensor], forests: list[Forest]) -> harness.Result:
    model = hybrid_speed.build("qwen3_5_text", vocab_size=8, num_hidden_layers=1, layer_types=["linear_attention"])
    if run is theirs:
        tree_recurrence.install(model)
    start, losses = time.perf_counter(), []
    for forest in forests:
        loss = run(model.model.layers[0].linear_attn, forest, torch.randn(1, len(forest.tokens), 1024)).square().mean()
        loss.backward()
        losses.append(loss.item())
    return harness.Result(time.perf_counter() - start, losses, harness.peak_resident())


def main() -> None:
    transformers.logging.set_verbosity_error()
    store = harness.tokenised("dialogue-state.jsonl")
    for order in "grouped", "shuffled":
        (step,) = harness.draw_steps(store, SAMPLES, 1, grouped=order == "grouped")
        paths = [store.paths(index)[0] for index in step]
        forests = [build_forest([paths[member] for member in cut.members]) for cut in cut_tree(paths, BUDGET)]
        arms = {"snugpack": ours, "tree-recurrence": theirs}
        results = {name: harness.isolated(partial(timed, run, forests)) for name, run in arms.items()}
        harness.check_same_losses(results)
        for name, result in results.items():
            print(f"{order:10}{name:18}{result.seconds:6.1f} s{result.peak / 1e6:8,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
