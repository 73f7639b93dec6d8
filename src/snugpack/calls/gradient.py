"""The backward of a call within a step. The caller's graph holds the whole call as one node, which decides:

- a pass whose gradient is all zero is left out;
- what reaches a kept prefix waits there for the step's other calls;
- but if DDP reduces in this backward, or ``autograd.grad`` is to return it, the prefixes' gradient is part of it.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from snugpack.attach.walk import weights_of
from snugpack.calls.prefixes import PrefixPass
from snugpack.calls.watch import Watch
from snugpack.private.torch import active_ddp, backward_accumulates, backward_keeps_graph, tree_flatten, tree_unflatten
from snugpack.savings import Savings

Grads = list[Tensor | None]


@dataclass(frozen=True)
class Computed:
    """The model's output for one pass of a call."""

    output: Any
    tokens: int
    prefixes: Sequence[PrefixPass] = ()
    may_be_idle: bool = True  # whether its gradient is looked at, to see if it is all zero


class StepGradient:
    def __init__(self, backbone: nn.Module, savings: Savings, watch: Watch) -> None:
        self._backbone, self._savings, self._watch = backbone, savings, watch
        self.prefixes: list[PrefixPass] = []  # the open ones that have a graph
        self.reduces = False  # whether DDP reduces in the next backward
        self.went_backward = False  # whether any call has, since the prefixes were made
        self._guards, self._guarded = ExitStack(), False  # hooks that settle before DDP takes a weight's gradient

    def as_one_node(self, passes: Sequence[Computed], *, graph_is_shared: bool) -> list[Any]:
        """Return the passes' outputs. ``graph_is_shared`` if a hook may have given the loss another way into them."""
        flat = [tree_flatten(one.output) for one in passes]
        ends = [[leaf for leaf in leaves if _has_graph(leaf)] for leaves, _ in flat]
        if not any(ends):
            return [one.output for one in passes]
        weights = self._weights()
        call = _Call(
            ends,
            [one.tokens for one in passes],
            [one.may_be_idle for one in passes],
            {p for one in passes for p in one.prefixes},
            weights,
        )
        detached = iter(_Node.apply(self, call, graph_is_shared, *weights))
        return [
            tree_unflatten([next(detached) if _has_graph(leaf) else leaf for leaf in leaves], structure)
            for leaves, structure in flat
        ]

    def settle(self, prefixes: Iterable[PrefixPass] | None = None) -> None:
        """Add what has collected in these prefixes, or in all open ones, to the weights' ``.grad``."""
        accumulates = not torch.distributed.is_initialized()  # DDP's hooks may run only in the backward it prepared
        with self._watch.paused():
            for prefix in self.prefixes if prefixes is None else prefixes:
                _add_to_weights(prefix.backward(accumulates=accumulates))

    def note_call(self, seen: Collection[PrefixPass] = ()) -> None:
        """Learn whether DDP reduces in the backward of the call that is being made, which has ``seen`` these."""
        ddp = active_ddp()
        if ddp is None or not torch.is_grad_enabled():
            return
        self.reduces = ddp.require_backward_grad_sync
        self._stop_guarding()
        if self.reduces:
            self.settle(prefix for prefix in self.prefixes if prefix not in seen)
        for weight in self._weights() if self.reduces and seen else ():  # in case backward goes round the call
            self._guards.enter_context(get_gradient_edge(weight).node.register_prehook(lambda _: self._settle_once()))

    def close(self) -> int:
        """Let go of the prefixes. Return the tokens of those that never went backward, although calls did."""
        self._stop_guarding()
        spared = [prefix for prefix in self.prefixes if self.went_backward and not prefix.went_backward]
        for prefix in self.prefixes:
            prefix.is_open = False
        self.prefixes, self.went_backward = [], False
        return sum(prefix.forest.computed for prefix in spared)

    def _stop_guarding(self) -> None:
        self._guards.close()
        self._guarded = False

    def _settle_once(self) -> None:
        if not self._guarded:
            self._guarded = True
            self.settle()

    def backward(self, call: "_Call", grads: Sequence[Tensor | None], keep_graph: bool) -> Grads:
        """Go backward through a call's passes, and return what autograd still has to give each weight."""
        accumulates, self.went_backward = backward_accumulates(), True
        ends, seeds, skipped, given = [], [], [], iter(grads)
        for own, tokens, may_be_idle in zip(call.ends, call.tokens, call.may_be_idle, strict=True):
            reached = [(end, grad) for end, grad in zip(own, given, strict=False) if grad is not None]
            if any(not may_be_idle or grad.any() for _, grad in reached):
                ends += [end for end, _ in reached]
                seeds += [grad for _, grad in reached]
            else:
                skipped += [end for end, _ in reached]
                self._savings.without_backward += tokens
        with self._watch.paused():
            if accumulates and not self.reduces:
                torch.autograd.backward(ends, seeds, retain_graph=keep_graph)
                self.settle(prefix for prefix in call.prefixes if not prefix.is_open)
                totals: Grads = [None] * len(call.weights)
            else:
                totals = self._whole(call, ends, seeds, keep_graph, accumulates=accumulates)
            return _with_zeros(totals, call.weights, skipped, accumulates=accumulates)

    def _whole(
        self, call: "_Call", ends: list[Tensor], seeds: list[Tensor], keep_graph: bool, *, accumulates: bool
    ) -> Grads:
        """Return the call's gradient together with its prefixes'."""
        prefixes, weights = list(dict.fromkeys([*self.prefixes, *call.prefixes])), call.weights
        if not accumulates:
            self.settle(prefixes)  # what earlier calls have left is no part of the answer
        collectors = [tensor for prefix in call.prefixes for tensor in prefix.collectors]
        totals = _gradients(ends, seeds, [*weights, *collectors], keep_graph)[: len(weights)]
        for prefix in prefixes:
            grads = prefix.backward(accumulates=False)
            totals = [_sum(total, grads.pop(weight, None)) for total, weight in zip(totals, weights, strict=True)]
            _add_to_weights(grads)  # those that this call does not train
        return totals

    def _weights(self) -> list[Tensor]:
        return [weight for weight in weights_of(self._backbone) if weight.requires_grad]


