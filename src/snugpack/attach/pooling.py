"""Run a stock classifier on a pass, with each sample pooled by itself.

The base model reads the whole pass as one row. Its output is pooled into one vector for each sample, and the stock
head is handed those as a batch of samples that are one token long. However it pools, it gets the vector back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.comparison import probe_paths
from snugpack.attach.layout import Layout, PaddedLayout
from snugpack.attach.model import called_model, device_of, padding_id, stock_model
from snugpack.attach.probe import probe
from snugpack.attach.rounding import allowance, precision_of, rounded_otherwise
from snugpack.attach.trial import inspecting
from snugpack.devices import to_device
from snugpack.plan.sample import Ints


def call_pooled(model: nn.Module, inputs: dict[str, Any], offsets: Ints, **head_inputs: Any) -> Any:
    """The model's output for the samples that start at ``offsets`` in the base model's ``inputs``."""
    stock, device = stock_model(model), device_of(model)
    lengths = np.diff(offsets)

    def pool(hidden: Tensor) -> Tensor:  # [1, tokens, width] to [samples, 1, width]
        flat = hidden.flatten(0, 1)
        if getattr(stock.config, "classifier_pooling", None) != "mean":
            return flat[to_device(offsets[:-1], flat.device), None]
        owners = to_device(np.repeat(np.arange(len(lengths)), lengths), flat.device)
        sums = torch.zeros(len(lengths), flat.shape[1], device=flat.device).index_add(0, owners, flat.float())
        return (sums / to_device(lengths, flat.device)[:, None]).to(flat.dtype)[:, None]

    def pool_output(module: nn.Module, args: Any, output: Any) -> None:
        output["last_hidden_state"] = pool(output["last_hidden_state"])

    base = stock.base_model
    with ExitStack() as hooks:
        hooks.enter_context(
            base.register_forward_pre_hook(lambda _, args, kwargs: ((), kwargs | inputs), with_kwargs=True)
        )
        hooks.enter_context(base.register_forward_hook(pool_output))
        if isinstance(pooler := getattr(base, "pooler", None), nn.Module):  # BERT's is inside its base model
            hooks.enter_context(pooler.register_forward_pre_hook(lambda _, args: (pool(args[0]),)))
        stand_in = torch.ones(len(lengths), 1, dtype=torch.long, device=device)
        return model(input_ids=stand_in, attention_mask=stand_in, **head_inputs)


def probe_classifier(model: nn.Module) -> Layout:
    with _hidden_states_as_logits(model):
        layout = probe(model, causal=False)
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
    inputs = layout.inputs(layout.build(paths, False), device)
    with inspecting(model, device):
        expected, tolerance = model(**inputs)["logits"].float(), 0.02
        if step := precision_of(stock_model(model).dtype, device):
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
