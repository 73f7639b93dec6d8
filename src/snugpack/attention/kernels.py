"""Variable-length kernels for CUDA. All take ``[tokens, heads, dim]`` and align to the last key."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugpack.attention.rule import Rule, Scoring
from snugpack.private.flash import Functions, flash_functions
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
    sinks: bool = False
    softcap: bool = False


@dataclass(frozen=True)
class Flash:
    name = "flash"
    pads_to_longest = False

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        """``gaps``: some run does not see all earlier positions, so a window cannot be counted in keys."""
        # Above 192 wide, most cards have a backward only from 232 to 256, and without dropout.
        fits = heads.dim <= 192 or (224 < heads.dim <= 256 and not scoring.dropout)
        return fits and not heads.softcap and _suits_flash(heads, scoring, gaps)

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
        return {"scale": scoring.scale, **_window(scoring.rule)}


@dataclass(frozen=True)
class Efficient:
    """It needs a key head for each query head, so those are repeated for each call and never kept."""

    bfloat16: bool

    name = "memory-efficient"
    pads_to_longest = True  # its log-sum-exp and its workspace give every run the room of the call's longest

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        is_plain = scoring.rule.window is None and not (scoring.dropout or heads.sinks or heads.softcap)
        return is_plain and (self.bfloat16 or heads.dtype != torch.bfloat16)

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


@dataclass(frozen=True)
class Flash3:
    """FlashAttention 3, which is made for Hopper. It runs on Ampere too, and has a soft cap."""

    functions: Functions
    name = "FlashAttention 3"
    pads_to_longest = False

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        return heads.dim <= 256 and not scoring.dropout and _suits_flash(heads, scoring, gaps)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sizes: Sizes, scoring: Scoring) -> tuple[Tensor, ...]:
        return tuple(self.functions.forward(q, k, v, **self._options(sizes, scoring), num_splits=1)[:2])

    def backward(self, grad: Tensor, *tensors: Tensor, sizes: Sizes, scoring: Scoring) -> Grads:
        grad_q, grad_k, grad_v = map(torch.empty_like, tensors[:3])
        options = self._options(sizes, scoring) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        self.functions.backward(grad, *tensors, grad_q, grad_k, grad_v, **options)
        return grad_q, grad_k, grad_v

    def _options(self, sizes: Sizes, scoring: Scoring) -> dict[str, Any]:
        return _flash_options(sizes, scoring) | {"is_causal": scoring.rule.causal}


@dataclass(frozen=True)
class Flash4:
    """FlashAttention 4, for Hopper and Blackwell. It compiles itself once for each form of heads."""

    functions: Functions
    name = "FlashAttention 4"
    pads_to_longest = False

    def serves(self, heads: Heads, scoring: Scoring, gaps: bool) -> bool:
        return heads.dim <= 128 and not scoring.dropout and _suits_flash(heads, scoring, gaps)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sizes: Sizes, scoring: Scoring) -> tuple[Tensor, ...]:
        out, log_sum = self.functions.forward(q, k, v, **self._options(sizes, scoring), return_lse=True)[:2]
        return out, log_sum.contiguous()

    def backward(self, grad: Tensor, *tensors: Tensor, sizes: Sizes, scoring: Scoring) -> Grads:
        options = self._options(sizes, scoring) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        return self.functions.backward(*tensors[:4], grad, tensors[4], **options)[:3]

    def _options(self, sizes: Sizes, scoring: Scoring) -> dict[str, Any]:
        return _flash_options(sizes, scoring) | {"causal": scoring.rule.causal}


Kernel = Flash | Efficient | Flash3 | Flash4


def kernel_heads(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring) -> Heads | None:
    """``None`` for a layer that no kernel can serve."""
    if scoring.rule.chunk is not None or q.dtype == torch.float64 or q.shape[-1] % 8 or q.shape[-1] != v.shape[-1]:
        return None
    return Heads(q.shape[1], k.shape[1], q.shape[2], q.dtype, sinks is not None, scoring.softcap is not None)


@cache
def card_kernels(device: torch.device, *, softcap: bool = False) -> tuple[Kernel, ...]:
    """Return those that can be had for this card, the fastest first. ``softcap`` also asks for one that has that."""
    major = torch.cuda.get_device_capability(device)[0]
    own = (Flash(), Efficient(True)) if major >= 8 and _has_flash(device) else (Efficient(major >= 8),)
    newer = tuple(_newer_kernels(newer_versions(device, softcap=softcap)))
    return (*newer, *own) if major > 8 else (*own, *newer)


def newer_versions(device: torch.device, *, softcap: bool) -> tuple[int, ...]:
    """Return the versions of FlashAttention that would do better on this card than PyTorch's copy of version 2."""
    major = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    return {8: (3,) if softcap else (), 9: (3, 4), 10: (4,)}.get(major, ())


def _newer_kernels(versions: tuple[int, ...]) -> Iterator[Kernel]:
    for version in versions:
        functions = flash_functions(version)
        if functions is not None:
            yield Flash3(functions) if version == 3 else Flash4(functions)


def _suits_flash(heads: Heads, scoring: Scoring, gaps: bool) -> bool:
    return heads.dtype.itemsize == 2 and not (gaps and scoring.rule.window is not None)


def _window(rule: Rule) -> dict[str, int]:
    if rule.window is None:
        return {}
    return {"window_size_left": rule.window - 1, "window_size_right": 0 if rule.causal else rule.window - 1}


def _flash_options(sizes: Sizes, scoring: Scoring) -> dict[str, Any]:
    """Return the arguments that FlashAttention 3 and 4 spell alike."""
    spans = dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), sizes, strict=True))
    cap = {"softcap": scoring.softcap} if scoring.softcap else {}
    return {**spans, "softmax_scale": scoring.scale, **_window(scoring.rule), **cap}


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
