"""Attention over a pass that several processes hold: DeepSpeed-Ulysses (Jacobs et al.) around ``Runs.attend``.

Each member trades its tokens of all heads for all tokens of its heads, attends to the whole forest, and trades back.
So a kept prefix leaves each member only the keys and values of its own heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugpack.attention.group import Share
from snugpack.attention.rule import Scoring
from snugpack.attention.runs import Runs
from snugpack.plan.batches import Forest
from snugpack.plan.heads import HeadRange, deal_heads, even_parts


class SplitRuns(Runs):
    def __init__(self, forest: Forest, share: Share, **options: Any) -> None:
        super().__init__(forest, **options)
        self.share, self.width = share, share.width

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring, layer: Any = None
    ) -> Tensor:
        group, ratio = self.share.group, q.shape[1] // k.shape[1]
        hands = deal_heads(q.shape[1], k.shape[1], group.size)
        own, dtype = hands[group.member], self.dtype_for(q)
        q, k, v = self._for_own_heads(q.to(dtype), k.to(dtype), v.to(dtype), hands)
        outs = []
        for number, part in enumerate(even_parts(own, ratio)):
            queries, keys = _within(part.queries, own.queries), _within(part.keys, own.keys)
            own_sinks = None if sinks is None else sinks[part.queries.start : part.queries.stop]
            outs.append(super().attend(q[:, queries], k[:, keys], v[:, keys], own_sinks, scoring, (layer, number)))
        if not outs:  # without a head, a member's backward still has to reach both exchanges, and the sinks
            outs = [v if sinks is None else v + sinks[:0, None].to(dtype)]
        return self._for_own_tokens(outs[0] if len(outs) == 1 else torch.cat(outs, 1), hands)

    def _for_own_heads(self, q: Tensor, k: Tensor, v: Tensor, hands: tuple[HeadRange, ...]) -> list[Tensor]:
        """Queries, keys and values go in one exchange."""
        group, parts = self.share.group, []
        for hand, queries in zip(hands, q.split([len(hand.queries) for hand in hands], 1), strict=True):
            keys = slice(hand.keys.start, hand.keys.stop)
            parts.append(torch.cat([x.flatten(1) for x in (queries, k[:, keys], v[:, keys])], 1).flatten())
        own = hands[group.member]
        shapes = [(len(own.queries), q.shape[2]), (len(own.keys), k.shape[2]), (len(own.keys), v.shape[2])]
        sizes = [heads * dim for heads, dim in shapes]
        arrived = group.exchanged(parts, [self.width * sum(sizes)] * group.size)
        in_order = arrived.view(group.size, self.width, sum(sizes)).transpose(0, 1)
        return [
            x.contiguous().view(self.width * group.size, *shape)[: self.share.tokens]
            for x, shape in zip(in_order.split(sizes, 2), shapes, strict=True)
        ]

    def _for_own_tokens(self, out: Tensor, hands: tuple[HeadRange, ...]) -> Tensor:
        group, (_, heads, dim) = self.share.group, out.shape
        padded = functional.pad(out.flatten(1), (0, 0, 0, self.width * group.size - len(out)))
        parts = [part.flatten() for part in padded.view(self.width, group.size, heads * dim).unbind(1)]
        counts = [len(hand.queries) for hand in hands]
        sizes = [self.width * count * dim for count in counts]
        arrived = group.exchanged(parts, sizes).split(sizes)
        return torch.cat([x.view(self.width, count, dim) for x, count in zip(arrived, counts, strict=True)], 1)


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
