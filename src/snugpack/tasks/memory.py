"""The memory that a run will need, worked out from the model's shape without its weights."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainingArguments

from snugpack import models
from snugpack.attach.logits import chunk_rows
from snugpack.errors import SnugpackError
from snugpack.models.adapter_files import adapted_shapes
from snugpack.models.multimodal import in_towers, is_multimodal, towers
from snugpack.models.source import given_name
from snugpack.notices import say_once
from snugpack.report.terminal import first_line
from snugpack.settings.recipe import Recipe

CARDS = (8, 12, 24)  # GB
_GB = 1 << 30  # as cards count them
_USABLE = 0.9  # of a card, as in the choice of the budget
_RUNTIME = 0.75 * _GB  # an allowance for CUDA's context and workspaces, or for the libraries on a CPU
_USUAL_RANK = 16
_NF4 = 0.516  # bytes for a weight, with its share of the scales
# Bytes that a token keeps for backward, for each number that enters or leaves a linear layer. By bytes of precision.
_KEPT = {4: 4.0, 2: 3.5}
_ENCODERS = {"mlm": transformers.AutoModelForMaskedLM, "classify": transformers.AutoModelForSequenceClassification}


@dataclass(frozen=True, kw_only=True)
class Size:
    """Counts of numbers, not of bytes."""

    parameters: int
    towers: int  # the parameters of those that stay frozen
    linear: int  # parameters that 4-bit quantisation reaches
    adapter: int  # the parameters of the recipe's LoRA, or of a usual one
    trained: int
    passing: int  # what enters and leaves the linear layers, for one token
    layers: int
    width: int
    vocabulary: int


@dataclass(frozen=True, kw_only=True)
class Method:
    lora: bool
    quantised: bool = False
    checkpointing: bool = False
    precision: int = 2  # bytes
    optimiser: int = 8  # bytes of state for a trained parameter
    device: str = "cuda"


def measure(recipe: Recipe, *, pictures: bool = False) -> Size | None:
    """``None`` if the model cannot be built without its weights."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            return _measure(recipe, pictures)
    except SnugpackError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        say_once(f"This model cannot be built without its weights, so memory is not estimated: {first_line(error)}")
        return None


def _measure(recipe: Recipe, pictures: bool) -> Size:
    settings, config = recipe.model, models.load_config(recipe.model)
    causal = transformers.AutoModelForMultimodalLM if is_multimodal(config) else transformers.AutoModelForCausalLM
    model = _ENCODERS.get(recipe.task, causal).from_config(config, trust_remote_code=settings.trust_remote_code)
    text, others = config.get_text_config(), towers(model)
    learns = pictures and (not settings.uses_lora if settings.train_towers is None else settings.train_towers)
    frozen = [name for name in others if "audio" in name] if learns else others
    parameters = model.num_parameters()
    unreached = sum(weight.numel() for name, weight in model.named_parameters() if in_towers(name, frozen))
    matrices = {
        name: layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | transformers.Conv1D) and layer is not model.get_output_embeddings()
    }
    ends = sum(sum(weight.shape) for name, weight in matrices.items() if not in_towers(name, others))
    experts = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]
    routed = getattr(text, "num_experts_per_tok", 1) * sum(sum(weight.shape[1:]) for weight in experts)
    adapter = _adapter_parameters(recipe, model, frozen) if settings.uses_lora else _USUAL_RANK * ends
    return Size(
        parameters=parameters,
        towers=unreached,
        linear=sum(weight.numel() for weight in matrices.values()),
        adapter=adapter,
        trained=adapter if settings.uses_lora else parameters - unreached,
        passing=ends + routed,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        vocabulary=0 if recipe.task == "classify" else text.vocab_size,
    )


def _adapter_parameters(recipe: Recipe, model: nn.Module, frozen: list[str]) -> int:
    if recipe.model.is_adapter:
        return sum(map(math.prod, adapted_shapes(Path(given_name(recipe.model))).values()))
    adapted = models.add_lora(model, recipe.model.lora, frozen=frozen)
    return sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad)


def tensor_bytes(size: Size, method: Method, tokens: int) -> float:
    """The peak of a step whose largest pass has ``tokens``."""
    half = method.precision == 2
    if method.lora:
        packed = size.linear if method.quantised else 0
        trained, weights = (
            size.adapter,
            4 * size.adapter + _NF4 * packed + method.precision * (size.parameters - packed),
        )
    else:
        trained, weights = size.parameters - size.towers, 4 * size.parameters
    kept = tokens * size.passing * _KEPT[method.precision]
    if method.checkpointing:  # each layer's input, and one layer with its gradients
        kept = tokens * size.layers * size.width * (method.precision if method.lora else 4) + 2 * kept / size.layers
    casts = 2 * trained * half  # autocast's copies of the weights that train
    rows = size.vocabulary and min(tokens, chunk_rows(size.vocabulary, torch.device(method.device)))
    head = size.vocabulary * (8 * rows + (0 if method.lora else 8 * size.width))  # logits, and the head's gradient
    return weights + (4 + method.optimiser) * trained + casts + kept + head


def method_of(recipe: Recipe, args: TrainingArguments) -> Method:
    name = str(args.optim).lower()
    return Method(
        lora=recipe.model.uses_lora,
        quantised=bool(recipe.model.quantize),
        checkpointing=args.gradient_checkpointing,
        precision=models.compute_dtype(args).itemsize,
        optimiser=0 if "sgd" in name or "adafactor" in name else 2 if "8bit" in name or "bnb" in name else 8,
        device=args.device.type,
    )


def memory_summary(size: Size, recipe: Recipe, args: TrainingArguments, least: int, fullest: int) -> dict[str, Any]:
    """``least`` is the tokens of the longest sample, and ``fullest`` those of the plan's largest pass."""

    def gigabytes(method: Method, tokens: int) -> float:
        return round((tensor_bytes(size, method, tokens) + _RUNTIME) / _GB, 2)

    own, ways = method_of(recipe, args), []
    for name, lora, quantised in ("all weights", False, False), ("LoRA", True, False), ("4-bit LoRA", True, True):
        for checkpointing in False, True:
            method = replace(own, lora=lora, quantised=quantised, checkpointing=checkpointing)
            need = gigabytes(replace(method, precision=2, device="cuda"), least)
            fits = {str(card): need <= _USABLE * card for card in CARDS}
            ways.append({"training": name, "gradient_checkpointing": checkpointing, "gb": need, "fits": fits})
    return {"expected_gb": gigabytes(own, max(least, fullest)), "least_gb": gigabytes(own, least), "on_a_card": ways}
