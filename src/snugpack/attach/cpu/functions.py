"""The usual layers of a decoder with backward written by hand, in fewer sweeps over memory and keeping less."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugpack.attach.cpu.products import add_product, product

aten = torch.ops.aten


class Linear(torch.autograd.Function):
    """``x @ weight.T + bias``, on ``[tokens, width]``. With a ``gate``, ``silu(gate) * x`` takes the place of ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad or gate is not None else None, gate, weight)
        return product(x if gate is None else functional.silu(gate).mul_(x), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        for_x, for_gate, for_weight, for_bias = ctx.needs_input_grad
        tokens, rows = len(grad), _rows_in_use(grad)
        if rows is not None:
            grad = grad.index_select(0, rows)
            x, gate = (one if one is None else one.index_select(0, rows) for one in (x, gate))
        grad_x = product(grad, weight.T) if for_x or for_gate else None
        grad_gate = grad_weight = None
        if gate is not None:
            opened = functional.silu(gate)
            if grad_x is not None:
                grad_gate = grad_x * x
                aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
                grad_x.mul_(opened)
            x = opened.mul_(x) if for_weight else None
        if for_weight:
            grad_weight = add_product(None, grad, x)
        if rows is not None:
            grad_x, grad_gate = (
                one if one is None else one.new_zeros(tokens, one.shape[1]).index_copy_(0, rows, one)
                for one in (grad_x, grad_gate)
            )
        return grad_x, grad_gate, grad_weight, grad.sum(0) if for_bias else None


def _rows_in_use(grad: Tensor) -> Tensor | None:
    """Return the rows that have a gradient, or ``None`` if most do. In the last layer, only those that predict do."""
    most = 0.75 * len(grad)
    if grad[:, 0].count_nonzero() >= most:
        return None
    rows = grad.any(1).nonzero()[:, 0]
    return rows if len(rows) < most else None


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A layer norm's fused backward with a mean of zero, less the term that comes from taking the mean."""
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [*ctx.needs_input_grad[:2], False]
        grad_x, grad_weight, _ = aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        if grad_x is not None:
            grad_x += (grad @ weight)[..., None].mul_(scale).div_(len(weight))
        return grad_x, grad_weight, None


class Rotary(torch.autograd.Function):
    """Turn each pair of a channel in the first half and its twin in the second."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(x, cos, first, second, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(grad, cos, second, first, 1), None, None


def _turned(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    out, (first, second) = x * cos, x.chunk(2, -1)
    half = first.shape[-1]
    out[..., :half].addcmul_(second, first_sin, value=sign)
    out[..., half:].addcmul_(first, second_sin, value=-sign)
    return out
