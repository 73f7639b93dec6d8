"""Try the layouts, from the best to the plainest."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from snugpack.attach.mixers import Mixers, find_mixers
from snugpack.attach.model import device_of, find_backbone, stock_model
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import Unpackable
from snugpack.layouts.base import Layout
from snugpack.layouts.padded import PaddedLayout, SingleLayout
from snugpack.layouts.rows import RowsLayout
from snugpack.plan.sample import TYPES, TokenPath
from snugpack.probe.comparison import PROBE_STRIDE, Trial, unpackable_on_error
from snugpack.probe.forest import check_forest, check_hybrid
from snugpack.probe.kernels import try_kernels
from snugpack.probe.tokenwise import find_tokenwise


def find_layout(model: nn.Module, causal: bool, call: Callable[..., Any]) -> Layout:
    """Return the best layout that is exact. ``call`` calls the model."""
    with inspecting(model, device_of(model)):
        trial = Trial(model, causal, call)
        return replace(_best_layout(trial), picture_marks=_picture_marks(trial))


def find_rows_layout(model: nn.Module, call: Callable[..., Any]) -> PaddedLayout:
    """Return the best layout that keeps a causal model's own attention and masks."""
    with inspecting(model, device_of(model)):
        trial = Trial(model, True, call)
        with suppress(Unpackable), unpackable_on_error():
            return _check_rows(trial, trial.stock)
        return trial.stock


def _best_layout(trial: Trial) -> Layout:
    try:
        with unpackable_on_error():
            forest = check_forest(trial)
        return try_kernels(trial, forest)
    except Unpackable as error:
        stock = replace(trial.stock, obstacle=str(error), obstacle_kind=type(error))
    if not trial.causal:
        return stock
    if not _is_causal(trial):
        return SingleLayout(obstacle="it is not causal, since a token's output depends on what follows it")
    best: Layout = stock
    with suppress(Unpackable), unpackable_on_error():
        best = rows = _check_rows(trial, stock)
        if rows.mixers.modules:
            best = try_kernels(trial, check_hybrid(trial, rows))
    return best


def _picture_marks(trial: Trial) -> dict[str, bool]:
    stock, marks = stock_model(trial.model), {}
    if stock.config.get_text_config() is not stock.config:
        for name in (name for name in TYPES if name in inspect.signature(type(stock).forward).parameters):
            paths = [replace(path, columns={name: path.column(name)}) for path in trial.paths]
            marked = trial.outputs(trial.stock, trial.stock.build(paths, False))
            marks[name] = trial.distance(marked, trial.expected) <= trial.tolerance
    return marks


def _is_causal(trial: Trial) -> bool:
    """Other tokens later in a row must change nothing, and a row padded in a batch must be what it is alone."""
    first, other = trial.paths[3:]
    changed = TokenPath(np.r_[first.tokens[:4], other.tokens[::-1], other.tokens][: len(first)])
    one, two = (trial.outputs(trial.stock, trial.stock.build([path], False)) for path in (first, changed))
    alone = trial.outputs(trial.stock, trial.stock.build(trial.paths[:1], False))
    return (
        trial.distance(two[:4], one[:4]) <= trial.leak
        and trial.distance(trial.expected[: len(alone)], alone) <= trial.tolerance
    )


def _check_rows(trial: Trial, stock: PaddedLayout) -> RowsLayout:
    batch = stock.build(trial.paths, False)
    backbone, call = find_backbone(stock_model(trial.model)), partial(trial.outputs, stock, batch)
    head = stock_model(trial.model).get_output_embeddings()
    found = find_tokenwise(backbone, call, batch.tokens.shape, trial.tolerance)
    tokenwise = frozenset(module for module in found if head not in module.modules())
    layout = RowsLayout(obstacle=stock.obstacle, pad_id=stock.pad_id, tokenwise=tokenwise)
    if not tokenwise:
        raise Unpackable("no module treats tokens one by one")
    trial.check(layout)
    mixers = find_mixers(backbone, call)
    if mixers:
        with suppress(Unpackable), unpackable_on_error():
            trial.check(replace(layout, mixers=Mixers(mixers, PROBE_STRIDE)))
            return replace(layout, mixers=Mixers(mixers))
    return layout
