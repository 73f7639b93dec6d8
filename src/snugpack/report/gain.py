"""What ``plan`` predicts of a run's speed on a card."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import transformers
from torch import nn

from snugpack.models.multimodal import in_towers, towers
from snugpack.plan.costs import default_budget
from snugpack.plan.gain import Prices, batch_cost, peer_cost
from snugpack.plan.planner import Step
from snugpack.plan.sample import Sample
from snugpack.runner import TokenPlanner


def prices_of(model: transformers.PreTrainedModel, *, causal: bool = True) -> Prices:
    """Count a language model's multiplications, which may be on the meta device. Scans and convolutions are few."""
    text, others = model.config.get_text_config(), towers(model)
    head = model.get_output_embeddings()
    linear = sum(
        layer.weight.numel()
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | transformers.Conv1D) and layer is not head and not in_towers(name, others)
    )
    experts = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]
    routed = (getattr(text, "num_experts_per_tok", None) or 1) * sum(weight.shape[1:].numel() for weight in experts)
    heads = getattr(text, "num_attention_heads", 0)
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return Prices(
        token=linear + routed,
        prediction=0 if head is None else text.hidden_size * text.vocab_size,
        key=2 * (heads * (getattr(text, "head_dim", None) or 0) or text.hidden_size) if heads else 0,
        windows=tuple(
            window if "sliding" in kind else None for kind in kinds if "attention" in kind and "linear" not in kind
        ),
        causal=causal,
    )


def predicted_gain(
    steps: Iterable[Sequence[Sample]], planner: TokenPlanner, prices: Prices, micro_batch: int | None = None
) -> float:
    """Return the peer's multiplications over ours. Passes are planned for a card, wherever ``planner`` plans for."""
    on_card, theirs, ours = TokenPlanner(planner.loss, planner.packing), 0.0, 0.0
    on_card.foresee(replace(planner.layout, device="cuda"), planner.keeping)
    for step in steps:
        budget = planner.packing.budget or default_budget("cuda", on_card.largest(step))
        drawn = planner.loss.samples(step, epoch=0, training=True)
        theirs += peer_cost((path for sample in drawn for path in sample.paths), prices)
        plan = on_card.plan(Step(samples=step, budget=budget, micro_batch=micro_batch))
        ours += sum(batch_cost(one.batch, prices) for one in plan.passes)
    return theirs / ours if ours else 1.0
