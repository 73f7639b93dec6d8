"""Find out which of the card's attention kernels a model can use, by trying each forward and backward."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.kernels import Heads, Kernel, card_kernels
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.layouts.forest import ForestLayout
from snugpack.notices import say_once
from snugpack.plan.batches import build_forest
from snugpack.plan.sample import TokenPath
from snugpack.probe.comparison import Trial

_WINDOW = 48


def try_kernels(trial: Trial, layout: ForestLayout) -> ForestLayout:
    """Return the layout with the kernels that this model's layers will use.

    One that fails leaves its layers to the next.
    """
    if trial.device.type != "cuda":
        return layout
    unserved, plain = trial.heads, Scoring(Rule(layout.causal), 1.0)
    for kernel in card_kernels(trial.device):
        served = {heads for heads in unserved if kernel.serves(heads, plain, gaps=False)}
        if not served:
            continue
        candidate = replace(layout, varlen=(*layout.varlen, kernel))
        problem = _problem(trial, candidate, served)
        if problem:
            say_once(f"Not using this card's {kernel.name} attention kernel ({problem}). Results are the same.")
        else:
            layout, unserved = candidate, unserved - served
    return layout


def _problem(trial: Trial, layout: ForestLayout, served: Iterable[Heads]) -> str | None:
    """Return what is wrong with the layout's last kernel.

    A model's own backward cannot be tried while it is sharded.
    """
    try:
        for heads in served:
            error = _attention_error(layout.varlen[-1], heads, layout.causal, trial.device)
            if not error <= max(1e-3, 3 * torch.finfo(heads.dtype).eps):
                return f"its output or gradient is off by {error:.1e}"
        error = trial.error(layout, trial.causal)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        return str(failure).strip().partition("\n")[0]
    return None if error <= trial.tolerance else f"the model's output is off by {error:.1e}"


def _attention_error(kernel: Kernel, heads: Heads, causal: bool, device: torch.device) -> float:
    """Random inputs, against float32 on the CPU: a tree, and then a flat pass, in a window if the kernel has one."""
    rng, stem = np.random.default_rng(0), np.zeros(140, dtype=np.int64)  # longer than a kernel's tile
    paths = [TokenPath(tokens) for tokens in (stem, np.r_[stem[:70], [1] * 9], np.array([2]))]
    plain, errors = Scoring(Rule(causal), heads.dim**-0.5), []
    windowed = replace(plain, rule=Rule(causal, window=_WINDOW))
    for share, scoring in (causal, plain), (False, windowed if kernel.serves(heads, windowed, gaps=False) else plain):
        forest = build_forest(paths, share=share)
        counts = heads.count, heads.key_count, heads.key_count, heads.count
        arrays = [rng.standard_normal((len(forest.tokens), count, heads.dim), dtype=np.float32) for count in counts]
        actual = _results(Runs(forest, causal=causal, varlen=(kernel,)), arrays, scoring, device, heads.dtype)
        expected = _results(Runs(forest, causal=causal), arrays, scoring, torch.device("cpu"), torch.float32)
        errors += [(one - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())


def _results(
    runs: Runs, arrays: list[np.ndarray], scoring: Scoring, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the output, and the gradients of queries, keys and values. The last array is the output's gradient."""
    outside = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with outside, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        q, k, v, grad = (torch.from_numpy(array).to(device, dtype) for array in arrays)
        leaves = [x.requires_grad_() for x in (q, k, v)]
        out = runs.attend(q, k, v, None, scoring)
        return [x.detach().float().cpu() for x in (out, *torch.autograd.grad(out, leaves, grad))]
