"""Find the modules that treat tokens one by one, by trying each on a shuffled part of its input."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from snugpack.attach.model import replaced
from snugpack.attach.selection import Selection
from snugpack.layouts.rows import takes_tokens
from snugpack.private.models import output_recorders
from snugpack.private.torch import tree_leaves, tree_map_only


def find_tokenwise(
    backbone: nn.Module, call: Callable[[], object], shape: tuple[int, ...], tolerance: float
) -> frozenset[nn.Module]:
    """Return the outermost such modules that hold a matrix. ``call`` runs the model on a batch of this ``shape``.

    Each is tried in the middle of that call, where a sharding engine has gathered its weights.
    """
    cells = int(np.prod(shape))
    chosen = np.random.default_rng(0).permutation(cells)[: cells // 2 + 1]
    selection = Selection(shape, chosen, np.zeros(cells, dtype=np.int64))
    verdicts: dict[nn.Module, bool] = {}
    trying: list[nn.Module] = []

    def tried(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if trying:
            return forward(*args, **kwargs)
        fits = takes_tokens(selection, args, kwargs)
        inputs = tree_map_only(Tensor, selection.select, (args, kwargs)) if fits else None  # before any change in place
        output = forward(*args, **kwargs)
        trying.append(module)
        verdicts[module] = (
            fits and verdicts.get(module, True) and _follows(forward, inputs, output, selection, tolerance)
        )
        trying.clear()
        return output

    with ExitStack() as stack:
        for module in _candidates(backbone):
            stack.enter_context(replaced(module, "forward", partial(tried, module, module.forward)))
        call()

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from [child] if verdicts.get(child) else outermost(child)

    found = frozenset(outermost(backbone))
    # One that also serves inside another, as a shared adapter may, would be given tokens that are already selected.
    return found - {inner for module in found for inner in module.modules() if inner is not module}


def _follows(forward: Callable[..., Any], inputs: Any, output: Any, selection: Selection, tolerance: float) -> bool:
    """Whether the selected tokens give their own outputs, and one that is NaN stays alone."""
    leaves = [leaf for leaf in tree_leaves(output) if leaf is not None]
    if not leaves or not all(isinstance(leaf, Tensor) and selection.holds(leaf) for leaf in leaves):
        return False
    middle = selection.count // 2

    def tokens(values: Tensor) -> Tensor:
        return values.reshape(selection.count, -1)

    def poisoned(values: Tensor) -> Tensor:
        values = values.clone()
        if values.is_floating_point():
            tokens(values)[middle] = torch.nan
        return values

    try:
        args, kwargs = tree_map_only(Tensor, poisoned, inputs)
        actual = [leaf for leaf in tree_leaves(forward(*args, **kwargs)) if leaf is not None]
        others = torch.arange(selection.count) != middle
        for mine, stock in zip(actual, map(selection.select, leaves), strict=True):
            if mine.shape != stock.shape:
                return False
            mine, stock = (tokens(values).cpu().double()[others] for values in (mine, stock))
            mine, stock = (values.nan_to_num(torch.nan, 1e30, -1e30) for values in (mine, stock))
            if not (mine - stock).norm() <= tolerance * stock.norm():
                return False
    except torch.OutOfMemoryError:
        raise
    except Exception:  # it needs the batch's true shape
        return False
    return True


def _candidates(backbone: nn.Module) -> Iterator[nn.Module]:
    """Layers are checkpointed, and routers have their logits recorded, so those stay outside what is selected."""
    outside = {
        module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer | PreTrainedModel)
    }
    routers = set(_routers(backbone))
    for module in backbone.modules():
        inside = set(module.modules())
        if inside.isdisjoint(outside) and routers.isdisjoint(inside - {module}) and _holds_matrix(module):
            yield module


def _holds_matrix(module: nn.Module) -> bool:
    """A sharded weight may have lost its shape."""
    linear = any(isinstance(inner, nn.Linear) for inner in module.modules())
    return linear or any(len(getattr(one, "ds_shape", one.shape)) > 1 for one in module.parameters())


def _routers(backbone: nn.Module) -> Iterator[nn.Module]:
    for model in backbone.modules():
        recorders = output_recorders(model).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, layer = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None)
            for name, module in model.named_modules():
                if kind in type(module).__mro__ and (not layer or layer.strip(".") in name):
                    yield module
