"""Hybrid models on a CPU, against the stock Trainer's fastest setting on the same steps.

Each has its published width, one repeat of its pattern of layers, and its vocabulary cut in the same proportion.

python -m benchmarks.hybrid_speed [--steps 1] [--samples 32] [--orders ORDER ...] [--micro-batches 1 2] [MODEL ...]
"""

import argparse
import sys
from functools import partial
from typing import Any

import torch
import transformers

import snugpack
from benchmarks import harness
from benchmarks.harness import Row, judge
from snugpack.data.padding import pad_rows

USUAL = 8  # the micro-batch that people run
MODELS: dict[str, dict[str, Any]] = {
    "lfm2": {  # LFM2-350M has 10 convolutions and 6 attention layers
        "layer_types": ["conv", "conv", "full_attention"],
        "vocab_size": 65536 * 3 // 16,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "qwen3_5_text": {  # Qwen3.5-0.8B has six of these
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "vocab_size": 248320 // 6,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
}
TARGETS = {"lfm2": {"grouped": 3.0, "shuffled": 1.2}, "qwen3_5_text": {"grouped": 2.0, "shuffled": 1.1}}


def build(name: str, **changes: Any) -> Any:
    shape = {"hidden_size": 1024, "num_hidden_layers": len(MODELS[name]["layer_types"]), "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **shape | MODELS[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def measured(kind: Any, name: str, steps: list[list[Row]], micro_batch: int) -> harness.Result:
    warm_up = [{"input_ids": row["input_ids"][:2], "labels": row["input_ids"][:2]} for row in steps[0]]
    rows, args = warm_up + [row for step in steps for row in step], partial(harness.arguments, len(warm_up))
    return harness.isolated(partial(harness.timed, lambda: kind(build(name), args(micro_batch), pad_rows, rows)))


def drawn_steps(name: str, order: str, samples: int, count: int) -> list[list[Row]]:
    store = harness.tokenised("dialogue-state.jsonl")
    drawn = harness.draw_steps(store, samples, count, grouped=order == "grouped")
    return [[harness.folded(store.paths(index)[0], MODELS[name]["vocab_size"]) for index in step] for step in drawn]


def usual_peak(name: str, steps: list[list[Row]]) -> int:
    """Only the widest micro-batch is run, since that sets the peak."""
    batches = [step[start : start + USUAL] for step in steps for start in range(0, len(step), USUAL)]
    widest = max(batches, key=lambda batch: max(len(row["input_ids"]) for row in batch))
    return measured(transformers.Trainer, name, [widest], USUAL).peak


def race(name: str, order: str, steps: list[list[Row]], micro_batches: list[int]) -> bool:
    print(f"{name}, {order}: token ratio {harness.token_ratio(steps):.2f}", flush=True)
    arms = {"snugpack": (snugpack.Trainer, USUAL)}
    arms |= {f"padded, {n} a micro-batch": (transformers.Trainer, n) for n in micro_batches}
    results = {}
    for arm, (kind, size) in arms.items():
        result = results[arm] = measured(kind, name, steps, size)
        print(f"  {arm:28}{result.seconds:7.1f} s{result.peak / 1e6:8,.0f} MB", flush=True)
    harness.check_same_losses(results)
    ours, usual = results.pop("snugpack"), usual_peak(name, steps)
    print(f"  {f'padded, {USUAL} a micro-batch':37}{usual / 1e6:8,.0f} MB")
    fastest = min(peer.seconds for peer in results.values())
    fast = judge("against the fastest", fastest / ours.seconds, TARGETS[name][order])
    return judge("memory against the usual padded run", ours.peak / usual, 1, at_most=True) and fast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--steps", type=int, default=1, help="timed, after a short one to warm up")
    parser.add_argument("--samples", type=int, default=32, help="in a step")
    parser.add_argument("--orders", nargs="+", default=["grouped", "shuffled"])
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="for the peer")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    outcomes = [
        race(name, order, drawn_steps(name, order, options.samples, options.steps), options.micro_batches)
        for name in options.models
        for order in options.orders
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
