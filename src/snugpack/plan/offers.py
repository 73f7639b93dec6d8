"""Choose the tools that are on offer in each sample of a step. Samples that have the same offer share its tokens.

Tokens that are learnt among the same neighbours fail among others, so every step draws new subsets in a new order.
Most samples share one large offer, and every fourth goes to a small one.
"""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

_SMALL_EVERY, _MOST_IN_SMALL = 4, 4


@dataclass
class _Offer:
    needs: set[int] = field(default_factory=set)
    excludes: set[int] = field(default_factory=set)
    tools: list[int] = field(default_factory=list)


def draw_offers(
    needs: Sequence[Collection[int]],
    excludes: Sequence[Collection[int]],
    sizes: Sequence[int],
    rng: random.Random,
    *,
    most: int,
    room: int,
) -> list[list[int]]:
    """Return each sample's offer. It has all that the sample needs, and nothing that it excludes.

    ``sizes`` are the tools' tokens. Unless a sample needs more, an offer has ``room`` of those and ``most`` tools.
    """

    def fits(tools: Collection[int]) -> bool:
        return len(tools) <= most and sum(sizes[tool] for tool in tools) <= room

    offers, chosen = [_Offer(), _Offer()], []
    for number, (needed, excluded) in enumerate(zip(needs, excludes, strict=True)):
        preferred = offers[1::-1] + offers[2:] if number % _SMALL_EVERY == _SMALL_EVERY - 1 else offers
        suitable = (
            one
            for one in preferred
            if one.excludes.isdisjoint(needed) and one.needs.isdisjoint(excluded) and fits({*one.needs, *needed})
        )
        offer = next(suitable, None)
        if offer is None:
            offers.append(offer := _Offer())
        offer.needs.update(needed)
        offer.excludes.update(excluded)
        chosen.append(offer)
    for place, offer in enumerate(offers):
        others = [tool for tool in range(len(sizes)) if tool not in offer.needs and tool not in offer.excludes]
        limit = min(len(others), most if place == 0 else _MOST_IN_SMALL)
        count = limit if place == 0 and rng.random() < 0.5 else rng.randint(0, limit)
        offer.tools = sorted(offer.needs)
        for tool in rng.sample(others, count):
            if fits([*offer.tools, tool]):
                offer.tools.append(tool)
        rng.shuffle(offer.tools)
    return [offer.tools for offer in chosen]
