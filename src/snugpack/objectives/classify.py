"""Sequence classification and regression, under the model's own loss."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.call import Fit, called_model, device_of, embedding_rows, inspecting, send, stock_model
from snugpack.data.passages import Passage
from snugpack.errors import SnugpackError, say_once
from snugpack.objectives.encoder import EncoderObjective, further_inputs
from snugpack.objectives.pooling import call_pooled, probe_classifier
from snugpack.objectives.protocol import Outcome
from snugpack.objectives.text import TextPass
from snugpack.plan.forest import Padded
from snugpack.plan.passes import Cut
from snugpack.plan.sample import IGNORE, Path, Sample

_ONCE = np.zeros(1, dtype=np.int64)  # a labelled sample is read once, which gives it one share of the step's loss


class ClassifyObjective(EncoderObjective):
    per_token = False
    unlabelled = "A row has no label. Put it in a column called label or labels."
    fit: Fit

    def samples(self, collated: Sequence[Passage], *, epoch: int, training: bool) -> Sequence[Sample]:
        return [(replace(one, at=_ONCE, targets=_ONCE) if _is_labelled(one) else one,) for one in collated]

    def prepare(self, model: nn.Module) -> None:
        stock = stock_model(model)
        for adapter in getattr(called_model(model), "peft_config", {}).values():
            if adapter.is_prompt_learning:
                raise SnugpackError(f"{type(adapter).__name__} adds virtual tokens, which cannot be packed. Use LoRA.")
        if self.packing.mode == "off":
            self.fit = Fit(causal=False, obstacle="packing.mode is off")
        else:
            self.fit = probe_classifier(model)
            if self.fit.obstacle:
                say_once(
                    f"{type(stock).__name__} cannot be packed: {self.fit.obstacle}. "
                    "It trains in length-sorted padded passes instead, with the same result."
                )
        self.padded, self.device = self.fit.obstacle is not None, device_of(model).type

    def filler(self, size: int, largest: int) -> TextPass:
        length = max(1, min(size, largest))
        paths = [Path(np.full(length, int(not self.pad_id)), _ONCE[:0], _ONCE[:0])] * max(1, size // length)
        return TextPass(self.lay_out(paths, Cut([], size, padded=self.padded)), np.zeros(0), paths)

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        return self.fit.attached(model)

    def run(self, model: nn.Module, one_pass: TextPass) -> Outcome:
        if not len(one_pass.weights):
            return Outcome(self._call(model, one_pass)["logits"].float().sum() * 0)
        given = [getattr(path, "label", None) for path in one_pass.paths]
        labels = np.stack([np.array(IGNORE) if label is None else label for label in given])
        _check_classes(labels, stock_model(model).config)
        output = self._call(model, one_pass, labels=send(labels, device_of(model)))
        return Outcome(
            output["loss"] * float(one_pass.weights.sum())
        )  # from the pass's mean to its share of the step's

    def logits(self, model: nn.Module, samples: Sequence[Passage], budget: int) -> Tensor:
        """``[samples, classes]`` on the CPU, in the order given."""
        order, parts = [], []
        for cut in self.cut(samples, budget):
            paths = [samples[member] for member in cut.members]
            with inspecting(model), self.attached(model):
                output = self._call(model, TextPass(self.lay_out(paths, cut), np.zeros(0), paths))
            order += cut.members
            parts.append(output["logits"].float().cpu())
        return torch.cat(parts)[np.argsort(order)]

    def _call(self, model: nn.Module, one_pass: TextPass, **labels: Tensor) -> Any:
        layout, device = one_pass.layout, device_of(model)
        size = embedding_rows(model)
        if layout.tokens.min() < 0 or layout.tokens.max() >= size:
            raise SnugpackError(
                f"Some input_ids are outside the model's vocabulary of {size:,}. Is this its tokenizer?"
            )
        inputs = self.fit.inputs(layout, device) | further_inputs(one_pass, self.fit, device)
        if isinstance(layout, Padded):
            return model(**inputs, **labels)
        return call_pooled(model, inputs, layout.offsets, **labels)


def _is_labelled(passage: Passage) -> bool:
    label = passage.label
    return label is not None and not (label.dtype.kind == "i" and label.size == 1 and label.item() == IGNORE)


def _check_classes(labels: np.ndarray, config: Any) -> None:
    """On a GPU a class out of range ends the process with an assertion that names nothing."""
    if (
        labels.dtype.kind == "i"
        and config.num_labels > 1
        and config.problem_type in (None, "single_label_classification")
    ):
        for label in labels[((labels < 0) & (labels != IGNORE)) | (labels >= config.num_labels)][:1]:
            raise SnugpackError(
                f"A row has the label {label}, but the model's classes are 0 to {config.num_labels - 1}."
            )
