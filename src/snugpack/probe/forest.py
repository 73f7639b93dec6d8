"""The checks that a model has to pass to get the forest. Each raises ``Unpackable`` with the reason."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugpack.attach.model import replaced, stock_model
from snugpack.attention.rule import Unpackable
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.hybrid import HybridLayout
from snugpack.layouts.rows import RowsLayout
from snugpack.plan.batches import build_forest
from snugpack.probe.comparison import PROBE_STRIDE, Trial, clearly_below


def check_forest(trial: Trial) -> ForestLayout:
    layout = ForestLayout(causal=trial.causal)
    error = trial.error(layout, trial.causal)
    if getattr(stock_model(trial.model).config.get_text_config(), "pad_token_id", None) == 1:
        other = replace(layout, counts_after=1)
        its_error = trial.error(other, trial.causal)
        if clearly_below(its_error, error):
            layout, error = other, its_error
    if not trial.layers:
        raise Unpackable("it does not use transformers' attention interface")
    _check_isolation(trial, layout)
    _check_positions(trial, layout)
    if not error <= trial.tolerance:
        raise Unpackable(f"its packed outputs differ from the stock ones by {error:.1e}")
    return layout


def check_hybrid(trial: Trial, rows: RowsLayout) -> HybridLayout:
    """Any other way of mixing tokens than the ``rows``' mixers and attention shows as a leak."""
    layout = HybridLayout(rows=replace(rows, mixers=replace(rows.mixers, stride=PROBE_STRIDE)))
    with ExitStack() as stack:
        for mixer in rows.mixers.modules:  # in training, one fused kernel may do all of a mixer's work
            stack.enter_context(replaced(mixer, "training", True))
        _check_isolation(trial, layout)
    _check_isolation(trial, layout)
    _check_positions(trial, layout)
    trial.check(layout)
    return HybridLayout(rows=rows)


def _check_isolation(trial: Trial, layout: ForestLayout) -> None:
    """Make one sample's embeddings NaN. No leak is too small to carry that to a neighbour, in any precision.

    Ids can cross too, as in a table of n-grams, so the sample has to look up what its equal before it does.
    """
    flat = layout.build(trial.paths, False)
    start, end = flat.offsets[1:3].tolist()

    def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(-2, torch.arange(start, end, device=embeddings.device), torch.nan)

    def compare(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        for ids in (ids[0] for ids in args if isinstance(ids, Tensor) and ids.shape[:2] == (1, len(flat.tokens))):
            if not torch.equal(ids[:start], ids[start:end]):
                raise Unpackable("what a token looks up depends on the sample before it")

    with ExitStack() as hooks:
        hooks.enter_context(stock_model(trial.model).get_input_embeddings().register_forward_hook(poison))
        for table in (module for module in trial.model.modules() if isinstance(module, nn.Embedding)):
            hooks.enter_context(table.register_forward_pre_hook(compare))
        outputs = trial.outputs(layout, flat)
    if outputs[:start].isnan().any() or outputs[end:].isnan().any():
        raise Unpackable("state crosses from one sample to the next")


def _check_positions(trial: Trial, layout: ForestLayout) -> None:
    """Rounding can hide a model that counts tokens itself, and long passes may be the first to show it."""
    flat, length = build_forest(trial.paths, share=False), len(trial.paths[0])
    with _counting(trial.layers, len(flat.tokens)):
        outputs = trial.outputs(layout, flat)
    if not torch.equal(outputs[:length], outputs[length : 2 * length]) and torch.equal(
        outputs, trial.outputs(layout, replace(flat, positions=flat.positions * 2))
    ):
        raise Unpackable("it ignores position_ids")


@contextmanager
def _counting(layers: set[nn.Module], tokens: int) -> Iterator[None]:
    """Refuse attention layers that number the tokens of the pass, as Llama 4's do to scale far queries."""
    inside: list[bool] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if inside and func is torch.arange and len(result) == tokens:
                raise Unpackable("its attention layers count tokens instead of reading position_ids")
            return result

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: inside.append(True)))
            stack.enter_context(layer.register_forward_hook(lambda *_: inside.clear()))
        with Watch():
            yield
