"""The stock model's outputs for a padded batch, computed a few rows at a time.

Metrics see every position, padding included, so these rows are not packed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional

from snugpack.attach.head import Head, head_inputs
from snugpack.attach.logits import LogitTransform, chunk_rows
from snugpack.attach.model import stock_model
from snugpack.losses.metrics import TokenMetrics
from snugpack.plan.sample import IGNORE, TYPES
from snugpack.private.torch import tree_map_only
from snugpack.trainer.preprocessing import Part, Preprocess, joined

Batch = Mapping[str, Tensor]

_BY_ROW = {"input_ids", "attention_mask", "position_ids", "labels", *TYPES}


def has_plain_rows(batch: Any) -> bool:
    """Whether each input has one entry for each row, unlike pictures."""
    return (
        isinstance(batch, Mapping)
        and {"input_ids"} <= batch.keys() <= _BY_ROW
        and all(isinstance(one, Tensor) and len(one) == len(batch["input_ids"]) for one in batch.values())
        and batch["input_ids"].ndim == 2
    )


def classify(model: nn.Module, batch: Batch, budget: int) -> tuple[Tensor | None, Tensor]:
    """Return a classifier's loss and logits."""
    losses, counts, logits = [], [], []
    for part in _slices(batch, budget):
        output = model(**part)
        logits.append(output["logits"])
        if "labels" in part:
            labels = part["labels"]
            counts.append(labels.numel() if labels.is_floating_point() else int((labels != IGNORE).sum()))
            losses.append(output["loss"] * counts[-1] if counts[-1] else torch.zeros_like(output["loss"]))
    return torch.stack(losses).sum() / sum(counts) if losses else None, torch.cat(logits)


@dataclass(kw_only=True)
class TokenPredictions:
    """One batch of a language model. ``width`` is the widest of all processes' batches, to which logits are padded."""

    model: nn.Module
    accelerator: Accelerator
    head: Head
    shift: int
    budget: int
    width: int
    metrics: TokenMetrics | None = None
    losses: list[Tensor] = field(default_factory=list)  # they add up to the batch's summed cross-entropy

    def of(self, batch: Batch, preprocess: Preprocess | None, part: Part) -> Any:
        if part == "tokens" and self._head_runs_apart():
            return joined([self._by_tokens(rows, preprocess) for rows in _slices(batch, self.budget)], 0)
        most = batch["input_ids"].numel() if part == "batch" else min(self.budget, self._chunk)
        results = [self._at_once(rows, preprocess) for rows in _slices(batch, most)]
        try:
            return joined(results, 0)
        except RuntimeError:  # their shapes depend on which rows meet
            self.losses.clear()
            if self.metrics is not None:
                self.metrics.sums.clear()
            return self._at_once(batch, preprocess)

    def _at_once(self, rows: Batch, preprocess: Preprocess | None) -> Any:
        logits = self.model(**_unlabelled(rows))["logits"]
        return self._read(logits, rows, slice(0, self.width), preprocess)

    def _by_tokens(self, rows: Batch, preprocess: Preprocess | None) -> Any:
        model, transform = self.model, self.head.transform
        assert transform is not None
        hidden, layer = head_inputs(model, _unlabelled(rows)), stock_model(model).get_output_embeddings()
        results, stride = [], max(1, self._chunk // len(hidden))
        for start in range(0, self.width, stride):
            span = slice(start, min(start + stride, self.width))
            with self.accelerator.autocast():
                logits = layer(hidden[:, span])
            results.append(self._read(transform(logits), rows, span, preprocess))
            del logits
        return joined(results, 1)

    def _read(self, logits: Tensor, rows: Batch, span: slice, preprocess: Preprocess | None) -> Any:
        """Take the loss of the logits at these positions, and then hand them on as the stock loop would."""
        labels = None
        if "labels" in rows:
            padded = functional.pad(rows["labels"], (0, self.width + 1 - rows["labels"].shape[1]), value=IGNORE)
            self._add_loss(logits, padded[:, span.start + self.shift :][:, : logits.shape[1]].to(logits.device))
            labels = padded[:, span].contiguous()
        missing = span.stop - span.start - logits.shape[1]
        if missing:
            logits = functional.pad(logits, (0, 0, 0, missing), value=IGNORE)
        # A view, such as one column of the logits, would keep them all alive.
        return logits if preprocess is None else tree_map_only(Tensor, Tensor.clone, preprocess(logits, labels))

    def _add_loss(self, logits: Tensor, targets: Tensor) -> None:
        for places in (targets != IGNORE).nonzero().split(self._chunk):
            at = tuple(places.T)
            logprobs = LogitTransform()(logits[at])
            torch.log_softmax(logprobs, -1, out=logprobs)
            self.losses.append(-logprobs.gather(1, targets[at][:, None]).sum())
            if self.metrics is not None:
                self.metrics.observe(logprobs, targets[at], logprobs.new_ones(()))

    def _head_runs_apart(self) -> bool:
        """Whether the head, called by itself, gives the logits in the very precision in which the model does."""
        if self.accelerator.native_amp:
            return self.head.transform == LogitTransform()
        weights = stock_model(self.model).get_output_embeddings().parameters()
        return self.head.transform is not None and all(weight.element_size() >= 4 for weight in weights)

    @property
    def _chunk(self) -> int:
        return chunk_rows(self.head.vocabulary, self.accelerator.device)


def _slices(batch: Batch, tokens: int) -> Iterator[Batch]:
    """Yield as many rows at a time as hold these tokens, or else one."""
    count, width = batch["input_ids"].shape
    rows = max(1, tokens // max(1, width))
    for start in range(0, count, rows):
        yield {name: values[start : start + rows] for name, values in batch.items()}


def _unlabelled(rows: Batch) -> dict[str, Tensor]:
    return {name: values for name, values in rows.items() if name != "labels"}
