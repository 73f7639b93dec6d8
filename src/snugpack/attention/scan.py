"""A model's own convolution and scan kernels, made to follow a forest's branches.

Blocks can hold many times a pass's tokens, so as in attention they are gathered in bounded groups, and again in
backward. Only the pass's own inputs and the states between blocks are kept.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.kept import Kept, Seen, kept_rows
from snugpack.devices import to_device
from snugpack.plan.batches import Forest
from snugpack.plan.blocks import NOWHERE, Blocks, best_stride, cut_blocks, with_history, with_kept_in_use
from snugpack.plan.sample import NOTHING

Kernel = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""From inputs and an initial state, to the output ``[rows, width, ...]`` and the final state."""

# In cells, on a CPU and elsewhere: what one more call of a scan costs, and the most that it takes.
_CALL_COST, _MOST_CELLS = (16, 4096), (512, 16384)
KEPT_STRIDE = (64, 512)
"""The least tokens between the states that a kept prefix holds, on a CPU and elsewhere."""


class Branches:
    """Keeps the index tensors that layers have in common. ``stride`` is chosen by cost, unless it is given.

    ``earlier`` are the kept prefixes that the forest sees. ``keep`` is given its own inputs, and the state after each
    whole block. A later pass starts from the last such state, and scans the rest of that block again.
    """

    def __init__(
        self, forest: Forest, stride: int | None = None, earlier: Sequence[Seen] = (), keep: Kept | None = None
    ) -> None:
        self.forest, self.stride, self.earlier, self.keep = forest, stride, earlier, keep
        self._histories: dict[tuple[int, torch.device], tuple[np.ndarray, list[Tensor]]] = {}
        self._plans: dict[tuple[int, torch.device], _Plan] = {}

    def convolve(self, place: Hashable, kernel: Callable[[Tensor], Tensor], values: Tensor, reach: int) -> Tensor:
        """``[1, tokens, channels]`` in, and out. The kernel reads ``reach`` tokens back, and zeros before the first."""
        key = (reach, values.device)
        if key not in self._histories:
            row, places = with_history(self.forest, reach)
            wanted, row = with_kept_in_use(row, len(places))
            arrays = np.maximum(row, 0), np.flatnonzero(row == NOWHERE), places
            self._histories[key] = wanted, [to_device(array, values.device) for array in arrays]
        wanted, (sources, blanks, own) = self._histories[key]
        (values,) = self._with_kept(place, [values.squeeze(0)], wanted)
        spaced = values.index_select(0, sources).index_fill_(0, blanks, 0)
        return kernel(spaced[None]).squeeze(0).index_select(0, own)[None]

    def scan(self, place: Hashable, kernel: Kernel, inputs: Sequence[Tensor], chunk: int) -> Tensor:
        """Inputs are ``[1, tokens, ...]``, or vectors that all tokens share. The kernel pads rows to whole chunks."""
        plan = self._plan(chunk, inputs[0].device)
        by_token = iter(self._with_kept(place, [x.squeeze(0) for x in inputs if x.ndim > 1], plan.kept_tokens))
        inputs = [(next(by_token)[None] if x.ndim > 1 else x).contiguous() for x in inputs]
        given = kept_rows(self.earlier, (place, "states"), plan.given_states - len(self.forest.tokens))
        out, states = _Scan.apply(kernel, plan, given[0] if given else None, *inputs)
        if self.keep is not None and states is not None:
            self.keep.add((place, "states"), states, tokens=plan.returned_states)
            out = out + states[:0].sum().to(out.dtype)  # a zero, so that backward comes by for what they have collected
        return out

    def _with_kept(self, place: Hashable, own: list[Tensor], wanted: np.ndarray) -> list[Tensor]:
        """Return each of the pass's inputs, followed by that of the ``wanted`` kept tokens."""
        if self.keep is not None:
            own = [x.contiguous() for x in own]  # a view would keep all that it was cut from
            self.keep.add(place, *own)
        if not len(wanted):
            return own
        return [torch.cat(pair) for pair in zip(own, kept_rows(self.earlier, place, wanted), strict=True)]

    def _plan(self, chunk: int, device: torch.device) -> "_Plan":
        if (chunk, device) not in self._plans:
            kind, keeps = device.type != "cpu", self.keep is not None
            if keeps or self.earlier:  # all passes have to agree
                stride = self.stride or -(-KEPT_STRIDE[kind] // chunk) * chunk
            else:
                stride = self.stride or best_stride(self.forest, chunk, _CALL_COST[kind])
            calls = cut_blocks(self.forest, stride, chunk, _MOST_CELLS[kind], keeps=keeps)
            self._plans[chunk, device] = _Plan(calls, len(self.forest.tokens), keeps, device)
        return self._plans[chunk, device]


class _Plan:
    """A scan's calls. States are known by the token after which they hold."""

    def __init__(self, calls: Sequence[Blocks], own: int, keeps: bool, device: torch.device) -> None:
        self.kept_tokens, cells = with_kept_in_use(np.concatenate([call.tokens.ravel() for call in calls]), own)
        parts = np.split(cells, np.cumsum([call.tokens.size for call in calls])[:-1])
        self.calls = [
            _Call(replace(call, tokens=part.reshape(call.tokens.shape)), device)
            for call, part in zip(calls, parts, strict=True)
        ]
        started_from = np.unique(np.array([token for call in calls for token in call.after], dtype=np.int64))
        self.given_states = started_from[started_from >= own]
        self.returned_states = np.sort([token for call in calls for token in call.kept]) if keeps else NOTHING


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
    """Takes the states that kept prefixes give, and returns the output with the states that later passes may need."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, plan: _Plan, given: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        states = {} if given is None else dict(zip(plan.given_states.tolist(), given.detach(), strict=True))
        outs = []
        for call in plan.calls:
            out, final = kernel(call.gather(inputs), call.initial(states))
            outs.append(call.own_outputs(out))
            states |= zip(call.kept, final[: len(call.kept)].clone(), strict=True)
        kind = inputs[0].device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.kernel, ctx.plan, ctx.continued = kernel, plan, list(states)
        ctx.save_for_backward(*inputs, *states.values())
        order = torch.cat([call.own_tokens for call in plan.calls]).argsort()
        return torch.cat(outs).index_select(0, order)[None], _stacked(states, plan.returned_states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, returned_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, plan = ctx.saved_tensors, ctx.plan
        count = len(saved) - len(ctx.continued)
        inputs, states = saved[:count], dict(zip(ctx.continued, saved[count:], strict=True))
        totals = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
        state_grads: dict[int, Tensor] = {}
        if returned_grad is not None:
            state_grads |= zip(plan.returned_states.tolist(), returned_grad, strict=True)
        for call in reversed(plan.calls):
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
        input_grads = [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)]
        return None, None, _stacked(state_grads, plan.given_states), *input_grads


def _stacked(by_token: dict[int, Tensor], tokens: np.ndarray) -> Tensor | None:
    return torch.stack([by_token[token] for token in tokens.tolist()]) if len(tokens) else None
