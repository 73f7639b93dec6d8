"""Rectangles and kept keys against one dense mask over the whole tree, in float64."""

import numpy as np
import pytest
import torch

from snugpack.attention import tiles
from snugpack.attention.kept import Kept, Seen
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.plan.batches import build_forest
from snugpack.plan.keeping import walk_paths
from snugpack.plan.parts import build_parts
from snugpack.plan.sample import TokenPath
from tests.attention.test_runs import KERNELS, calls, errors, naive, whole_mask  # noqa: F401
from tests.oracle import distance, random_tree


@pytest.fixture
def small_tiles(monkeypatch):
    made, forward = set(), tiles.Tile.forward
    for name, size in {"_LONG_RUN": 10, "_LEAST_KEYS": 3, "_LEAST_CELLS": 20, "_MOST_QUERIES": 9}.items():
        monkeypatch.setattr(tiles, name, size)
    monkeypatch.setattr(tiles.Tile, "forward", lambda tile, *args: made.add(tile.causal) or forward(tile, *args))
    return made


@pytest.mark.parametrize("shape", ["flat", "tree", "gaps"])
@pytest.mark.parametrize(("threads", "dtype", "most"), [(1, torch.float32, 1e-5), (3, torch.bfloat16, 2e-2)])
def test_tiles_equal_the_dense_mask(shape, threads, dtype, most, small_tiles, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert errors(Rule(), shape, dtype=dtype) < most
    assert small_tiles == {True, shape == "flat"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kernel", "window"), [(None, None), (None, 6), ("flash", 6), ("efficient", None)])
def test_passes_behind_kept_keys_equal_the_whole_tree(seed, kernel, window, small_tiles, calls):  # noqa: F811
    paths = [TokenPath.causal(row["input_ids"]) for row in random_tree(np.random.default_rng(seed), 12)]
    whole, rule = build_forest(paths), Rule(window=window)
    dtype, most = (torch.float16, 2e-3) if kernel else (torch.float32, 1e-5)
    torch.manual_seed(seed)
    *exact, grad = (torch.randn(len(whole.tokens), n, 16).to(dtype).double().requires_grad_() for n in (4, 2, 2, 4))
    expected = naive(*exact, whole_mask(whole, rule), 0.3)
    expected.backward(grad)
    ours, parts = [x.detach().float().requires_grad_() for x in exact], walk_paths(paths, max(map(len, paths)))
    numbered = type(whole)(**vars(whole) | {"tokens": np.arange(len(whole.tokens))})
    kept, losses, seen = [], [], np.zeros(len(whole.tokens), dtype=bool)
    for part, (forest, _, _) in zip(parts, build_parts(numbered, paths, parts), strict=True):
        kept[part.level :], own = [Kept()] * part.keeps, forest.tokens
        earlier, keep = list(map(Seen, kept[: part.level])), kept[-1] if part.keeps else None
        runs = Runs(forest, causal=True, varlen=(KERNELS[kernel],) if kernel else (), earlier=earlier, keep=keep)
        out = runs.attend(*(x[own].to(dtype) for x in ours), None, Scoring(rule, 0.3))
        assert distance(out.double(), expected[own]) < most
        losses.append((out * grad.detach()[own] * torch.tensor(~seen[own])[:, None, None]).sum())
        seen[own] = True
    for loss in reversed(losses):
        loss.backward()
    assert max(distance(a.grad.double(), b.grad) for a, b in zip(ours, exact, strict=True)) < most
    assert any(part.keeps for part in parts) and bool(calls) == bool(kernel)
