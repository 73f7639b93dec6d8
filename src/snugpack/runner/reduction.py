"""Sum a step's gradient over processes, while its last backward still runs.

Every process sends the same buckets in the same order, exactly once, whatever becomes of its backward. So one that runs
out of memory, or has no gradient for some weight, leaves nobody waiting.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

BUCKET = 1 << 24  # gradient elements in one all-reduce


class Reduction:
    """A bucket takes the gradients out of its weights. What a weight gets after that is summed at the end."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad][::-1]  # as backward goes
        self._buckets = _buckets(self._weights)
        self._sent: list[tuple[Tensor, Any]] = []  # each bucket's values, and the all-reduce that fills them
        self._ready: set[Tensor] = set()  # the weights that the last backward has reached
        self._had_gradient: set[Tensor] = set()

    @contextmanager
    def alongside(self) -> Iterator[None]:
        """Send each bucket as soon as the backward in this block has been through it and all before it."""
        with ExitStack() as hooks:
            for weight in self._weights if len(self._buckets) > 1 else ():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._reached))
            yield

    def finish(self) -> None:
        """All processes call this. A weight that none has a gradient for, such as an idle expert, keeps ``None``."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        flags = [[weight in self._had_gradient, weight.grad is not None] for weight in self._weights]
        counts = torch.tensor(flags, dtype=torch.int32, device=self._weights[0].device)
        distributed.all_reduce(counts)
        totals = (
            part for bucket, sent in zip(self._buckets, self._sent, strict=True) for part in _arrived(bucket, *sent)
        )
        for weight, total, (early, late) in zip(self._weights, totals, counts.tolist(), strict=True):
            if late:  # under reentrant checkpointing, backward comes to a shared weight more than once
                more = torch.zeros_like(total) if weight.grad is None else weight.grad.contiguous()
                distributed.all_reduce(more)
                total += more
            weight.grad = total if early or late else None

    def _reached(self, weight: Tensor) -> None:
        self._ready.add(weight)
        while len(self._sent) < len(self._buckets) and self._ready.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        parts = [(torch.zeros_like(one) if one.grad is None else one.grad).reshape(-1) for one in bucket]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._sent.append((values, distributed.all_reduce(values, async_op=True)))
        for weight in bucket:
            if weight.grad is not None:
                self._had_gradient.add(weight)
            weight.grad = None


def _buckets(weights: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for weight in weights:
        if not buckets or weight.numel() > room or weight.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = BUCKET
        buckets[-1].append(weight)
        room -= weight.numel()
    return buckets


def _arrived(bucket: list[nn.Parameter], values: Tensor, work: Any) -> Iterator[Tensor]:
    """Yield each weight's sum, laid out as the weight is, which fused optimisers need."""
    work.wait()
    for weight, part in zip(bucket, values.split([weight.numel() for weight in bucket]), strict=True):
        total = part.view(weight.shape)
        yield total if weight.is_contiguous() else torch.empty_like(weight).copy_(total)
