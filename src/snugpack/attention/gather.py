"""Attention that gathers each batch's keys twice instead of keeping them.

Gathered keys can outnumber a pass's tokens dozens of times. Keeping only the pass's own queries, keys and values makes
memory depend on the budget alone. Nor are those of earlier passes copied for longer than a call.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from snugpack.attention.dense import DenseBatch
from snugpack.attention.varlen import VarlenBatch

KernelBatch = DenseBatch | VarlenBatch


class Totals:
    """Gradients of a pass's queries, keys and values. A shared key collects many terms, so those add up in float32."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.q = q.new_empty(q.shape)
        self.k, self.v = (x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))
        self.sinks: Tensor | None = None

    def add(self, batch: KernelBatch, q: Tensor, k: Tensor, v: Tensor) -> None:
        put(self.q, batch, q)
        self.add_keys(batch.keys, k, v)

    def add_sinks(self, part: Tensor) -> None:
        self.sinks = part if self.sinks is None else self.sinks + part

    def add_keys(self, keys: slice | Tensor, k: Tensor, v: Tensor) -> None:
        for total, part in (self.k, k), (self.v, v):
            if isinstance(keys, slice):
                total[keys] += part
            else:
                total.flatten(1).index_add_(0, keys, part.flatten(1).to(total.dtype))


class Method(Protocol):
    """A way to attend over all of a pass's runs. Tensors are ``[tokens, heads, dim]``."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, and what backward needs beside the inputs."""

    def backward(self, grad: Tensor, inputs: Sequence[Any], saved: Sequence[Tensor], totals: Totals) -> None: ...


def gathered_attention(method: Method, q: Tensor, pairs: Sequence[Sequence[Tensor]], sinks: Tensor | None) -> Tensor:
    """``pairs`` has the pass's keys and values, and then those of each kept prefix."""
    return _Gathered.apply(method, q, sinks, *(x for pair in pairs for x in pair))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, method: Method, q: Tensor, sinks: Tensor | None, *parts: Tensor) -> Tensor:
        out, saved = method.forward(q, *_joined(parts), sinks)
        ctx.save_for_backward(q, sinks, *parts, *saved)
        ctx.method, ctx.count = method, len(parts)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, sinks, *others = ctx.saved_tensors
        parts, saved = others[: ctx.count], others[ctx.count :]
        with torch.autocast(q.device.type, enabled=False):
            k, v = _joined(parts)
            ctx.method.backward(grad, (q, k, v, sinks), saved, totals := Totals(q, k, v))
        sizes = [len(part) for part in parts[::2]]
        pairs = zip(totals.k.split(sizes), totals.v.split(sizes), strict=True)
        # A view would keep the whole alive as a kept prefix's gradient. Autograd casts each to its input's type.
        return None, totals.q, totals.sinks, *(x.clone() if len(sizes) > 1 else x for pair in pairs for x in pair)


def _joined(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return (parts[0], parts[1]) if len(parts) == 2 else (torch.cat([*parts[0::2]]), torch.cat([*parts[1::2]]))


def gather(batch: KernelBatch, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.index_select(0, batch.queries), k.index_select(0, batch.keys), v.index_select(0, batch.keys)


def put(whole: Tensor, batch: KernelBatch, part: Tensor) -> None:
    part = part.to(whole.dtype)
    if batch.real is None:
        whole.index_copy_(0, batch.queries, part)
    else:
        whole.index_copy_(0, batch.queries[batch.real], part.index_select(0, batch.real))


def take(grad: Tensor, batch: KernelBatch) -> Tensor:
    """The gradient at a batch's queries, and zero at its padding."""
    if batch.real is None:
        return grad.index_select(0, batch.queries)
    part = grad.new_zeros(len(batch.queries), *grad.shape[1:])
    return part.index_copy_(0, batch.real, grad.index_select(0, batch.queries[batch.real]))
