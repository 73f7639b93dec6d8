"""Attention that gathers each batch's keys twice instead of keeping them.

Gathered keys can outnumber a pass's tokens dozens of times. Keeping only the pass's own queries, keys and values makes
memory depend on the budget alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from snugpack.attention.dense import DenseBatch
from snugpack.attention.rule import Scoring
from snugpack.attention.varlen import VarlenBatch

KernelBatch = DenseBatch | VarlenBatch


def gathered_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batches: Sequence[KernelBatch], scoring: Scoring
) -> Tensor:
    """``[tokens, heads, dim]`` in, and out."""
    simple = sinks is None and scoring.softcap is None and not scoring.dropout and q.shape[-1] == v.shape[-1]
    if isinstance(batches[0], VarlenBatch) or (simple and q.device.type == "cpu"):
        return _KeptSums.apply(q, k, v, batches, scoring)
    return _Recomputed.apply(q, k, v, sinks, batches, scoring)


class _Recomputed(torch.autograd.Function):
    """Any kernel: backward runs each batch's forward again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        batches: Sequence[DenseBatch],
        scoring: Scoring,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.batches, ctx.scoring = batches, scoring
        ctx.seed = int(torch.randint(1 << 62, ())) if scoring.dropout else None
        out = q.new_empty(*q.shape[:2], v.shape[2])
        with _seeded(ctx.seed, q.device):
            for batch in batches:
                _put(out, batch, batch.attend(*_gather(batch, q, k, v), sinks, scoring))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        totals = _Totals(q, k, v)
        grad_sinks = None if sinks is None else torch.zeros_like(sinks)
        with _seeded(ctx.seed, q.device), torch.autocast(q.device.type, enabled=False):
            for batch in ctx.batches:
                leaves = [x.requires_grad_() for x in _gather(batch, q, k, v)]
                own_sinks = None if sinks is None else sinks.detach().requires_grad_()
                with torch.enable_grad():
                    out = batch.attend(*leaves, own_sinks, ctx.scoring)
                grads = torch.autograd.grad(
                    out, leaves if own_sinks is None else [*leaves, own_sinks], _take(grad, batch)
                )
                totals.add(batch, *grads[:3])
                if grad_sinks is not None:
                    grad_sinks += grads[3]
        return *totals.result(), grad_sinks, None, None


class _KeptSums(torch.autograd.Function):
    """Kernels that return the log-sum-exp, with which backward needs no second forward."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batches: Sequence[KernelBatch], scoring: Scoring) -> Tensor:
        out, kept = q.new_empty(q.shape), []
        for batch in batches:
            part, *own = batch.forward(*_gather(batch, q, k, v), scoring)
            _put(out, batch, part)
            kept += own
        ctx.save_for_backward(q, k, v, out, *kept)
        ctx.batches, ctx.scoring = batches, scoring
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *kept = ctx.saved_tensors
        totals, each = _Totals(q, k, v), len(kept) // len(ctx.batches)
        with torch.autocast(q.device.type, enabled=False):
            for n, batch in enumerate(ctx.batches):
                tensors = *_gather(batch, q, k, v), out.index_select(0, batch.queries), *kept[n * each : (n + 1) * each]
                totals.add(batch, *batch.backward(_take(grad, batch), *tensors, scoring=ctx.scoring))
        return *totals.result(), None, None


class _Totals:
    """Gradients of a pass's queries, keys and values. A shared key collects many terms, so those add up in float32."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.q = q.new_empty(q.shape)
        self.k, self.v = (x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))

    def add(self, batch: KernelBatch, q: Tensor, k: Tensor, v: Tensor) -> None:
        _put(self.q, batch, q)
        for total, part in (self.k, k), (self.v, v):
            total.flatten(1).index_add_(0, batch.keys, part.flatten(1).to(total.dtype))

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k.to(self.q.dtype), self.v.to(self.q.dtype)


def _gather(batch: KernelBatch, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.index_select(0, batch.queries), k.index_select(0, batch.keys), v.index_select(0, batch.keys)


def _put(whole: Tensor, batch: KernelBatch, part: Tensor) -> None:
    if batch.real is None:
        whole.index_copy_(0, batch.queries, part)
    else:
        whole.index_copy_(0, batch.queries[batch.real], part.index_select(0, batch.real))


def _take(grad: Tensor, batch: KernelBatch) -> Tensor:
    """The gradient at a batch's queries, and zero at its padding."""
    if batch.real is None:
        return grad.index_select(0, batch.queries)
    part = grad.new_zeros(len(batch.queries), *grad.shape[1:])
    return part.index_copy_(0, batch.real, grad.index_select(0, batch.queries[batch.real]))


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Give dropout the same draws in forward and backward, and leave the generators as they were."""
    if seed is None:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield
