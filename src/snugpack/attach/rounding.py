"""Measure how far rounding alone moves a model's results, so that a comparison can allow for just that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.devices import to_device

_PERIOD = 4099  # of the noise; a prime, so that no two tokens get the same
_MARGIN = 4
_MOST = 0.5  # unrelated results differ by 1 or more


def precision_of(dtype: torch.dtype, device: torch.device) -> float | None:
    """The relative step between the numbers that a model of this ``dtype`` now computes in; ``None`` for float32."""
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if dtype.itemsize < 4:
        return torch.finfo(dtype).eps
    tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.finfo(torch.float16).eps if tf32 and dtype == torch.float32 else None


@contextmanager
def rounded_otherwise(model: nn.Module, step: float) -> Iterator[None]:
    """Move each layer's output by up to half a ``step``, as sums in another order would, and alike at every call."""

    @cache
    def factors(device: torch.device) -> Tensor:
        return to_device(1 + step * np.random.default_rng(0).uniform(-0.5, 0.5, _PERIOD).astype(np.float32), device)

    def move(module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        noise = factors(output.device).repeat(output.numel() // _PERIOD + 1)[: output.numel()]
        return (output * noise.view(output.shape)).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(move))
        yield


def allowance(moved: float, step: float) -> float:
    """The relative difference to allow, if ``rounded_otherwise`` with this ``step`` has ``moved`` the result so far."""
    return min(_MOST, _MARGIN * max(moved, step))
