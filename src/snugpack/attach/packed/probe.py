"""Find out which padded calls a backbone can have packed."""

from typing import Any

from transformers import PreTrainedModel

from snugpack.attach.comparison import Trial, unpackable_on_error
from snugpack.attach.forest import ForestLayout
from snugpack.attach.hybrid import HybridLayout
from snugpack.attach.layout import SingleLayout
from snugpack.attach.model import device_of
from snugpack.attach.packed.call import PaddedCall
from snugpack.attach.packed.forest import forest_support
from snugpack.attach.packed.hybrid import hybrid_support
from snugpack.attach.packed.rows import rows_support
from snugpack.attach.packed.support import USUAL, Forward, Support, call_error
from snugpack.attach.pictures.probe import probe_pictures
from snugpack.attach.pictures.vision import Vision
from snugpack.attach.probe import probe
from snugpack.attach.rows import RowsLayout
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import CausalAttention, Unpackable


def probe_support(backbone: PreTrainedModel, forward: Forward) -> Support:
    """Raises ``Unpackable`` if none can."""
    if getattr(backbone.config, "is_encoder_decoder", False):
        raise Unpackable("it is an encoder-decoder")
    with unpackable_on_error():
        layout = probe(backbone, call=forward)
        if isinstance(layout, SingleLayout):
            encoder = probe(backbone, causal=False, call=forward)
            layout = layout if encoder.obstacle_kind is CausalAttention else encoder
        if not isinstance(layout, ForestLayout | RowsLayout):
            raise Unpackable(layout.obstacle)
        with inspecting(backbone, device_of(backbone)):
            trial = Trial(backbone, layout.causal, forward)
            support = _support(trial, layout)
            if not (off := call_error(trial, support, USUAL)) <= trial.tolerance:
                raise Unpackable(f"its packed outputs differ from the stock ones by {off:.1e}")
    return support


def probe_picture_support(backbone: PreTrainedModel, support: Support, call: PaddedCall) -> Support:
    """``support`` is the backbone's for text. One of the call's own pictures is tried."""

    def forward(**arguments: Any) -> Any:
        return backbone.forward(**arguments)  # as the trial has replaced it, and without the backbone's hooks

    specimen = next(path for path in call.paths(backbone, call.columns, call.mask) if path.pictures)
    with unpackable_on_error():
        layout = probe_pictures(backbone, support.layout, specimen, lambda picture: picture.source, forward)
    if not layout.packs:
        raise Unpackable(layout.obstacle)
    if Vision(backbone).owner is not backbone:
        raise Unpackable("its backbone does not take a tower's features")
    if not isinstance(layout, RowsLayout):
        return support
    with unpackable_on_error(), inspecting(backbone, device_of(backbone)):
        return rows_support(Trial(backbone, True, forward), layout)


def _support(trial: Trial, layout: ForestLayout | RowsLayout) -> Support:
    if isinstance(layout, HybridLayout):
        return hybrid_support(trial, layout)
    return forest_support(trial, layout) if isinstance(layout, ForestLayout) else rows_support(trial, layout)
