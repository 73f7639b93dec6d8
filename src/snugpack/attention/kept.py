"""The keys and values of a prefix, kept for the passes that hang from it."""

from functools import partial

import torch
from torch import Tensor, nn

from snugpack.attention.rule import Unpackable

KeptLayers = dict[nn.Module, tuple[Tensor, Tensor]]


class Kept:
    """Later passes get detached copies, which collect their gradient. The prefix's own backward then adds that in.

    So the prefix goes backward from its loss like any pass, under either kind of checkpointing, and a loss scale is
    applied once. With ``linked``, later passes get the tensors with their graph, for one backward through all.
    """

    def __init__(self, *, linked: bool = False) -> None:
        self.layers: KeptLayers = {}
        self.calls = 0
        self._linked, self._training, self._open = linked, torch.is_grad_enabled(), True

    def add(self, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        """A checkpointed layer comes twice. If it is reentrant, only the second call has a graph."""
        if not self._open:
            return
        if self._linked and self._training and not torch.is_grad_enabled():
            raise Unpackable("a layer runs without a graph, so a kept prefix would get no gradient")
        self.calls += 1
        if layer not in self.layers:
            self.layers[layer] = (k, v) if self._linked else (self._leaf(k), self._leaf(v))
        for tensor, leaf in zip((k, v), self.layers[layer], strict=True):
            if tensor.requires_grad and not self._linked:
                tensor.register_hook(partial(_add_collected, leaf))

    def close(self) -> None:
        """A checkpointed layer's graph refers to this object, which must not refer back to the graph."""
        self.layers, self._open = {}, False

    def _leaf(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad or (self._training and not torch.is_grad_enabled()))
        leaf.grad_dtype = torch.promote_types(leaf.dtype, torch.float32)  # it is a sum over many passes
        return leaf


def _add_collected(leaf: Tensor, grad: Tensor) -> Tensor:
    collected, leaf.grad = leaf.grad, None
    return grad if collected is None else collected.add_(grad).to(grad.dtype)
