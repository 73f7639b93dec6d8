"""What to try when memory runs out: the largest saving first, and nothing that is already on."""

from typing import Any

from torch import nn

from snugpack.attach.checkpointing import is_checkpointing
from snugpack.settings.recipe import Recipe

_LORA, _QUANTISE = "LoRA (model.lora.rank=16)", "model.quantize=4bit"
_CHECKPOINTING = "training.gradient_checkpointing=true"
_KEPT = 17  # values that a layer keeps for backward, for each token and unit of its width


def remedies(model: nn.Module, unit: str, precision: str, largest: int) -> str:
    """For a sample of ``largest`` tokens or pixels that does not fit even alone. ``precision`` is Accelerate's."""
    recomputes = is_checkpointing(model)
    if unit == "pixels":
        whole = sum(weight.numel() * (1 if weight.requires_grad else -1) for weight in model.parameters()) > 0
        useful = {
            _LORA: whole and bool(getattr(model, "encoders", ())),
            _CHECKPOINTING: not recomputes,
            "training.bf16=true": precision == "no",
            "a lower data.max_pixels": True,
        }
        return _sentence([remedy for remedy in useful if useful[remedy]])
    weights = list(model.parameters())
    adapted = any(hasattr(module, "peft_config") for module in model.modules())
    quantised = any(getattr(module, "is_quantized", False) for module in model.modules())
    count, size = sum(weight.numel() for weight in weights), 4 if precision == "no" else 2
    kept = _KEPT * size * largest * _width_times_depth(model)
    saved = {  # bytes, roughly
        _LORA: 0 if adapted else (16 - size) * count,  # a trained weight has a gradient and two moments, in float32
        _CHECKPOINTING: 0 if recomputes else max(1, kept),
        _QUANTISE: 0 if quantised else (size - 0.5) * count,
    }
    order = sorted(filter(saved.__getitem__, saved), key=saved.__getitem__, reverse=True)
    return _sentence([*order, "a lower data.max_length with data.too_long=truncate"])


def remedies_for_weights(recipe: Recipe) -> str:
    """For a model that does not fit with its optimiser state, whatever the samples."""
    model, images = recipe.model, recipe.task == "diffusion"
    useful = {_LORA: not (model.uses_lora or recipe.diffusion.token), _QUANTISE: not (model.quantize or images)}
    return _sentence([remedy for remedy in useful if useful[remedy]])


def _sentence(helps: list[str]) -> str:
    return (
        f"These help, the most useful first: {', '.join(helps)}, or a smaller model."
        if helps
        else "Use a smaller model."
    )


def _width_times_depth(model: nn.Module) -> int:
    config: Any = next((module.config for module in model.modules() if hasattr(module, "can_generate")), None)
    text = config and config.get_text_config()
    return getattr(text, "hidden_size", 0) * getattr(text, "num_hidden_layers", 0)
