"""Find out which padded calls a backbone can have packed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from snugpack.attach.model import device_of, padding_id, stock_model
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import CausalAttention, Unpackable
from snugpack.devices import to_device
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.hybrid import HybridLayout
from snugpack.layouts.padded import AsGivenLayout, PaddedLayout, SingleLayout
from snugpack.layouts.rotary import has_only_rotary_positions, unscaled_length
from snugpack.layouts.rows import RowsLayout
from snugpack.plan.planner import Pass
from snugpack.plan.sample import PADDING, TokenPath
from snugpack.probe.comparison import Trial, clearly_below, unpackable_on_error
from snugpack.probe.layout import find_layout
from snugpack.probe.pictures import find_picture_layout
from snugpack.vision.tower import Vision, language_model

# Masks to try, with x for a real token.
_USUAL = ("xxxxxxxxxx", "xxxxxx....", "xxxxxxxx..")
_AWKWARD = ("....xxxxxx", "xx...xxxx.", "....xxxxx.")
_LEFT = ("....xxxxxx", "..xxxxxx..", "....xxxxx.")


def find_call_layout(backbone: PreTrainedModel, forward: Callable[..., Any]) -> Layout:
    if getattr(backbone.config, "is_encoder_decoder", False):
        return PaddedLayout(obstacle="it is an encoder-decoder")
    try:
        with unpackable_on_error():
            layout = find_layout(backbone, True, forward)
            if isinstance(layout, SingleLayout):
                encoder = find_layout(backbone, False, forward)
                layout = layout if encoder.obstacle_kind is CausalAttention else encoder
            return _tried_on_calls(backbone, forward, layout) if layout.packs else layout
    except Unpackable as reason:
        return PaddedLayout(obstacle=str(reason))


def find_picture_call_layout(backbone: PreTrainedModel, text_layout: Layout, call: PaddedCall) -> Layout:
    """One of the call's own pictures is tried."""

    def forward(**arguments: Any) -> Any:
        return backbone.forward(**arguments)  # as the trial has replaced it, and without the backbone's hooks

    specimen = next(path for path in call.paths(call.columns, call.mask) if path.pictures)
    try:
        with unpackable_on_error():
            layout = find_picture_layout(backbone, text_layout, specimen, lambda picture: picture.source, forward)
            if not layout.packs:
                return layout
            if Vision(backbone).owner is not backbone:
                return PaddedLayout(obstacle="its backbone does not take a tower's features")
            if not isinstance(layout, RowsLayout):
                return text_layout
            with inspecting(backbone, device_of(backbone)):
                return _rows_for_calls(Trial(backbone, True, forward), layout)
    except Unpackable as reason:
        return PaddedLayout(obstacle=str(reason))


