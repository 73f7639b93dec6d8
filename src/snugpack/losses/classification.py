"""Sequence classification and regression, under the model's own loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from snugpack.attach.model import device_of, stock_model
from snugpack.attach.pooling import call_pooled
from snugpack.devices import to_device
from snugpack.errors import SnugpackError
from snugpack.layouts.base import Layout
from snugpack.losses.base import Loss, Outcome
from snugpack.plan.batches import Forest
from snugpack.plan.padding import real_span
from snugpack.plan.planner import Pass
from snugpack.plan.sample import IGNORE, Sample
from snugpack.probe import Capabilities


class Classification(Loss):
    """A sample's class or number is its extra ``label``, and its output is its logits."""

    causal = token_labels = can_split = False
    is_stock = True

    def samples(self, rows: Sequence[Sample], *, epoch: int, training: bool) -> Sequence[Sample]:
        return [_supervised_once(sample) for sample in rows]

    def prepare(self, found: Capabilities) -> None:
        """There is no language-model head to look at."""

    def layout(self, found: Capabilities) -> Layout:
        return found.classifier_layout

    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        share, labels, batch = float(one_pass.prediction_weights.sum()), {}, one_pass.batch
        if share:
            given = np.stack([sample.extras["label"] for sample in one_pass.samples])
            _check_classes(given, stock_model(model).config)
            labels = {"labels": to_device(given, device_of(model))}
        if isinstance(batch, Forest):
            output = call_pooled(model, inputs, batch.offsets, **labels)
        else:
            output = model(**inputs, **labels)
        logits = output["logits"].float()
        loss = output["loss"] * share if share else logits.sum() * 0  # from the pass's mean to its share of the step's
        return Outcome(loss, outputs=dict(zip(one_pass.numbers, logits.detach(), strict=False)))


def _supervised_once(sample: Sample) -> Sample:
    """A labelled sample counts as one supervised token, which gives it one share of the step's loss."""
    if "label" not in sample.extras:
        raise SnugpackError("A row has no label. Put it in a column called label or labels.")
    (path,), label = sample.paths, np.asarray(sample.extras["label"])
    labels = np.full(len(path), IGNORE)
    if not (label.dtype.kind == "i" and label.size == 1 and label.item() == IGNORE):
        labels[real_span(path).start] = 0
    return replace(sample, paths=(replace(path, labels=labels),))


def _check_classes(labels: np.ndarray, config: Any) -> None:
    """On a GPU a class out of range ends the process with an assertion that names nothing."""
    has_classes = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
    if labels.dtype.kind != "i" or not has_classes:
        return
    wrong = labels[((labels < 0) & (labels != IGNORE)) | (labels >= config.num_labels)]
    if len(wrong):
        raise SnugpackError(
            f"A row has the label {wrong[0]}, but the model's classes are 0 to {config.num_labels - 1}."
        )
