"""Run a stock classifier on a pass, with each sample pooled by itself.

The base model reads the whole pass as one row. Its output is pooled into one vector for each sample, and the stock
head is handed those as a batch of samples that are one token long. However it pools, it gets the vector back.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.model import device_of, stock_model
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
        pooler = getattr(base, "pooler", None)
        if isinstance(pooler, nn.Module):  # BERT's is inside its base model
            hooks.enter_context(pooler.register_forward_pre_hook(lambda _, args: (pool(args[0]),)))
        stand_in = torch.ones(len(lengths), 1, dtype=torch.long, device=device)
        return model(input_ids=stand_in, attention_mask=stand_in, **head_inputs)