def ignores_left_padding(model: nn.Module, layout: Layout) -> bool:
    """Whether a causal row that is padded on the left gives the outputs that it gives alone."""
    if type(layout) is not ForestLayout or not has_only_rotary_positions(language_model(model)):
        return False
    with inspecting(model, device_of(model)):
        trial, as_given = Trial(model, True, model), AsGivenLayout()
        tokens, offset = trial.paths[-1].tokens, min(20, unscaled_length(stock_model(model).config) // 2)
        padding = np.r_[np.ones(offset, dtype=np.int64), np.zeros_like(tokens)]
        row = TokenPath(np.r_[np.full(offset, padding_id(model)), tokens], columns={PADDING: padding})
        outputs = trial.outputs(as_given, as_given.build([row], False))[offset:]
        return trial.distance(outputs, trial.expected[-len(tokens) :]) <= trial.tolerance


def _tried_on_calls(backbone: PreTrainedModel, forward: Callable[..., Any], layout: Layout) -> Layout:
    with inspecting(backbone, device_of(backbone)):
        trial = Trial(backbone, layout.causal, forward)
        if isinstance(layout, HybridLayout):
            layout = _hybrid_for_calls(trial, layout)
        elif isinstance(layout, ForestLayout):
            layout = _forest_for_calls(trial, layout)
        elif isinstance(layout, RowsLayout):
            layout = _rows_for_calls(trial, layout)
        error = _call_error(trial, layout, _USUAL)
    if not error <= trial.tolerance:
        raise Unpackable(f"its packed outputs differ from the stock ones by {error:.1e}")
    return layout


def _rows_for_calls(trial: Trial, layout: RowsLayout) -> RowsLayout:
    return replace(layout, any_padding=_call_error(trial, layout, _AWKWARD) <= trial.tolerance)


def _hybrid_for_calls(trial: Trial, layout: HybridLayout) -> ForestLayout:
    layout = replace(layout, rows=_rows_for_calls(trial, layout.rows))
    if not all(_ignores_ids_of_padding(trial, rows) for rows in (_LEFT, _LEFT[:1])):  # some mask no lone row
        return layout
    masking = _forest_for_calls(trial, replace(layout, masks_left_padding=True), _LEFT)
    return layout if masking.counts is None else masking


def _ignores_ids_of_padding(trial: Trial, rows: Sequence[str]) -> bool:
    """Two calls of one shape round alike, so this shows a leak that half precision would hide among the rounding."""
    mask = _mask_of(rows)
    one, other = (trial.call(**_arguments(trial, mask, int(pad_id)))[0][mask] for pad_id in trial.paths[0].tokens[:2])
    return torch.equal(one, other) or trial.distance(one.float(), other.float()) <= trial.leak


def _forest_for_calls(trial: Trial, layout: ForestLayout, awkward: Sequence[str] = _AWKWARD) -> ForestLayout:
    """Find out how the model numbers the positions of a padded row, and whether it can tell where they start."""
    backbone: PreTrainedModel = trial.model
    layout = replace(layout, counts="columns" if layout.counts_after is None else "tokens")
    error = _call_error(trial, layout, awkward)
    if layout.counts_after is None:
        by_mask = replace(layout, counts="mask")
        error_by_mask = _call_error(trial, by_mask, awkward)
        if clearly_below(error_by_mask, error):
            layout, error = by_mask, error_by_mask
    if not error <= trial.tolerance:
        return replace(layout, counts=None)
    if not has_only_rotary_positions(backbone):
        return layout
    far = torch.arange(10, device=trial.device)[None] + min(500, max(0, unscaled_length(backbone.config) - 11))
    relative = replace(layout, relative=True)
    return relative if _call_error(trial, relative, _USUAL, position_ids=far) <= trial.tolerance else layout


def _call_error(trial: Trial, layout: Layout, rows: Sequence[str], **arguments: Any) -> float:
    """Return how far a served call is from the stock one, at real tokens and in the pooler."""
    backbone: PreTrainedModel = trial.model
    mask = _mask_of(rows)
    arguments |= _arguments(trial, mask, padding_id(backbone))
    expected = trial.call(**arguments)

    layout, paths = layout.for_call(PaddedCall(backbone, arguments))
    batch = layout.build(paths, layout.shares)
    with layout.attached(backbone, batch, paths):
        output = trial.call(**layout.inputs(backbone, batch, paths))
    whole = Pass(layout=layout, batch=batch, paths=paths, weights=np.zeros(len(paths)), numbers=range(len(paths)))
    actual = layout.padded_output([whole], [output])

    pairs = [(actual[0][mask].float(), expected[0][mask].float())]
    if "pooler_output" in expected and mask[:, 0].all():
        pairs.append((actual["pooler_output"].float(), expected["pooler_output"].float()))
    return max(trial.distance(ours, stock) if ours.shape == stock.shape else np.inf for ours, stock in pairs)


def _mask_of(rows: Sequence[str]) -> np.ndarray:
    return np.array([[cell == "x" for cell in row] for row in rows])


def _arguments(trial: Trial, mask: np.ndarray, pad_id: int) -> dict[str, Any]:
    ids = np.where(mask, np.stack([trial.paths[n].tokens[:10] for n in (3, 4, 3)[: len(mask)]]), pad_id)
    tensors = {"input_ids": to_device(ids, trial.device), "attention_mask": to_device(mask.astype(int), trial.device)}
    return tensors | ({"return_dict": True, "use_cache": False} if trial.causal else {"return_dict": True})
