"""A padded call, computed as a forest."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from snugpack.attach.comparison import Trial, clearly_below
from snugpack.attach.forest import ForestLayout, count_after
from snugpack.attach.layout import Layout
from snugpack.attach.packed.call import PaddedCall
from snugpack.attach.packed.outputs import padded_output
from snugpack.attach.packed.support import AWKWARD, USUAL, Forward, Support, call_error
from snugpack.attach.pictures.vision import ENCODED
from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.plan.sample import KEY, POSITION, TokenPath


@dataclass(frozen=True)
class ForestSupport(Support):
    # What the model counts when it numbers positions by itself. None: only right padding can be served.
    counts: Literal["columns", "mask", "tokens"] | None = "columns"
    relative: bool = False  # whether it cannot tell when all of a row's positions are shifted

    def paths(self, backbone: PreTrainedModel, call: PaddedCall) -> list[TokenPath]:
        """A path for each row that has a token."""
        mask, columns = call.mask, dict(call.columns)
        cells = np.broadcast_to(np.arange(mask.shape[1]), mask.shape)
        firsts = mask.argmax(-1)[:, None]
        if "position_ids" not in columns and (self.counts == "tokens" or not call.right_padded):
            columns["position_ids"] = self._positions(call, cells)
        # Rotary scaling may begin above this length, and then follows the highest position of the call.
        positions, plain = columns.get("position_ids", cells), _unscaled_length(call.config)
        if positions.max() < plain:
            if self.relative and "position_ids" in columns:
                columns["position_ids"] = positions - np.take_along_axis(positions, firsts, -1)
        elif positions[mask].max() < positions.max() and _scales_by_length(call.config):
            raise Unpackable("its rotary scaling follows the length of the padding")
        if (mask & (cells - firsts != mask.cumsum(-1) - 1)).any():  # windows count the holes in a mask
            columns[POSITION] = cells - firsts
        return call.paths(backbone, columns, mask)

    def run(
        self,
        backbone: PreTrainedModel,
        forward: Forward,
        call: PaddedCall,
        layout: Layout,
        paths: Sequence[TokenPath],
        budget: int | None = None,
    ) -> tuple[Any, int]:
        """The padded output, and the tokens that were computed."""
        whole = budget is None or call.is_noisy(backbone) or _scales_by_length(call.config)
        groups = [list(range(len(paths)))] if whole else [cut.members for cut in layout.cut(paths, budget or 0)]
        outputs, sizes, places = [], list[int](), dict[int, np.ndarray]()
        for members in groups:
            chosen = [paths[member] for member in members]
            batch = layout.build(chosen, layout.shares)
            places |= {member: own + sum(sizes) for member, own in zip(members, batch.places, strict=True)}
            inputs = call.options | layout.inputs(batch, call.device)
            inputs |= call.pictures.of_forest(batch, chosen, call.device) if call.pictures else {}
            cells = to_device(batch.columns[KEY], call.device) if KEY in batch.columns else None
            if call.embeddings is not None:
                inputs["inputs_embeds"] = call.embeddings.flatten(0, 1)[cells][None]
                del inputs["input_ids"]
            with layout.attached(backbone, batch, backward_later=True), _noise_drawn_padded(backbone, call, cells):
                outputs.append(forward(**inputs))
            sizes.append(batch.tokens.size)
        index = np.zeros(call.mask.shape, dtype=np.int64)  # padding shows some token's values
        index[call.mask] = np.concatenate([places[member] for member in range(len(paths))])
        whole_call = {"image_outputs": call.arguments[ENCODED]["image"]} if call.pictures else {}
        return padded_output(backbone, outputs, sizes, index, call.mask, whole_call), sum(sizes)

    def _positions(self, call: PaddedCall, cells: np.ndarray) -> np.ndarray:
        if self.counts is None:
            raise Unpackable("it numbers positions in a way of its own where padding is not at the end of a row")
        if self.counts == "tokens":
            pad_id = call.config.get_text_config().pad_token_id
            return cells + pad_id + 1 if call.input_ids is None else count_after(call.tokens, pad_id)
        return cells if self.counts == "columns" else call.mask.cumsum(-1) - 1


def forest_support(trial: Trial, layout: ForestLayout) -> ForestSupport:
    backbone: PreTrainedModel = trial.model
    support = ForestSupport(layout, "columns" if layout.counts_after is None else "tokens")
    off, other = call_error(trial, support, AWKWARD), replace(support, counts="mask")
    if layout.counts_after is None and clearly_below(its := call_error(trial, other, AWKWARD), off):
        support, off = other, its
    if not off <= trial.tolerance:
        return replace(support, counts=None)
    # Half precision would hide a small table of positions, so that is looked for too.
    tables = {module for module in backbone.modules() if isinstance(module, nn.Embedding)}
    if _rope(backbone.config) and tables <= set(backbone.get_input_embeddings().modules()):
        far = torch.arange(10, device=trial.device)[None] + min(500, max(0, _unscaled_length(backbone.config) - 11))
        relative = replace(support, relative=True)
        return relative if call_error(trial, relative, USUAL, position_ids=far) <= trial.tolerance else support
    return support


@contextmanager
def _noise_drawn_padded(backbone: PreTrainedModel, call: PaddedCall, cells: Tensor | None) -> Iterator[None]:
    """NEFTune's noise depends on the padded shape, so it is drawn in that."""
    embeddings = backbone.get_input_embeddings()
    with ExitStack() as hooks:
        if call.is_noisy(backbone):
            if "token_type_ids" in call.columns and not hasattr(call.config, "type_vocab_size"):
                raise Unpackable("NEFTune would also add noise to its token types")
            hooks.enter_context(embeddings.register_forward_pre_hook(lambda *_: (call.input_ids,), prepend=True))
            hooks.enter_context(embeddings.register_forward_hook(lambda _, args, out: out.flatten(0, 1)[cells][None]))
        yield


def _rope(config: Any) -> list[dict[str, Any]]:
    """The rotary settings of each kind of layer."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [own for own in settings.values() if isinstance(own, dict)]


def _scales_by_length(config: Any) -> bool:
    return any(own.get("rope_type") in ("dynamic", "longrope") for own in _rope(config))


def _unscaled_length(config: Any) -> int:
    holders = [*_rope(config), vars(config.get_text_config())]
    names = ("original_max_position_embeddings", "max_position_embeddings")
    return min((holder[name] for holder in holders for name in names if holder.get(name)), default=1 << 30)
