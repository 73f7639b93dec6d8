"""Call a model for our own purposes, and leave no trace on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from snugpack.attach.model import OWN_CALL, replaced, setting

_LARGEST_STATE = 1 << 20  # elements; larger buffers are tables and quantised weights, which no call writes to
_REPACKING = "support_avx512bf16_for_cpu"


def repacking_layers(model: nn.Module) -> list[nn.Module]:
    """Layers of bitsandbytes that, called in evaluation mode, repack their weights into a form with no gradient."""
    return [module for module in model.modules() if vars(module).get(_REPACKING)]


def never_repack(model: nn.Module) -> None:
    for layer in repacking_layers(model):
        setattr(layer, _REPACKING, False)


@contextmanager
def without_repacking(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in repacking_layers(model):
            stack.enter_context(replaced(layer, _REPACKING, False))
        yield


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Flags are set directly, since a layer's ``train()`` may switch kernels or merge weights.

    Layers that checkpoint stay in training mode, without which they would not, so their own rates are zeroed.
    """
    with ExitStack() as stack:
        stack.enter_context(without_repacking(model))
        for module in model.modules():
            if not isinstance(module, GradientCheckpointingLayer):
                stack.enter_context(replaced(module, "training", False))
            else:
                for name in _dropout_rates(module):
                    stack.enter_context(replaced(module, name, 0.0))
        yield


def has_dropout(model: nn.Module) -> bool:
    rates = (
        getattr(module, name)
        for module in model.modules()
        if module.training
        for name in (["p"] if isinstance(module, nn.Dropout) else _dropout_rates(module))
    )
    return any(rates)


@contextmanager
def untraced(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Random state and buffers are as before afterwards, with the numbers that a module keeps beside its buffers."""
    states = []
    for module in model.modules():
        if buffers := dict(module._buffers):
            small = (one for one in buffers.values() if one is not None and one.numel() <= _LARGEST_STATE)
            numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float, Tensor)}
            states.append((module, buffers, [(one, one._version, one.clone()) for one in _mutable(small)], numbers))
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        for module, buffers, copies, numbers in states:
            changed = any(buffer._version != version for buffer, version, _ in copies)
            if changed or any(module._buffers.get(name) is not buffer for name, buffer in buffers.items()):
                module._buffers.update(buffers)
                vars(module).update(numbers)
                for buffer, _, copy in copies:
                    buffer.data.copy_(copy)
        torch.clear_autocast_cache()  # it may hold copies of weights that were cast without a graph


@contextmanager
def inspecting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation without gradients or compilation."""
    with ExitStack() as stack:
        for context in untraced(model, device), without_repacking(model), setting(OWN_CALL, True), torch.no_grad():
            stack.enter_context(context)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.enter_context(replaced(module, "training", False))
        yield


def _dropout_rates(module: nn.Module) -> list[str]:
    return [name for name, rate in vars(module).items() if "dropout" in name and type(rate) is float]


def _mutable(buffers: Iterator[Tensor]) -> Iterator[Tensor]:
    return (buffer for buffer in buffers if not buffer.is_inference() and not buffer.is_meta)
