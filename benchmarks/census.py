"""Every language model of the installed transformers, built small: its layout, its exactness and what it saves.

A step of rows with shared prefixes goes through snugpack.backward, and as a padded batch through snugpack.packed. The
gradient is compared with the stock model's on one row at a time, and so are the multiplications in matrix products.

python -m benchmarks.census [--table] [MODEL_TYPE ...]
"""

import argparse
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers.models.auto import modeling_auto

import snugpack
from benchmarks.harness import judge
from snugpack.data.padding import pad_rows
from snugpack.probe import probe
from snugpack.probe.miniature import miniature

TOLERANCE = 1e-4
# Where the default configuration lacks the layers that the published models have.
AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "gemma4_text": {"num_kv_shared_layers": 10},
}


class Entry(NamedTuple):
    verdict: str  # a layout, or why there is none
    note: str = ""
    saved: float = 0.0


def step() -> list[dict[str, list[int]]]:
    rng = np.random.default_rng(0)
    stems = [rng.integers(10, 200, size).tolist() for size in (21, 13)]
    rows = [(stems[n % 2], rng.integers(10, 200, 2 + n).tolist()) for n in range(6)]
    return [{"input_ids": stem + tail, "labels": [-100] * len(stem) + tail} for stem, tail in rows]


def build(kind: str) -> Any:
    """Weights are made far larger than at initialisation, so that a fault shows."""
    config = transformers.AutoConfig.for_model(kind, **AS_PUBLISHED.get(kind, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    model = miniature(config)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.eval()


def cross_entropy(model: Any, rows: list[Any], divisor: int) -> None:
    batch = pad_rows(rows, getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    (torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum") / divisor).backward()


def gradient(model: Any, work: Callable[[], object]) -> torch.Tensor:
    model.zero_grad()
    work()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


class Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def multiplications(work: Callable[[], object]) -> int:
    with torch.no_grad(), Counter() as counter:
        work()
    return counter.total


def examine(kind: str) -> Entry:
    rows = step()
    count = sum(label >= 0 for row in rows for label in row["labels"])
    try:
        model = build(kind)
        if getattr(model.config, "is_encoder_decoder", False):
            return Entry("not built", "an encoder-decoder")
        expected = gradient(model, lambda: [cross_entropy(model, [row], count) for row in rows])
        if not expected.isfinite().all():
            return Entry("not built", "its own gradient is not finite")
    except Exception as error:
        return Entry("not built", f"{type(error).__name__}: {error}")
    try:
        # `packed` has to repeat the stock call on the batch, even where that differs from one row at a time.
        batched = gradient(model, lambda: cross_entropy(model, rows, count))
        with snugpack.packed(model) as savings:
            wrapped = gradient(model, lambda: cross_entropy(model, rows, count))
        if not (off := float((wrapped - batched).norm() / batched.norm())) <= TOLERANCE:
            return Entry("WRONG", f"under packed, by {off:.1e}")
        actual = gradient(model, lambda: snugpack.backward(model, rows))
        if not (off := float((actual - expected).norm() / expected.norm())) <= TOLERANCE:
            return Entry("WRONG", f"by {off:.1e}")
        stock = multiplications(lambda: [model(torch.tensor([row["input_ids"]]), use_cache=False) for row in rows])
        saved = 1 - multiplications(lambda: snugpack.logprobs(model, rows)) / stock
    except snugpack.SnugpackError as error:
        return Entry("refused", str(error))
    except Exception as error:
        return Entry("CRASHED", f"{type(error).__name__}: {error}")
    layout = probe(model).layout
    return Entry(
        layout.name, (layout.obstacle or "") + " (stock path under packed)" * (not savings.packed_calls), saved
    )


def main() -> None:
    kinds = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=sorted(kinds))
    parser.add_argument("--table", action="store_true", help="end with the table of docs/exactness.md")
    options = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("snugpack").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    for kind in options.kinds:
        entry = examine(kind)
        groups[entry.verdict][kind] = entry
        print(f"{kind:32}{entry.verdict:10}{entry.saved:5.0%}  {' '.join(entry.note.split())[:150]}", flush=True)
    unbuilt = groups.pop("not built", {})
    if options.table:
        print("\n| Layout | Models | Median share of multiplications saved | `model_type` |\n|---|--:|--:|---|")
        for verdict, own in sorted(groups.items(), key=lambda item: -len(item[1])):
            saved, names = np.median([entry.saved for entry in own.values()]), ", ".join(f"`{kind}`" for kind in own)
            print(f"| {verdict} | {len(own)} | {saved:.0%} | {names} |")
    built = sum(map(len, groups.values()))
    print(f"\n{built} models were built small, and {len(unbuilt)} could not be.")
    sharing = judge("share that shares prefixes", (len(groups["forest"]) + len(groups["rows"])) / max(1, built), 0.95)
    faults = judge("wrong or crashed", len(groups["WRONG"]) + len(groups["CRASHED"]), 0, at_most=True)
    sys.exit(not (sharing and faults))


if __name__ == "__main__":
    main()
