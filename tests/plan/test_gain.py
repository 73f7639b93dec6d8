"""``plan``'s prediction, against the multiplications that PyTorch counts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from snugpack import Packing
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.plan.gain import Prices, peer_cost
from snugpack.plan.sample import Sample, TokenPath
from snugpack.report.gain import predicted_gain
from snugpack.runner import TokenPlanner
from snugpack.runner.prices import prices_of
from tests.oracle import tiny_model


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "mixtral"])
def test_the_prices_are_what_the_stock_model_multiplies(name):
    options = {"experts_implementation": "eager"} if name == "mixtral" else {}
    model, length = tiny_model(name, **options), 20
    model.set_attn_implementation("eager")  # which multiplies every query by every key
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None])
    prices = prices_of(model)
    expected = length * (prices.token + prices.prediction + prices.key * len(prices.windows) * length)
    assert counter.get_total_flops() / 2 == pytest.approx(expected, rel=0.01)


def test_a_window_bounds_the_keys():
    prices = Prices(token=0, prediction=0, key=1, windows=(None, 2))
    assert peer_cost([TokenPath.causal([1, 2, 3, 4])], prices) == (1 + 2 + 3 + 4) + (1 + 2 + 2 + 2)


def test_the_gain_counts_a_shared_prompt_once_and_each_answers_logits():
    prompt = list(range(100))
    step = [Sample((TokenPath.causal([*prompt, 200 + n, 7], [-100] * 101 + [7]),)) for n in range(4)]
    prices = Prices(token=1, prediction=10, key=0, windows=())
    gain = predicted_gain([step], TokenPlanner(CrossEntropy(), Packing()), prices)
    assert gain == pytest.approx((4 * 102 + 40) / (100 + 4 + 40))


def test_padded_passes_of_one_row_cost_what_the_peers_do():
    step = [Sample((TokenPath.causal([5] * length),)) for length in (3, 50, 7)]
    planner, prices = (
        TokenPlanner(CrossEntropy(), Packing(mode="off")),
        Prices(token=1, prediction=0, key=0, windows=()),
    )
    assert [predicted_gain([step], planner, prices, size) for size in (1, 3)] == pytest.approx([1, 60 / 150])
