"""What ``plan`` says of the memory that a run will need, from the model's shape alone."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainingArguments

from snugpack import models
from snugpack.errors import SnugpackError, first_line
from snugpack.models.adapter_files import adapted_shapes
from snugpack.models.multimodal import is_multimodal, towers
from snugpack.models.source import given_name
from snugpack.notices import say_once
from snugpack.runner.memory import Method, Size, size_of, state_bytes, tensor_bytes
from snugpack.runner.prices import prices_of
from snugpack.settings.recipe import Recipe

CARDS, _LARGE_CARDS = (8, 12, 24), (48, 80)  # GB
_GROUPS = (1, 2, 4, 8, 16, 32, 64)
_GB = 1 << 30  # as cards count them
_USABLE = 0.9  # of a card, as in the choice of the budget
_RUNTIME = 0.75 * _GB  # an allowance for CUDA's context and workspaces, or for the libraries on a CPU


def measure(recipe: Recipe, auto: Any = None, *, pictures: bool = False) -> Size | None:
    """Return ``None`` if the model cannot be built without its weights. ``auto`` builds an encoder."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            return _measure(recipe, auto, pictures)
    except SnugpackError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        say_once(f"This model cannot be built without its weights, so memory is not estimated: {first_line(error)}")
        return None


def _measure(recipe: Recipe, auto: Any, pictures: bool) -> Size:
    settings, config = recipe.model, models.load_config(recipe.model)
    causal = transformers.AutoModelForMultimodalLM if is_multimodal(config) else transformers.AutoModelForCausalLM
    model = (auto or causal).from_config(config, trust_remote_code=settings.trust_remote_code)
    towers_learn = pictures and (not settings.uses_lora if settings.train_towers is None else settings.train_towers)
    frozen = [name for name in towers(model) if "audio" in name or not towers_learn]
    size = replace(size_of(model, frozen), prices=prices_of(model, causal=auto is None))
    return replace(size, adapter=_adapter_parameters(recipe, model, frozen)) if settings.uses_lora else size


def _adapter_parameters(recipe: Recipe, model: nn.Module, frozen: list[str]) -> int:
    if recipe.model.is_adapter:
        return sum(map(math.prod, adapted_shapes(Path(given_name(recipe.model))).values()))
    adapted = models.add_lora(model, recipe.model.lora, frozen=frozen)
    return sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad)


def method_of(recipe: Recipe, args: TrainingArguments) -> Method:
    return Method(
        lora=recipe.model.uses_lora,
        quantised=bool(recipe.model.quantize),
        checkpointing=args.gradient_checkpointing,
        precision=models.compute_dtype(args).itemsize,
        optimiser=state_bytes(str(args.optim)),
        device=args.device.type,
    )


def memory_summary(size: Size, recipe: Recipe, args: TrainingArguments, least: int, fullest: int) -> dict[str, Any]:
    """``least`` is the tokens of the longest sample, and ``fullest`` those of the plan's largest pass."""
    own, ways, spread = method_of(recipe, args), [], recipe.packing.sequence_parallel
    for name, lora, quantised in ("all weights", False, False), ("LoRA", True, False), ("4-bit LoRA", True, True):
        for checkpointing in False, True:
            method = replace(own, lora=lora, quantised=quantised, checkpointing=checkpointing)
            need = _gigabytes(size, replace(method, precision=2, device="cuda"), least)
            fits = {str(card): need <= _USABLE * card for card in CARDS}
            ways.append({"training": name, "gradient_checkpointing": checkpointing, "gb": need, "fits": fits})
    return {
        "expected_gb": _gigabytes(size, own, max(least, fullest), spread),
        "least_gb": _gigabytes(size, own, least, spread),
        "on_a_card": ways,
    }


def cards_needed(size: Size, recipe: Recipe, args: TrainingArguments, tokens: int) -> list[dict[str, Any]]:
    """For each size of card, return the least ``sequence_parallel`` that holds so many tokens, with checkpointing.

    ``cards`` has every card hold all weights, and ``sharded`` has FSDP split them. ``None`` is more than the limit.
    """
    method = replace(method_of(recipe, args), precision=2, device="cuda", checkpointing=True)

    def least(card: int, *, sharded: bool) -> int | None:
        needs = ((count, _gigabytes(size, method, tokens, count, count if sharded else 1)) for count in _GROUPS)
        return next((count for count, need in needs if need <= _USABLE * card), None)

    return [
        {"gb": card, "cards": least(card, sharded=False), "sharded": least(card, sharded=True)}
        for card in (*CARDS, *_LARGE_CARDS)
    ]


def _gigabytes(size: Size, method: Method, tokens: int, spread: int = 1, shards: int = 1) -> float:
    """Return what one process takes, where ``spread`` of them share the tokens and ``shards`` the weights."""
    return round((tensor_bytes(size, method, -(-tokens // spread), shards) + _RUNTIME) / _GB, 2)
