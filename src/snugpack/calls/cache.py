"""The cache that a stock call returns without being asked. It is computed only if someone reads it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from snugpack.attach.walk import modules_of
from snugpack.calls.state import versions
from snugpack.errors import SnugpackError
from snugpack.private.models import ADAPTER_SWITCHES

_NAMES = ("cache", "past_key_values", "cache_params")
_ASKED_OF_OUTPUTS = ("to", "detach", "dtype", "shape")  # by wrappers, to find the tensors among them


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


class _LazyCache(DynamicCache):
    """Has no attributes until one is read, and then takes over those of the cache that ``compute`` returns."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _ASKED_OF_OUTPUTS or "_compute" not in vars(self):
            raise AttributeError(name)
        real = self._compute()
        if type(real) is not DynamicCache:
            raise SnugpackError(f"snugpack.packed cannot make a {type(real).__name__} afterwards. Pass use_cache=True.")
        del self._compute
        self.__dict__.update(vars(real))
        return getattr(self, name)


def _state(model: nn.Module, arguments: Mapping[str, Any]) -> list[Any]:
    """Return a value that differs after a step, a switch of mode or adapter, or a change to an input."""
    names = ("training", *ADAPTER_SWITCHES)
    switches = [str(own[name]) for own in map(vars, modules_of(model)) for name in names if name in own]
    inputs = [value for value in arguments.values() if isinstance(value, Tensor)]
    return [
        switches,
        versions([*model.parameters(), *inputs]),
        [tensor.tolist() for tensor in inputs if tensor.is_inference() and tensor.ndim == 2],
    ]
