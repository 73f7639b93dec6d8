"""A model's own convolution and scan kernels, made to follow a forest's branches.

Blocks can hold many times a pass's tokens, so as in attention they are gathered in bounded groups, and again in
backward. Only the pass's own inputs and the states between blocks are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.devices import to_device
from snugpack.plan.batches import Forest
from snugpack.plan.blocks import NOWHERE, Blocks, best_stride, cut_blocks, with_history

Kernel = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""From inputs and an initial state, to the output ``[rows, width, ...]`` and the final state."""

# In cells, on a CPU and elsewhere: what one more call of a scan costs, and the most that it takes.
_CALL_COST, _MOST_CELLS = (16, 4096), (512, 16384)


class Branches:
    """Keeps the index tensors that layers have in common. ``stride`` is chosen by cost, unless it is given."""

    def __init__(self, forest: Forest, stride: int | None = None) -> None:
        self.forest, self.stride = forest, stride
        self._histories: dict[tuple[int, torch.device], list[Tensor]] = {}
        self._calls: dict[tuple[int, torch.device], list[_Call]] = {}

    def convolve(self, kernel: Callable[[Tensor], Tensor], values: Tensor, reach: int) -> Tensor:
        """``[1, tokens, channels]`` in, and out. The kernel reads ``reach`` tokens back, and zeros before the first."""
        key = (reach, values.device)
        if key not in self._histories:
            row, places = with_history(self.forest, reach)
            arrays = np.maximum(row, 0), np.flatnonzero(row == NOWHERE), places
            self._histories[key] = [to_device(array, values.device) for array in arrays]
        sources, blanks, own = self._histories[key]
        spaced = values.squeeze(0).index_select(0, sources).index_fill_(0, blanks, 0)
        return kernel(spaced[None]).squeeze(0).index_select(0, own)[None]

    def scan(self, kernel: Kernel, inputs: Sequence[Tensor], chunk: int) -> Tensor:
        """Inputs are ``[1, tokens, ...]``, or vectors that all tokens share. The kernel pads rows to whole chunks."""
        device = inputs[0].device
        key = (chunk, device)
        if key not in self._calls:
            stride = self.stride or best_stride(self.forest, chunk, _CALL_COST[device.type != "cpu"])
            calls = cut_blocks(self.forest, stride, chunk, _MOST_CELLS[device.type != "cpu"])
            self._calls[key] = [_Call(blocks, device) for blocks in calls]
        return _Scan.apply(kernel, self._calls[key], *(x.contiguous() for x in inputs))


class _Call:
    def __init__(self, blocks: Blocks, device: torch.device) -> None:
        self.shape, self.after, self.kept = blocks.tokens.shape, blocks.after, blocks.kept
        arrays = blocks.tokens.ravel(), blocks.own, blocks.tokens.ravel()[blocks.own]
        self.tokens, self.own, self.own_tokens = (to_device(array, device) for array in arrays)

    def gather(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            x[0].index_select(0, self.tokens).unflatten(0, self.shape) if x.ndim > 1 else x.detach() for x in inputs
        ]

    def initial(self, states: dict[int, Tensor]) -> Tensor | None:
        return torch.stack([states[token] for token in self.after]) if self.after else None

    def own_outputs(self, out: Tensor) -> Tensor:
        return out.flatten(0, 1).index_select(0, self.own)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, calls: Sequence[_Call], *inputs: Tensor) -> Tensor:
        states: dict[int, Tensor] = {}
        outs = []
        for call in calls:
            out, final = kernel(call.gather(inputs), call.initial(states))
            outs.append(call.own_outputs(out))
            states |= zip(call.kept, final[: len(call.kept)].clone(), strict=True)
        kind = inputs[0].device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.kernel, ctx.calls, ctx.continued = kernel, calls, list(states)
        ctx.save_for_backward(*inputs, *states.values())
        return torch.cat(outs).index_select(0, torch.cat([call.own_tokens for call in calls]).argsort())[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        count = len(saved) - len(ctx.continued)
        inputs, states = saved[:count], dict(zip(ctx.continued, saved[count:], strict=True))
        totals = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
        state_grads: dict[int, Tensor] = {}
        for call in reversed(ctx.calls):
            parts, initial = call.gather(inputs), call.initial(states)
            leaves = [x.requires_grad_() for x in (*parts, initial) if x is not None]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                out, final = ctx.kernel(parts, initial)
                ends, seeds = [call.own_outputs(out)], [grad[0].index_select(0, call.own_tokens)]
                if call.kept:
                    ends.append(final[: len(call.kept)])
                    seeds.append(torch.stack([state_grads.pop(token) for token in call.kept]))
            grads = torch.autograd.grad(ends, leaves, seeds)
            for total, part in zip(totals, grads, strict=False):
                if total.ndim > 1:
                    total[0].index_add_(0, call.tokens, part.flatten(0, 1).to(total.dtype))
                else:
                    total += part
            for token, part in zip(call.after, grads[-1], strict=False):
                state_grads[token] = state_grads.get(token, 0) + part
        return None, None, *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True))
