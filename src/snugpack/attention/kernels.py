"""PyTorch's two variable-length kernels for CUDA. Both take ``[tokens, heads, dim]`` and align to the last key."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugpack.attention.rule import Rule, Scoring
from snugpack.private.torch import operator

Grads = tuple[Tensor, Tensor, Tensor]


class Sizes(NamedTuple):
    query_offsets: Tensor  # int32 [runs + 1]
    key_offsets: Tensor
    most_queries: int
    most_keys: int


@dataclass(frozen=True)
class Heads:
    """The form of a layer's queries, keys and values."""

    count: int
    key_count: int
    dim: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Flash:
    name = "flash"
    pads_to_longest = False

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        """``gaps``: some run does not see all earlier positions, so a window cannot be counted in keys."""
        # Above 192 wide, most cards have a backward only from 232 to 256, and without dropout.
        fits = heads.dim <= 192 or (224 < heads.dim <= 256 and not scoring.dropout)
        return fits and heads.dtype.itemsize == 2 and not (gaps and scoring.rule.window is not None)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sizes: Sizes, scoring: Scoring) -> tuple[Tensor, ...]:
        """The output, and what backward needs: the log-sum-exp, and the state of dropout."""
        return operator("flash")(
            q, k, v, *sizes, scoring.dropout, scoring.rule.causal, False, **self._options(scoring)
        )[:4]

    def backward(self, grad: Tensor, *tensors: Tensor, sizes: Sizes, scoring: Scoring) -> Grads:
        """``tensors`` are forward's inputs and results."""
        return operator("flash backward")(
            grad, *tensors[:5], *sizes, scoring.dropout, scoring.rule.causal, *tensors[5:], **self._options(scoring)
        )

    def _options(self, scoring: Scoring) -> dict[str, Any]:
        window = scoring.rule.window
        if window is None:
            return {"scale": scoring.scale}
        ahead = 0 if scoring.rule.causal else window - 1
        return {"scale": scoring.scale, "window_size_left": window - 1, "window_size_right": ahead}


@dataclass(frozen=True)
class Efficient:
    """It needs a key head for each query head, so those are repeated for each call and never kept."""

    bfloat16: bool

    name = "memory-efficient"
    pads_to_longest = True  # its log-sum-exp and its workspace give every run the room of the call's longest

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        return scoring.rule.window is None and not scoring.dropout and (self.bfloat16 or heads.dtype != torch.bfloat16)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sizes: Sizes, scoring: Scoring) -> tuple[Tensor, ...]:
        out, *kept = operator("efficient")(
            *_as_batch(q, k, v), None, *sizes, 0.0, _mask_type(scoring), True, scale=scoring.scale
        )[:4]
        return out[0], *kept

    def backward(self, grad: Tensor, *tensors: Tensor, sizes: Sizes, scoring: Scoring) -> Grads:
        q, k, v, out, log_sum, *random_state = tensors
        inputs = grad[None], *_as_batch(q, k, v), None, out[None]
        grad_q, grad_k, grad_v, _ = operator("efficient backward")(
            *inputs, *sizes, log_sum, 0.0, *random_state, _mask_type(scoring), False, scale=scoring.scale
        )
        return grad_q[0], _summed(grad_k[0], k.shape[1]), _summed(grad_v[0], k.shape[1])


Kernel = Flash | Efficient


def kernel_heads(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Heads | None:
    """``None`` for a layer that neither kernel can serve."""
    plain = sinks is None and scoring.softcap is None and scoring.rule.chunk is None
    if not plain or q.dtype == torch.float64 or q.shape[-1] % 8 or q.shape[-1] != v.shape[-1]:
        return None
    return Heads(q.shape[1], k.shape[1], q.shape[2], q.dtype)


@cache
def card_kernels(device: torch.device) -> tuple[Kernel, ...]:
    """Those that this card and this build of PyTorch have, the fastest first."""
    modern = torch.cuda.get_device_capability(device) >= (8, 0)
    return (Flash(), Efficient(modern)) if modern and _has_flash(device) else (Efficient(modern),)


def _has_flash(device: torch.device) -> bool:
    """Only a call shows that the build has the kernel, and has it for this card. Those for Windows have lacked it."""
    x = torch.zeros(2, 1, 32, dtype=torch.float16, device=device)
    offsets = torch.tensor([0, 2], dtype=torch.int32, device=device)
    try:
        Flash().forward(x, x, x, Sizes(offsets, offsets, 2, 2), Scoring(Rule(), 1.0))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _mask_type(scoring: Scoring) -> int:
    return 2 if scoring.rule.causal else 0  # 2 is causal from the bottom right


def _as_batch(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    groups = q.shape[1] // k.shape[1]
    return [q[None], *((x if groups == 1 else x.repeat_interleave(groups, dim=1))[None] for x in (k, v))]


def _summed(grad: Tensor, heads: int) -> Tensor:
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)
