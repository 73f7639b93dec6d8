"""Whether a model's prefixes can be kept from pass to pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from snugpack.attach.model import device_of
from snugpack.attach.trial import inspecting
from snugpack.attention.kept import Entry
from snugpack.attention.rule import Unpackable
from snugpack.attention.scan import KEPT_STRIDE
from snugpack.layouts.base import Layout
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.hybrid import HybridLayout
from snugpack.layouts.kept import OpenPrefixes
from snugpack.plan.keeping import Part
from snugpack.plan.parts import build_parts
from snugpack.probe.comparison import PROBE_STRIDE, Trial, unpackable_on_error

SHARDED, PICTURES = "the weights are sharded", "the data has pictures"
DROPS_LAYERS = "the model drops layers at random"
_KEPT = 2 * PROBE_STRIDE + 1  # tokens; so a scan both takes a state over and scans a part of a block again


@dataclass(frozen=True)
class Keeping:
    """``obstacle`` says why no prefix can be kept. ``token_bytes`` are what a kept token leaves, with gradients."""

    obstacle: str | None = None
    rescales_from: int = 1 << 62  # from this length on, rotary frequencies depend on the longest path of a pass
    token_bytes: int = 0

    def obstacle_for(self, longest: int) -> str | None:
        rescales = f"the model's rotary scaling depends on a sample's length from {self.rescales_from:,} tokens on"
        return self.obstacle or (rescales if longest >= self.rescales_from else None)


def find_keeping(model: nn.Module, layout: Layout, call: Callable[..., Any]) -> Keeping:
    """``layout`` is the one that the probe found. ``call`` calls the model."""
    if not isinstance(layout, ForestLayout):
        return Keeping(f"the model has the {layout.name} layout")
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        return Keeping("FSDP 1 has to go backward before its next forward")
    if drops_layers(model):
        return Keeping(DROPS_LAYERS)
    if isinstance(layout, HybridLayout):
        rows = replace(layout.rows, mixers=replace(layout.rows.mixers, stride=PROBE_STRIDE))
        return _try_keeping(model, HybridLayout(rows=rows), call)
    return _try_keeping(model, ForestLayout(counts_after=layout.counts_after), call)


def drops_layers(model: nn.Module) -> bool:
    """Whether the model has LayerDrop, so that each call in training draws the layers that it runs."""
    return any(vars(module).get("layerdrop") for module in model.modules())


def _try_keeping(model: nn.Module, layout: ForestLayout, call: Callable[..., Any]) -> Keeping:
    """One path in two passes has to give the stock outputs."""
    prefixes = OpenPrefixes()
    try:
        with inspecting(model, device_of(model)), unpackable_on_error():
            trial = Trial(model, True, call)
            path, member = trial.paths[-1], np.array([0])
            edges = np.array([[0], [_KEPT], [len(path)]])
            parts = [Part(member, edges[0], edges[1], keeps=True), Part(member, edges[1], edges[2], level=1)]
            (start, _, _), (rest, _, _) = build_parts(layout.build([path], True), [path], parts)
            with prefixes.seen_by(layout, keeps=True) as first, prefixes.seen_by(layout, keeps=False) as second:
                outputs = torch.cat([trial.outputs(first, start), trial.outputs(second, rest)])
                assert isinstance(first, ForestLayout) and first.keep is not None
                calls, entries = first.keep.calls, list(first.keep.entries.values())
    except Unpackable as error:
        return Keeping(f"the model fails behind one: {error}")
    if calls != len(entries):
        return Keeping("a layer of the model mixes tokens more than once")
    distance = trial.distance(outputs, trial.expected[-len(path) :])
    if not distance <= trial.tolerance:
        return Keeping(f"the model's outputs behind one differ from the stock ones by {distance:.1e}")
    size = sum(_token_bytes(entry, device_of(model)) for entry in entries)
    return Keeping(None, min(_rescaling_lengths(model), default=Keeping.rescales_from), size)


def _token_bytes(entry: Entry, device: torch.device) -> int:
    """Return a token's share of what is kept, and of the gradient that it collects in float32."""
    row = sum(x[0].numel() * (x.element_size() + 4) for x in entry.tensors)
    return row if entry.tokens is None else row // KEPT_STRIDE[device.type != "cpu"]


def _rescaling_lengths(model: nn.Module) -> Iterator[int]:
    """Yield the lengths from which rotary frequencies change. A trial on a few tokens cannot show those."""
    for module in model.modules():
        kinds = vars(module).get("rope_type")
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            config = vars(module).get("config")
            if config is not None and kind == "longrope":
                rope = config.rope_parameters
                yield (rope if layer is None else rope[layer])["original_max_position_embeddings"] + 1
            elif config is not None and "dynamic" in str(kind):
                yield config.max_position_embeddings
