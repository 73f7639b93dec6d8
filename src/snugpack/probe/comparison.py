"""Compare a layout with the stock model, on a few dozen tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.attachment import attached
from snugpack.attach.attention import RunsAttachment
from snugpack.attach.model import device_of, embedding_rows, padding_id, stock_model
from snugpack.attach.rounding import allowance, precision_of, rounded_otherwise
from snugpack.attention.kernels import Heads
from snugpack.attention.rule import Unpackable
from snugpack.layouts.base import Layout
from snugpack.layouts.padded import PaddedLayout
from snugpack.plan.batches import Batch
from snugpack.plan.sample import TokenPath

PROBE_STRIDE = 2  # so that scans hand their states on within such short paths
_QUANTISED_TOLERANCE = 0.08  # 8-bit layers also round their inputs, on a scale that the whole batch sets


@contextmanager
def unpackable_on_error() -> Iterator[None]:
    """Whatever a model cannot do packed, it can do padded."""
    try:
        yield
    except (torch.OutOfMemoryError, Unpackable):
        raise
    except Exception as error:
        if "_Mask" in str(error):
            raise Unpackable("its attention reads the mask by itself") from None
        raise Unpackable(f"a packed pass raises {type(error).__name__}: {error}") from None


def probe_paths(model: nn.Module) -> list[TokenPath]:
    """Five paths of ordinary tokens: a lone one, a repeat of it, and three with a common start."""
    config = stock_model(model).config
    names = ("pad_token_id", "image_token_id", "video_token_id", "audio_token_id")
    special = [getattr(own, name, None) for own in (config, config.get_text_config()) for name in names]
    size = min(embedding_rows(model), getattr(config.get_text_config(), "vocab_size", 1000), 1000)
    ordinary = [token for token in range(size) if token not in special]
    t = np.random.default_rng(0).choice(ordinary[len(ordinary) // 4 :], 26)
    rows = t[:5], t[:5], t[5:10], np.r_[t[5:8], t[10:18]], np.r_[t[5:7], t[18:26]]
    return [TokenPath(row, row, shift=0) for row in rows]


class Trial:
    """Compares layouts with the stock model. If that gives no logits, its last hidden state is compared."""

    def __init__(self, model: nn.Module, causal: bool, call: Callable[..., Any]) -> None:
        self.model, self.causal, self.call, self.device = model, causal, call, device_of(model)
        self.paths = probe_paths(model)
        self.stock = PaddedLayout(causal=causal, pad_id=padding_id(model))
        self.layers: set[nn.Module] = set()  # those that have attended to runs
        self.heads: set[Heads] = set()  # of those that a card's kernel could serve
        self.step: float | None = None  # between numbers, if anything computes in less than float32
        self._quantised = getattr(stock_model(model), "is_quantized", False)
        stock_outputs = partial(self.outputs, self.stock, self.stock.build(self.paths, False))
        with stock_model(model).get_input_embeddings().register_forward_hook(self._note_precision):
            self.expected = stock_outputs()
        self.tolerance = self.tolerance_for(stock_outputs, self.expected)
        self.leak = 8e-4 if self.step else 1e-5  # the tolerance between two calls of one shape, which round alike

    def tolerance_for(self, compute: Callable[[], Tensor], expected: Tensor) -> float:
        """Return how far rounding may move what ``compute`` has given."""
        if self.step is None:
            return 1e-3
        with rounded_otherwise(self.model, self.step):
            measured = allowance(self.distance(compute(), expected), self.step)
        return max(measured, _QUANTISED_TOLERANCE) if self._quantised else measured

    def outputs(self, layout: Layout, batch: Batch) -> Tensor:
        """Return ``[tokens, width]``, path after path."""
        attachment = layout.attachment(batch)
        with attached(self.model, attachment):
            result = self.call(**layout.token_inputs(batch, self.device))
        if isinstance(attachment, RunsAttachment):
            self.layers |= attachment.runs.layers
            self.heads |= attachment.runs.heads
        values = result["logits"] if "logits" in result else result["last_hidden_state"]
        return values.flatten(0, 1)[np.concatenate(batch.places)].float()

    def error(self, layout: Layout, share: bool) -> float:
        return self.distance(self.outputs(layout, layout.build(self.paths, share)), self.expected)

    def check(self, layout: Layout) -> None:
        error = self.error(layout, self.causal)
        if not error <= self.tolerance:
            raise Unpackable(f"its packed outputs differ from the stock ones by {error:.1e}")

    def distance(self, actual: Tensor, expected: Tensor) -> float:
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        errors = ((actual - expected).norm(dim=-1) / spread).nan_to_num(torch.inf)
        # In half precision a router may send single tokens elsewhere, which is no fault of packing.
        return float(errors.quantile(0.75) if self.step else errors.max())

    def _note_precision(self, module: nn.Module, args: Any, embeddings: Tensor) -> None:
        step = precision_of(embeddings.dtype, embeddings.device)
        self.step = step or (torch.finfo(torch.bfloat16).eps if self._quantised else None)


def clearly_below(error: float, other: float) -> bool:
    """Rotary positions work from any start, so the usual way of counting wins unless another is clearly better."""
    return 4 * error + 1e-4 < other
