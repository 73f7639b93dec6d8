"""Heads, costs and calls, as they are dealt to several processes."""

import numpy as np
import pytest

from snugpack.plan.deal import cost_of, deal_paths
from snugpack.plan.gain import Prices
from snugpack.plan.heads import deal_heads, even_parts
from snugpack.plan.lockstep import calls_of, with_fillers
from snugpack.plan.sample import TokenPath


@pytest.mark.parametrize("processes", range(1, 10))
def test_every_query_head_is_computed_once_with_its_own_key_head(processes):
    for ratio in range(1, 8):
        for keys in range(1, 6):
            hands, met = deal_heads(ratio * keys, keys, processes), []
            for hand in hands:
                for part in even_parts(hand, ratio):
                    assert set(part.keys) <= set(hand.keys)
                    met += zip(part.queries, np.repeat(part.keys, len(part.queries) // len(part.keys)), strict=True)
            assert met == [(head, head // ratio) for head in range(ratio * keys)]
            assert np.ptp([len(hand.queries) for hand in hands]) <= 1


@pytest.mark.parametrize("seed", range(40))
def test_all_processes_make_the_same_calls_and_every_filler_goes_forward_before_it_goes_backward(seed):
    rng, everyones = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 6)):
        levels = [0]
        for _ in range(rng.integers(0, 12)):
            levels.append(int(rng.integers(0, levels[-1] + 2)))
        everyones.append(calls_of(levels))
        assert everyones[-1].count("F") == everyones[-1].count("B") == len(levels)
    scripts = [with_fillers(own, everyones) for own in everyones]
    assert len({script.upper() for script in scripts}) == 1
    for own, script in zip(everyones, scripts, strict=True):
        assert "".join(filter(str.isupper, script)) == own
        waiting = np.cumsum([{"f": 1, "b": -1}.get(call, 0) for call in script])
        assert waiting.min() >= 0 and waiting[-1] == 0
        assert "fF" not in script and "b" not in script[: script.rindex("B")]


def test_calls_follow_the_levels():
    assert calls_of([0, 1, 1, 2, 0]) == "FFBFFBBBFB"
    assert with_fillers("FB", ["FFBFBB", "FB"]) == "FfBfbb"


@pytest.mark.parametrize("causal", [True, False])
def test_a_paths_cost_is_that_of_its_tokens_and_of_the_keys_that_they_see(causal):
    prices = Prices(token=10, prediction=0, key=10, windows=(None, 4, 4), causal=causal)
    for length in 0, 1, 4, 5, 50:
        assert prices.up_to(np.array([length]))[0] == length + prices.attention(prices.seen_in(length)) / 10


@pytest.mark.parametrize("share", [True, False])
def test_a_long_sample_is_dealt_fewer_others_than_its_tokens_would_give_it(share):
    prices = Prices(token=100, prediction=0, key=1, windows=(None,))
    paths = [TokenPath.causal([1] * 400), *(TokenPath.causal([2 + n] * 20) for n in range(60))]

    def busiest(by):
        hands = deal_paths(paths, 2, share=share, prices=by)
        return max(cost_of([paths[n] for n in hand], prices, share=share) for hand in hands)

    assert busiest(prices) < 1.02 * cost_of(paths, prices, share=share) / 2 < 0.8 * busiest(None)
