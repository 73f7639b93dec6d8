import random

import pytest

from snugpack.plan.offers import draw_offers


@pytest.mark.parametrize("seed", range(60))
def test_every_offer_has_what_its_sample_needs_and_nothing_that_it_excludes(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(5, 40) for _ in range(rng.choice([1, 2, 5, 40, 200]))]
    drawn = [rng.sample(range(len(sizes)), min(len(sizes), 3)) for _ in range(16)]
    needs, excludes = [own[: rng.randint(1, 2)] for own in drawn], [own[2:] * (rng.random() < 0.2) for own in drawn]
    room = rng.choice([100, 10_000])
    offers = draw_offers(needs, excludes, sizes, rng, most=48, room=room)
    for offer, needed, excluded in zip(offers, needs, excludes, strict=True):
        assert set(needed) <= set(offer) and not set(excluded) & set(offer)
        assert len(set(offer)) == len(offer) <= 48 and sum(sizes[tool] for tool in offer) <= room
    assert room < 1000 or len(sizes) < 40 or len(set(map(tuple, offers))) <= 4