@dataclass(frozen=True)
class _Call:
    ends: list[list[Tensor]]  # for each pass, its outputs that have a graph
    tokens: list[int]
    may_be_idle: list[bool]
    prefixes: set[PrefixPass]
    weights: list[Tensor]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: StepGradient, call: _Call, shared: bool, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.call, ctx.shared = step, call, shared
        return tuple(end.detach() for own in call.ends for end in own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, keep_graph = ctx.call, backward_keeps_graph()
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if not keep_graph:
            ctx.call = None  # a loss that the caller holds on to must not hold the prefixes
        return None, None, None, *ctx.step.backward(call, grads, keep_graph or ctx.shared)


def _add_to_weights(grads: dict[Tensor, Tensor]) -> None:
    with torch.no_grad():
        for weight, grad in grads.items():
            weight.grad = _sum(weight.grad, grad)


def _has_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _gradients(ends: list[Tensor], seeds: list[Tensor], inputs: list[Tensor], keep_graph: bool) -> Grads:
    if not ends:
        return [None] * len(inputs)
    second_order = torch.is_grad_enabled() and keep_graph
    return list(torch.autograd.grad(ends, inputs, seeds, keep_graph, second_order, allow_unused=True))


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    if one is None or other is None:
        return other if one is None else one
    return one + other


def _with_zeros(totals: Grads, weights: list[Tensor], skipped: list[Tensor], *, accumulates: bool) -> Grads:
    """Give zeros to the weights that a skipped backward would have reached. Adam moves those, and not the others."""
    if not skipped:
        return totals
    has_one = [accumulates and weight.grad is not None for weight in weights]
    lacking = [total is None and not has for total, has in zip(totals, has_one, strict=True)]
    if not any(lacking):
        return totals
    reached = _leaves_of(skipped)
    return [
        torch.zeros_like(weight) if lacks and id(weight) in reached else total
        for total, weight, lacks in zip(totals, weights, lacking, strict=True)
    ]


def _leaves_of(tensors: list[Tensor]) -> set[int]:
    """Return the ids of the leaves of these tensors' graph."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], set[Any]()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
