"""Log-probabilities from hidden states, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugpack.attach.cpu.products import add_product, product


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to logits after its head: ``scale * x``, then ``cap * tanh(x / cap)``."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


Observer = Callable[[Tensor, Tensor, Tensor], None]
"""Is shown each chunk's log-probabilities, with their targets and weights, and must change none."""


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """Rows of logits held at once: 48 MB on a CPU and 256 MB on a GPU, but enough rows to keep the matmul efficient."""
    return max(256, (12 << 20 if device.type == "cpu" else 64 << 20) // vocabulary)


def pick(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]


def chunked_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    rows: int,
    observe: Observer | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Any head and any later use: backward computes each chunk's logits again, unobserved."""

    def chunk(part: Tensor, span: slice) -> Tensor:
        logprobs = head(part).log_softmax(-1)
        if observe is not None and weights is not None:
            observe(logprobs.detach(), targets[span], weights[span])
        return logprobs.gather(1, targets[span, None])[:, 0]

    parts = enumerate(hidden.split(rows))
    chunks = [checkpoint(chunk, part, slice(n * rows, (n + 1) * rows), use_reentrant=False) for n, part in parts]
    observe = None
    return torch.cat(chunks)


class LinearLoss(torch.autograd.Function):
    """The weighted loss under a linear head. The weights are known, so each chunk's gradient is taken at once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [predictions, width]
        weight: Tensor,  # [vocabulary, width]
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        transform: LogitTransform,
        dtype: torch.dtype,
        observe: Observer | None,
    ) -> Tensor:
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.zeros_like(hidden) if for_hidden else None
        grad_weight = torch.zeros_like(weight) if for_weight and not len(hidden) else None
        grad_bias = torch.zeros_like(bias) if for_bias and bias is not None else None
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = weights.new_zeros(())
        rows = chunk_rows(len(weight), weight.device)
        for start in range(0, len(hidden), rows):
            span = slice(start, start + rows)
            part, wanted, share = hidden[span].to(dtype), targets[span, None], weights[span, None]
            logits = transform(product(part, matrix, offset))
            slope = None if transform.cap is None else (logits / transform.cap).square_().neg_().add_(1)
            grad = torch.log_softmax(logits, -1, out=logits)
            if observe is not None:
                observe(grad, wanted[:, 0], share[:, 0])
            loss -= (grad.gather(1, wanted) * share).sum()
            if not (for_hidden or for_weight or for_bias):
                continue
            share = (share * transform.scale).to(grad.dtype)
            grad.exp_().mul_(share).scatter_add_(1, wanted, -share)
            grad = (grad if slope is None else grad.mul_(slope)).to(dtype)
            if grad_hidden is not None:
                grad_hidden[span] = product(grad, matrix.T)
            if for_weight and (grad_weight is None or grad_weight.dtype == dtype):
                grad_weight = add_product(grad_weight, grad, part).to(weight.dtype)
            elif grad_weight is not None:
                grad_weight += grad.T @ part
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        ctx.grads = grad_hidden, grad_weight, grad_bias
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        same = grad.is_cpu and grad.item() == 1  # on a card, reading it would mean waiting
        return *(part if part is None or same else part.mul_(grad) for part in grads), None, None, None, None, None
