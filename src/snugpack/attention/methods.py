"""The ways to attend over a pass's runs, for kernels that keep more or less for backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugpack.attention.dense import DenseBatch, flattened
from snugpack.attention.gather import KernelBatch, Method, Totals, gather, put, take
from snugpack.attention.rule import Scoring
from snugpack.attention.tiles import Tile

_Result = tuple[Tensor, Sequence[Tensor]]


class Recomputed:
    """Any kernel: backward runs each batch's forward again."""

    def __init__(self, batches: Sequence[DenseBatch], scoring: Scoring) -> None:
        self.batches, self.scoring = batches, scoring
        self.seed = int(torch.randint(1 << 62, ())) if scoring.dropout else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> _Result:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        with _seeded(self.seed, q.device):
            for batch in self.batches:
                put(out, batch, batch.attend(*gather(batch, q, k, v), sinks, self.scoring))
        return out, ()

    def backward(self, grad: Tensor, inputs: Sequence[Any], saved: Sequence[Tensor], totals: Totals) -> None:
        q, k, v, sinks = inputs
        with _seeded(self.seed, q.device):
            for batch in self.batches:
                leaves = [x.detach().requires_grad_() for x in gather(batch, q, k, v)]
                own = None if sinks is None else sinks.detach().requires_grad_()
                with torch.enable_grad():
                    out = batch.attend(leaves[0], leaves[1], leaves[2], own, self.scoring)
                grads = torch.autograd.grad(out, leaves if own is None else [*leaves, own], take(grad, batch))
                totals.add(batch, *grads[:3])
                if own is not None:
                    totals.add_sinks(grads[3])


@dataclass(frozen=True)
class KeptSums:
    """Kernels that return the log-sum-exp, with which backward needs no second forward.

    A sink is one more term in that sum, without a value. Given the sum and the output with it, a kernel's backward is
    right as it is. This serves the flash kernels, whose sum is ``[heads, queries]``.
    """

    batches: Sequence[KernelBatch]
    scoring: Scoring

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> _Result:
        out, saved = q.new_empty(q.shape), []
        for batch in self.batches:
            part, *own = batch.forward(*gather(batch, q, k, v), self.scoring)
            if sinks is not None:
                log_sum = torch.logaddexp(own[0], sinks.float()[:, None])
                part, own[0] = part * (own[0] - log_sum).exp_().T[..., None], log_sum
            put(out, batch, part)
            saved += own
        return out, (out, *saved)

    def backward(self, grad: Tensor, inputs: Sequence[Any], saved: Sequence[Tensor], totals: Totals) -> None:
        out, *others = saved
        each = len(others) // len(self.batches)
        for n, batch in enumerate(self.batches):
            tensors = *gather(batch, *inputs[:3]), out.index_select(0, batch.queries), *others[n * each :][:each]
            own = take(grad, batch)
            totals.add(batch, *batch.backward(own, *tensors, scoring=self.scoring))
            if inputs[3] is not None:
                shares = (inputs[3].float()[:, None] - tensors[4]).exp_()
                totals.add_sinks(-(shares * (own.float() * tensors[3]).sum(-1).T).sum(1))


@dataclass(frozen=True)
class Tiled:
    """On a CPU. Each query meets its own key in a batch or a causal tile, and the other tiles are merged into that."""

    tiles: Sequence[Tile]
    batches: Sequence[DenseBatch]
    scoring: Scoring

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> _Result:
        dtype = torch.promote_types(q.dtype, torch.float32)
        out, log_sum = q.new_empty(q.shape, dtype=dtype), q.new_empty(*q.shape[:2], 1, dtype=dtype)
        for batch in self.batches:
            part, own = batch.forward(*gather(batch, q, k, v), self.scoring)
            put(out, batch, part)
            put(log_sum, batch, flattened(own[..., None]))
        for tile in self.tiles:
            part, own = tile.forward(q, k, v, self.scoring.scale)
            if not tile.causal:
                merged = torch.logaddexp(log_sum[tile.queries], own)
                part, own = out[tile.queries].lerp_(part.to(dtype), (own - merged).exp_()), merged
            out[tile.queries], log_sum[tile.queries] = part, own
        out = out.to(q.dtype)
        return out, (out, log_sum)

    def backward(self, grad: Tensor, inputs: Sequence[Any], saved: Sequence[Tensor], totals: Totals) -> None:
        (q, k, v, _), (out, log_sum) = inputs, saved
        totals.q = torch.zeros_like(q, dtype=log_sum.dtype)
        for batch in self.batches:
            (own,) = batch.shaped(log_sum.index_select(0, batch.queries))
            tensors = *gather(batch, q, k, v), out.index_select(0, batch.queries), own[..., 0]
            totals.add(batch, *batch.backward(take(grad, batch), *tensors, scoring=self.scoring))
        for tile in self.tiles:
            grad_q, grad_k, grad_v = tile.backward(grad, q, k, v, out, log_sum, self.scoring.scale)
            totals.q[tile.queries] += grad_q
            totals.add_keys(tile.keys, grad_k, grad_v)


@dataclass(frozen=True)
class Widened:
    """Computes in float32 and keeps 16 bits. On a CPU without AMX, that is over twice as fast as 16 bits throughout."""

    method: Method

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> _Result:
        wide, saved = self.method.forward(q.float(), k.float(), v.float(), sinks)
        out = wide.to(q.dtype)
        return out, [out if one is wide else one for one in saved]

    def backward(self, grad: Tensor, inputs: Sequence[Any], saved: Sequence[Tensor], totals: Totals) -> None:
        wide = [*(x.float() for x in inputs[:3]), inputs[3]]
        self.method.backward(grad.float(), wide, [one.float() for one in saved], totals)


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Give dropout the same draws in forward and backward, and leave the generators as they were."""
    if seed is None:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield
