"""The cache that a stock call returns without being asked. It is computed only if someone reads it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from snugpack.errors import SnugpackError

_NAMES = ("cache", "past_key_values", "cache_params")


def with_lazy_cache(
    output: Any, backbone: nn.Module, stock_call: Callable[[], Any], arguments: Mapping[str, Any]
) -> Any:
    name = next((field.name for field in fields(output) if field.name in _NAMES), None)
    if name is None:
        return output
    kind = output[0].device.type
    state, graph = _state(backbone, arguments), torch.is_grad_enabled()
    precision = torch.autocast(kind, torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind))

    def compute() -> Any:
        if _state(backbone, arguments) != state:
            raise SnugpackError(
                "The model or its inputs have changed since the call that this cache is of. Pass use_cache=True."
            )
        with torch.set_grad_enabled(graph), precision:
            result = stock_call()
        return result[name] if isinstance(result, dict) else next(item for item in result if isinstance(item, Cache))

    return replace(output, **{name: _LazyCache(compute)})


class _LazyCache(Cache):
    """Becomes the real cache when any of its attributes is read."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = compute

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("to", "detach", "dtype", "shape"):  # what wrappers ask of outputs
            real = object.__getattribute__(self, "compute")()
            self.__class__, self.__dict__ = type(real), vars(real)
            return getattr(self, name)
        return object.__getattribute__(self, name)


def _state(model: nn.Module, arguments: Mapping[str, Any]) -> list[Any]:
    """Differs after a step, a switch of mode or adapter, or a change to an input."""
    names = ("training", "_disable_adapters", "_active_adapter")
    switches = [str(own[name]) for own in map(vars, model.modules()) for name in names if name in own]
    inputs = [value for value in arguments.values() if isinstance(value, Tensor)]
    versions = [tensor._version for tensor in (*model.parameters(), *inputs) if not tensor.is_inference()]
    return [switches, versions, [tensor.tolist() for tensor in inputs if tensor.is_inference() and tensor.ndim == 2]]
