"""A language model's multiplications, counted from its shape. Scans and convolutions are few, and are left out."""

import transformers
from torch import nn

from snugpack.models.multimodal import in_towers, towers
from snugpack.plan.gain import Prices


def prices_of(model: transformers.PreTrainedModel, *, causal: bool = True) -> Prices:
    """The model may be on the meta device, quantised or sharded."""
    text, others = model.config.get_text_config(), towers(model)
    head = model.get_output_embeddings()
    layers = {name: layer for name, layer in model.named_modules() if not in_towers(name, others)}
    in_head = set() if head is None else set(head.modules())
    linear = sum(_products(layer) for layer in layers.values() if layer not in in_head)
    experts = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]
    routed = (getattr(text, "num_experts_per_tok", None) or 1) * sum(weight.shape[1:].numel() for weight in experts)
    heads, width = getattr(text, "num_attention_heads", 0), getattr(text, "hidden_size", 0)
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * getattr(text, "num_hidden_layers", 0)
    return Prices(
        token=max(1, linear + routed),
        prediction=max(map(_products, in_head), default=0),
        key=2 * (heads * (getattr(text, "head_dim", None) or 0) or width) if heads else 0,
        windows=tuple(
            window if "sliding" in kind else None for kind in kinds if "attention" in kind and "linear" not in kind
        ),
        causal=causal,
    )


def _products(layer: nn.Module) -> int:
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features
    return layer.nx * layer.nf if isinstance(layer, transformers.Conv1D) else 0
