"""Find out which of the card's attention kernels a model can use, by trying each forward and backward."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snugpack.attach.model import outside_inference_mode
from snugpack.attention.kernels import Efficient, Flash, Flash3, Flash4, Heads, Kernel, card_kernels, newer_versions
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.errors import first_line
from snugpack.layouts.forest import ForestLayout
from snugpack.notices import say_once
from snugpack.plan.batches import build_forest
from snugpack.plan.sample import TokenPath
from snugpack.private.flash import BROKEN
from snugpack.probe.comparison import Trial

_WINDOW, _SOFTCAP = 48, 1.5


def try_kernels(trial: Trial, layout: ForestLayout) -> ForestLayout:
    """Return the layout with the kernels that this model's layers will use.

    One that fails leaves its layers to the next.
    """
    if trial.device.type != "cuda" or not trial.heads:
        return layout
    unserved, plain = trial.heads, Scoring(Rule(layout.causal), 1.0)
    softcap = any(heads.softcap for heads in unserved)
    kernels = card_kernels(trial.device, softcap=softcap)
    wanted = newer_versions(trial.device, softcap=softcap)
    is_half = any(heads.dtype.itemsize == 2 for heads in unserved)
    if wanted and is_half and not any(isinstance(kernel, Flash3 | Flash4) for kernel in kernels):
        version = next((one for one in wanted if one in BROKEN), wanted[0])
        why = (
            f"does not load ({BROKEN[version]})"
            if version in BROKEN
            else "is not installed, nor to be had from the hub"
        )
        say_once(f"FlashAttention {version} would be faster here, but it {why}. Results are the same.")
    for kernel in kernels:
        served = {heads for heads in unserved if kernel.serves(heads, plain, gaps=False)}
        if not served:
            continue
        candidate = replace(layout, varlen=(*layout.varlen, kernel))
        problem = _problem(trial, candidate, served)
        if problem:
            say_once(f"Not using this card's {kernel.name} attention kernel ({problem}). Results are the same.")
            continue
        layout = candidate
        if isinstance(kernel, Flash | Efficient):  # the newer ones leave dropout to these
            unserved = unserved - served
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
        error = trial.error(replace(layout, varlen=layout.varlen[::-1]), trial.causal)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # FlashAttention 4 refuses what it lacks by assertions, and its compiler in any way
        return first_line(failure)
    return None if error <= trial.tolerance else f"the model's output is off by {error:.1e}"


def _attention_error(kernel: Kernel, heads: Heads, causal: bool, device: torch.device) -> float:
    """Random inputs, against float32 on the CPU: a tree, and then a flat pass, in a window if the kernel has one."""
    rng, stem = np.random.default_rng(0), np.zeros(140, dtype=np.int64)  # longer than a kernel's tile
    paths = [TokenPath(tokens) for tokens in (stem, np.r_[stem[:70], [1] * 9], np.array([2]))]
    plain, errors = Scoring(Rule(causal), heads.dim**-0.5, softcap=_SOFTCAP if heads.softcap else None), []
    windowed = replace(plain, rule=Rule(causal, window=_WINDOW))
    for share, scoring in (causal, plain), (False, windowed if kernel.serves(heads, windowed, gaps=False) else plain):
        forest = build_forest(paths, share=share)
        counts = heads.count, heads.key_count, heads.key_count, heads.count
        arrays = [rng.standard_normal((len(forest.tokens), count, heads.dim), dtype=np.float32) for count in counts]
        if heads.sinks:
            arrays.append(rng.standard_normal(heads.count, dtype=np.float32) + 2)
        actual = _results(Runs(forest, causal=causal, varlen=(kernel,)), arrays, scoring, device, heads.dtype)
        expected = _results(Runs(forest, causal=causal), arrays, scoring, torch.device("cpu"), torch.float32)
        errors += [(one - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())


def _results(
    runs: Runs, arrays: list[np.ndarray], scoring: Scoring, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the output and the inputs' gradients. ``arrays`` has queries, keys, values, the gradient, any sinks."""
    with outside_inference_mode(), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        q, k, v, grad, *sinks = (torch.from_numpy(array).to(device, dtype) for array in arrays)
        leaves = [x.requires_grad_() for x in (q, k, v, *sinks)]
        out = runs.attend(q, k, v, sinks[0] if sinks else None, scoring)
        return [x.detach().float().cpu() for x in (out, *torch.autograd.grad(out, leaves, grad))]
