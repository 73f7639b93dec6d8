"""What to try when memory runs out: the largest saving first, and nothing that is already on."""

from dataclasses import replace

from torch import nn

from snugpack.attach.checkpointing import is_checkpointing
from snugpack.attach.model import stock_model
from snugpack.runner.memory import Method, size_of, tensor_bytes
from snugpack.settings.recipe import Recipe

_LORA, _QUANTISE = "LoRA (model.lora.rank=16)", "model.quantize=4bit"
_CHECKPOINTING = "training.gradient_checkpointing=true"


def remedies(model: nn.Module, unit: str, largest: int, *, half: bool, can_split: bool = False) -> str:
    """Advise on a sample of ``largest`` tokens or pixels that does not fit even alone, in half precision or not."""
    helps = _sentence(_for_images(model, half) if unit == "pixels" else _for_tokens(model, largest, half))
    return f"{helps} With several cards, packing.sequence_parallel=N has N of them share it." if can_split else helps


def _for_images(model: nn.Module, half: bool) -> list[str]:
    mostly_trains = sum(weight.numel() * (1 if weight.requires_grad else -1) for weight in model.parameters()) > 0
    useful = {
        _LORA: mostly_trains and bool(getattr(model, "encoders", ())),
        _CHECKPOINTING: not is_checkpointing(model),
        "training.bf16=true": not half,
        "a lower data.max_pixels": True,
    }
    return [remedy for remedy in useful if useful[remedy]]


def _for_tokens(model: nn.Module, largest: int, half: bool) -> list[str]:
    size = size_of(stock_model(model))
    now = Method(
        lora=any(hasattr(module, "peft_config") for module in model.modules()),
        quantised=any(getattr(module, "is_quantized", False) for module in model.modules()),
        checkpointing=is_checkpointing(model),
        precision=2 if half else 4,
    )
    adapted = replace(now, lora=True)
    changes = {
        _LORA: (now, adapted),
        _CHECKPOINTING: (now, replace(now, checkpointing=True)),
        _QUANTISE: (adapted, replace(adapted, quantised=True)),
    }
    saved = {
        remedy: tensor_bytes(size, before, largest) - tensor_bytes(size, after, largest)
        for remedy, (before, after) in changes.items()
        if before != after
    }
    return [*sorted(saved, key=saved.__getitem__, reverse=True), "a lower data.max_length with data.too_long=truncate"]


def remedies_for_weights(recipe: Recipe) -> str:
    """Advise on a model that does not fit with its optimiser state, whatever the samples."""
    model, images = recipe.model, recipe.task == "diffusion"
    useful = {_LORA: not (model.uses_lora or recipe.diffusion.token), _QUANTISE: not (model.quantize or images)}
    return _sentence([remedy for remedy in useful if useful[remedy]])


def _sentence(helps: list[str]) -> str:
    return (
        f"These help, the most useful first: {', '.join(helps)}, or a smaller model."
        if helps
        else "Use a smaller model."
    )
