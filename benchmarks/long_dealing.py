"""A simulation from the real planner: long transcripts on 8 to 512 cards, for a model of Qwen3-8B's shape.

Nothing is timed. Lengths are log-normal, with a median of 8,000 tokens and a deviation of 1 in the logarithm, and are
cut at 128,000. Every step has one of that length, and 8 samples for each card. Samples share nothing.

python -m benchmarks.long_dealing
"""

import sys
from dataclasses import replace

import numpy as np
import torch
import transformers

from benchmarks.harness import judge
from snugpack.plan.deal import cost_of, deal_paths
from snugpack.plan.gain import Prices
from snugpack.plan.heads import deal_heads
from snugpack.plan.sample import TokenPath
from snugpack.runner.prices import prices_of

CONFIG = transformers.Qwen3Config(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
)
LONGEST, EACH, STEPS = 128_000, 8, 5
_BYTES = 2  # of a number


def drawn(rng: np.random.Generator, count: int) -> list[TokenPath]:
    lengths = np.r_[LONGEST, np.clip(rng.lognormal(np.log(8000), 1, count - 1), 2, LONGEST).astype(int)]
    return [TokenPath(np.broadcast_to(np.int64(number), length)) for number, length in enumerate(lengths)]


def unevenness(paths: list[TokenPath], groups: int, prices: Prices, dealt_by: Prices | None) -> float:
    """Return the busiest card's cost over the mean. A group's cards have equal shares of its tokens and its heads."""
    hands = deal_paths(paths, groups, share=True, prices=dealt_by)
    costs = [cost_of([paths[number] for number in hand], prices, share=True) for hand in hands]
    return max(costs) / np.mean(costs)


def exchanged(size: int) -> float:
    """Return the bytes that leave a card for each of its tokens, forward and backward, without checkpointing."""
    hands = deal_heads(CONFIG.num_attention_heads, CONFIG.num_key_value_heads, size)
    heads = sum(2 * len(hand.queries) + 2 * len(hand.keys) for hand in hands) * (size - 1) / size
    return 2 * CONFIG.num_hidden_layers * heads * CONFIG.head_dim * _BYTES


def main() -> None:
    with torch.device("meta"):
        prices = replace(prices_of(transformers.Qwen3ForCausalLM(CONFIG)), prediction=0)
    print("| Cards | In a group | Busiest over mean | Dealt by tokens | GB sent by a card in a step |")
    worst = dict.fromkeys((4, 8), 1.0)
    for cards in 8, 32, 128, 512:
        rng = np.random.default_rng(cards)
        steps = [drawn(rng, EACH * cards) for _ in range(STEPS)]
        tokens = np.mean([sum(map(len, step)) for step in steps]) / cards
        for size in worst:
            by_cost, by_tokens = (
                np.mean([unevenness(step, cards // size, prices, by) for step in steps]) for by in (prices, None)
            )
            print(f"| {cards} | {size} | {by_cost:.2f} | {by_tokens:.2f} | {tokens * exchanged(size) / 1e9:.0f} |")
            worst[size] = max(worst[size], by_cost)
    outcomes = [judge(f"the worst in groups of {size}", value, 1.1, at_most=True) for size, value in worst.items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
