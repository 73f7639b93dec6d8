"""Hybrid models on a CPU, against the stock Trainer's fastest setting on the same steps of 32.

Each has its published width, one repeat of its pattern of layers, and its vocabulary cut in the same proportion.

python -m benchmarks.hybrid_speed [--steps 1] [--orders grouped shuffled] [--micro-batches 1 2 8] [MODEL ...]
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

STEP, USUAL = 32, 8  # samples, and those of the micro-batch that people run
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


def trainer(kind: Any, name: str, rows: list[Row], micro_batch: int) -> Any:
    return kind(build(name), harness.arguments(STEP, micro_batch), pad_rows, rows)


def race(name: str, order: str, count: int, micro_batches: list[int]) -> bool:
    store = harness.tokenised("dialogue-state.jsonl")
    drawn = harness.draw_steps(store, STEP, count, grouped=order == "grouped")
    steps = [[harness.folded(store.paths(index)[0], MODELS[name]["vocab_size"]) for index in step] for step in drawn]
    warm_up = [{"input_ids": row["input_ids"][:2], "labels": row["input_ids"][:2]} for row in steps[0]]
    rows = warm_up + [row for step in steps for row in step]
    print(f"{name}, {order}: token ratio {harness.token_ratio(steps):.2f}", flush=True)
    arms = {"snugpack": (snugpack.Trainer, USUAL)}
    arms |= {f"padded, {n} a micro-batch": (transformers.Trainer, n) for n in micro_batches}
    results = {}
    for arm, (kind, size) in arms.items():
        result = results[arm] = harness.isolated(partial(harness.timed, partial(trainer, kind, name, rows, size)))
        print(f"  {arm:28}{result.seconds:7.1f} s{result.peak / 1e6:8,.0f} MB", flush=True)
    harness.check_same_losses(results)
    ours = results.pop("snugpack")
    fastest = min(peer.seconds for peer in results.values())
    outcomes = [judge("against the fastest", fastest / ours.seconds, TARGETS[name][order])]
    if usual := results.get(f"padded, {USUAL} a micro-batch"):
        outcomes.append(judge("memory against the padded run", ours.peak / usual.peak, 1, at_most=True))
    return all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--steps", type=int, default=1, help="timed, after a short one to warm up")
    parser.add_argument("--orders", nargs="+", default=["grouped", "shuffled"])
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, USUAL], help="for the peer")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    outcomes = [
        race(name, order, options.steps, options.micro_batches) for name in options.models for order in options.orders
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
