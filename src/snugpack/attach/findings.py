"""What the probes found, kept with the model so that each runs once."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from snugpack.attach.hub_kernels import kernels_mode
from snugpack.attach.model import called_model, device_of, embedding_rows, output_hooks, stock_model

T = TypeVar("T")

_FINDINGS: WeakKeyDictionary[nn.Module, dict[object, Any]] = WeakKeyDictionary()


def found(model: nn.Module, probe: Callable[..., T], **options: Any) -> T:
    """``probe(model, **options)``, tried again only if the model has changed in a way that it would notice."""
    stock, device = stock_model(model), device_of(model)
    hooks = [output_hooks(module) for module in (stock, stock.get_output_embeddings()) if module is not None]
    routed = getattr(stock.config.get_text_config(), "output_router_logits", None)
    state = (embedding_rows(model), device, stock.dtype, torch.is_autocast_enabled(device.type), routed, *hooks)
    known, key = _FINDINGS.setdefault(called_model(model), {}), (probe, *options.items(), *state, kernels_mode(model))
    if key not in known:
        known[key] = probe(model, **options)
    return known[key]
