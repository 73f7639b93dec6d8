"""transformers fetches kernels from the hub whenever a model on a card changes between training and evaluation."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from snugpack.attach.model import device_of, stock_model
from snugpack.notices import say_once


class _Unloadable(FileNotFoundError):
    """The one kind of error on which transformers keeps a layer's own code."""


@contextmanager
def optional_hub_kernels(*models: nn.Module) -> Iterator[None]:
    """Go without each kernel that cannot be loaded. If none can, ``models`` do not ask for them afterwards either."""
    if (kernels := sys.modules.get("kernels")) is None:  # transformers imports it, if it is installed
        yield
        return
    stock, loads = kernels.LayerRepository.load, dict[Any, bool]()

    def load(repository: Any) -> Any:
        if loads.get(repository, True):  # or every layer would wait for the network again
            try:
                layer, loads[repository] = stock(repository), True
                return layer
            except Exception as error:
                loads[repository] = False
                if not isinstance(error, _Unloadable):  # an enclosing block has said it
                    say_once(
                        f"transformers cannot load some kernels from the hub ({type(error).__name__}), so those layers "
                        "run without them, with the same results. USE_HUB_KERNELS=NO stops it from trying."
                    )
        raise _Unloadable

    kernels.LayerRepository.load = load
    try:
        yield
    finally:
        kernels.LayerRepository.load = stock
        if loads and not any(loads.values()):
            for model in _using_kernels(*models):
                model.use_kernels = False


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


def _using_kernels(*models: nn.Module) -> list[PreTrainedModel]:
    modules = (module for model in models for module in model.modules())
    return [one for one in modules if isinstance(one, PreTrainedModel) and getattr(one, "use_kernels", False)]
