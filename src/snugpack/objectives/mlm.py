"""Masked language modelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from snugpack.attention.call import device_of, stock_model
from snugpack.data.passages import Collator, Passage
from snugpack.objectives.encoder import EncoderObjective, further_inputs
from snugpack.objectives.protocol import Outcome
from snugpack.objectives.text import TextPass
from snugpack.plan.masking import Masking
from snugpack.plan.sample import IGNORE, Sample
from snugpack.settings.packing import Packing

_UNLABELLED = "A row has no labels. To mask it, give data_collator=DataCollatorForLanguageModeling(tokenizer)."


class MlmObjective(EncoderObjective):
    """Rows that come with labels, their own or a collator's, are already masked. ``masking`` does the others."""

    per_token = True

    def __init__(self, packing: Packing, *, collator: Collator | None = None, masking: Masking | None = None) -> None:
        super().__init__(packing, collator=collator)
        self.masking, self.unlabelled = masking, None if masking else _UNLABELLED

    def samples(self, collated: Sequence[Passage], *, epoch: int, training: bool) -> Sequence[Sample]:
        # Evaluation always asks the same questions, so that its losses can be compared.
        return [(self._masked(passage, epoch if training else 0),) for passage in collated]

    def run(self, model: nn.Module, one_pass: TextPass) -> Outcome:
        further = further_inputs(one_pass, self.reader.fit, device_of(model))

        def add(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | further

        with stock_model(model).base_model.register_forward_pre_hook(add, with_kwargs=True):
            return super().run(model, one_pass)

    def _masked(self, passage: Passage, epoch: int) -> Passage:
        if passage.label is not None:
            at = np.flatnonzero(passage.label != IGNORE)
            return replace(passage, at=at, targets=passage.label[at])
        if self.masking is None or passage.row is None:
            return passage
        shown, at = self.masking.apply(passage.tokens, epoch=epoch, row=passage.row)
        return replace(passage, tokens=shown, at=at, targets=passage.tokens[at])
