"""What masked language modelling and classification have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.call import Fit, send, stock_model
from snugpack.data.passages import Collator, pad_passages, padded, passages, token_types
from snugpack.errors import SnugpackError
from snugpack.objectives.protocol import Extent, Step, Work
from snugpack.objectives.text import TextObjective, TextPass
from snugpack.plan.forest import Padded
from snugpack.settings.packing import Packing


class EncoderObjective(TextObjective):
    """Samples are ``Passage`` objects, and every token of a sample sees every other."""

    per_token: ClassVar[bool]  # whether a row has a label for each token, or one for all
    unlabelled: str | None  # what to say of a row that has none, unless the objective makes its own

    def __init__(self, packing: Packing, *, collator: Collator | None = None) -> None:
        if packing.order == "grouped":
            raise SnugpackError("packing.order=grouped gains nothing: an encoder cannot share prefixes. Remove it.")
        super().__init__(packing, causal=False, collator=collator)

    def refuse_inputs_of(self, model: nn.Module) -> None:
        super().refuse_inputs_of(model)
        stock = stock_model(model)
        if getattr(stock.config, "is_encoder_decoder", False):
            raise SnugpackError(f"{type(stock).__name__} is an encoder-decoder, which snugpack does not train.")
        self.pad_id = getattr(stock.config, "pad_token_id", None) or 0

    def collate(self, rows: list[Any]) -> list[Any]:
        return passages(rows, self.collator, self.model_inputs, per_token=self.per_token)

    def pad(self, rows: list[Any]) -> dict[str, Any]:
        return pad_passages(self.collate(rows), self.pad_id, per_token=self.per_token)

    def extent(self, dataset: Any, device: str) -> Extent:
        table = getattr(dataset, "format", {}).get("type", "custom") != "custom"  # measured by column, which is quick
        if hasattr(dataset, "__len__") and not hasattr(dataset, "lengths") and not table:
            dataset = _TokensOnly(dataset)
        return super().extent(dataset, device)

    def plan(self, step: Step) -> Work:
        if self.unlabelled and any(passage.label is None for passage in step.samples):
            raise SnugpackError(self.unlabelled)
        # An encoder's stock evaluation loss is each process's own mean, not one over the tokens of all.
        return replace(super().plan(step), supervised=None)


@dataclass(frozen=True)
class _TokensOnly:
    """A data set without its labels, which need not be one for each token."""

    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        row = self.rows[index]
        if not isinstance(row, Mapping) or "input_ids" not in row:
            return row
        return {name: row.get(name) for name in ("input_ids", "attention_mask")}


def further_inputs(one_pass: TextPass, fit: Fit, device: torch.device) -> dict[str, Tensor]:
    """What the base model needs beyond ``fit.inputs``."""
    layout, inputs = one_pass.layout, {}
    if any(getattr(path, "types", None) is not None for path in one_pass.paths):
        types = [token_types(path) for path in one_pass.paths]
        inputs["token_type_ids"] = padded(types, 0) if isinstance(layout, Padded) else np.concatenate(types)[None]
    if fit.first_position and not isinstance(layout, Padded):
        # RoBERTa does not count a padding token, even within a sample, where a random replacement can put one.
        pad_id = fit.first_position - 1
        counted = [path.tokens != pad_id for path in one_pass.paths]
        inputs["position_ids"] = np.concatenate([pad_id + real.cumsum() * real for real in counted])[None]
    return {name: send(values, device) for name, values in inputs.items()}
