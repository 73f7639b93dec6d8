"""Find a classifier's layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.model import called_model, device_of, padding_id, stock_model
from snugpack.attach.pooling import call_pooled
from snugpack.attach.rounding import allowance, precision_of, rounded_otherwise
from snugpack.attach.trial import inspecting
from snugpack.layouts.base import Layout
from snugpack.layouts.padded import PaddedLayout
from snugpack.probe.comparison import probe_paths
from snugpack.probe.layout import find_layout


def find_classifier_layout(model: nn.Module) -> Layout:
    with _hidden_states_as_logits(model):
        layout = find_layout(model, False, model)
    if layout.obstacle is None and not _pools_as_we_do(model):
        obstacle = "it pools a sample neither by its first token nor by its mean"
        return PaddedLayout(causal=False, obstacle=obstacle, pad_id=padding_id(model))
    return layout


@contextmanager
def _hidden_states_as_logits(model: nn.Module) -> Iterator[None]:
    """The probe compares token by token. It has to call the whole model, whose weights may be sharded."""
    states: list[Tensor] = []

    def swap(module: nn.Module, args: Any, output: Any) -> None:
        output["logits"] = states.pop()

    with (
        stock_model(model).base_model.register_forward_hook(lambda _, args, output: states.append(output[0])),
        called_model(model).register_forward_hook(swap, prepend=True),
    ):
        yield


def _pools_as_we_do(model: nn.Module) -> bool:
    """Two samples of one length give the same hidden states either way, so only the pooling is compared."""
    paths = probe_paths(model)[1:3]
    layout, device = PaddedLayout(causal=False), device_of(model)
    inputs = layout.token_inputs(layout.build(paths, False), device)
    with inspecting(model, device):
        expected, tolerance = model(**inputs)["logits"].float(), 0.02
        step = precision_of(stock_model(model).dtype, device)
        if step is not None:
            with rounded_otherwise(model, step):
                moved = (model(**inputs)["logits"].float() - expected).norm() / expected.norm()
            tolerance = max(tolerance, allowance(float(moved), step))
        try:
            logits = call_pooled(model, inputs, np.arange(3) * len(paths[0]))["logits"].float()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError):  # its head needs the tokens' true shape
            return False
    return logits.shape == expected.shape and bool((logits - expected).norm() <= tolerance * expected.norm())
