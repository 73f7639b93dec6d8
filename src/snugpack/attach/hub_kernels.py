"""transformers fetches kernels from the hub whenever a model on a card changes between training and evaluation."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from snugpack.attach.model import device_of, stock_model
from snugpack.notices import say_once


def try_hub_kernels(model: nn.Module, device: torch.device | None = None) -> None:
    """Fetch the kernels of both modes now, for ``device`` or the model's own. If that fails, the model uses none."""
    for own in _using_kernels(model):
        place, before = device or own.device, own.kernels_mode
        if place.type == "cpu":
            continue
        modes = sys.modules["kernels"].Mode
        destination = None if place.type == own.device.type else {"": place}  # FSDP moves a model only later
        try:
            for mode in modes.INFERENCE, modes.TRAINING, before:
                own.set_use_kernels(True, mode=mode, device_map=destination)
        except Exception as error:
            if not goes_without_kernels(error):
                raise
            own.use_kernels = False


def goes_without_kernels(error: Exception) -> bool:
    """Whether the error arose while a kernel was fetched. If so, say that the model goes without them."""
    files = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if not any(name.startswith("kernels.") for name in files):
        return False
    say_once(
        f"transformers cannot load some kernels from the hub ({type(error).__name__}), so the model runs without "
        "them, with the same results. USE_HUB_KERNELS=NO stops it from trying."
    )
    return True


@contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    using = _using_kernels(model)
    for own in using:
        own.use_kernels = False
    try:
        yield
    finally:
        for own in using:
            own.use_kernels = True


def load_training_kernels(model: nn.Module) -> None:
    """The probe has to see them, since one may do a whole mixer's work. ``train()`` would load them only later."""
    for own in _using_kernels(model):
        if kernels_mode(own) is not None:
            own.kernels_mode = sys.modules["kernels"].Mode.TRAINING


def kernels_mode(model: nn.Module) -> Any:
    """What the model's kernels were chosen for, if it can have any."""
    return None if device_of(model).type == "cpu" else getattr(stock_model(model), "kernels_mode", None)


def _using_kernels(model: nn.Module) -> list[PreTrainedModel]:
    """Older versions of transformers have no ``kernels_mode``, and fetch kernels only when they are asked to."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [own for own in models if getattr(own, "use_kernels", False) and hasattr(own, "kernels_mode")]
