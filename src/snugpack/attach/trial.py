"""Call a model for our own purposes, and leave no trace on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from snugpack.attach.model import OWN_CALL, replaced, setting
from snugpack.devices import without_cudnn_attention
from snugpack.private.torch import buffer_table, write_count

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
def untraced(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Random state and buffers are as before afterwards, with the numbers that a module keeps beside its buffers."""
    states = [_BufferState(module) for module in model.modules() if buffer_table(module)]
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        for state in states:
            state.restore()
        torch.clear_autocast_cache()  # it may hold copies of weights that were cast without a graph


@contextmanager
def inspecting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation without gradients or compilation."""
    with ExitStack() as stack:
        for context in untraced(model, device), without_repacking(model), setting(OWN_CALL, True), torch.no_grad():
            stack.enter_context(context)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(without_cudnn_attention())
        for module in model.modules():
            stack.enter_context(replaced(module, "training", False))
        yield


class _BufferState:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.buffers = module, dict(buffer_table(module))
        self.numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float, Tensor)}
        present = [buffer for buffer in self.buffers.values() if buffer is not None]
        self.copies = [(buffer, write_count(buffer), buffer.clone()) for buffer in present if _may_change(buffer)]

    def restore(self) -> None:
        table = buffer_table(self.module)
        written = any(write_count(buffer) != count for buffer, count, _ in self.copies)
        swapped = any(table.get(name) is not buffer for name, buffer in self.buffers.items())
        if written or swapped:
            table.update(self.buffers)
            vars(self.module).update(self.numbers)
            for buffer, _, copy in self.copies:
                buffer.data.copy_(copy)


def _may_change(buffer: Tensor) -> bool:
    return buffer.numel() <= _LARGEST_STATE and not buffer.is_inference() and not buffer.is_meta
