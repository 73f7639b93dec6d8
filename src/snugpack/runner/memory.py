"""The one model of a run's memory. ``plan`` estimates with it, and a run that does not fit ranks its remedies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from snugpack.attach.logits import chunk_rows
from snugpack.models.multimodal import in_towers, towers
from snugpack.plan.gain import Prices

_USUAL_RANK = 16
_NF4 = 0.516  # bytes for a weight, with its share of the scales
# Bytes that a token keeps for backward, for each number that enters or leaves a linear layer. By bytes of precision.
_KEPT = {4: 4.0, 2: 3.5}


@dataclass(frozen=True, kw_only=True)
class Size:
    """Counts of numbers, not of bytes."""

    parameters: int
    towers: int  # the parameters of those that stay frozen
    linear: int  # parameters that 4-bit quantisation reaches
    adapter: int  # the parameters of the run's LoRA, or of a usual one
    passing: int  # what enters and leaves the linear layers, for one token
    layers: int
    width: int
    vocabulary: int
    prices: Prices | None = None  # for ``plan``


@dataclass(frozen=True, kw_only=True)
class Method:
    lora: bool
    quantised: bool = False
    checkpointing: bool = False
    precision: int = 2  # bytes
    optimiser: int = 8  # bytes of state for a trained parameter
    device: str = "cuda"


def size_of(model: transformers.PreTrainedModel, frozen: Sequence[str] = ()) -> Size:
    """Count a model, which may be on the meta device. ``frozen`` names the towers that do not train."""
    text, others = model.config.get_text_config(), towers(model)
    matrices = {
        name: (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | transformers.Conv1D)
        and layer is not model.get_output_embeddings()
        and "lora_" not in name
    }
    ends = sum(sum(shape) for name, shape in matrices.items() if not in_towers(name, others))
    experts = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]
    routed = (getattr(text, "num_experts_per_tok", None) or 1) * sum(sum(weight.shape[1:]) for weight in experts)
    return Size(
        parameters=model.num_parameters(),
        towers=sum(weight.numel() for name, weight in model.named_parameters() if in_towers(name, frozen)),
        linear=sum(rows * columns for rows, columns in matrices.values()),
        adapter=_USUAL_RANK * ends,
        passing=ends + routed,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        vocabulary=0 if model.get_output_embeddings() is None else text.vocab_size,
    )


def tensor_bytes(size: Size, method: Method, tokens: int, shards: int = 1) -> float:
    """Return the peak of a step whose largest pass has ``tokens``, with weights and their state in so many shards."""
    if method.lora:
        packed = size.linear if method.quantised else 0
        trained = size.adapter
        weights = 4 * size.adapter + _NF4 * packed + method.precision * (size.parameters - packed)
    else:
        trained, weights = size.parameters - size.towers, 4 * size.parameters
    kept = tokens * activation_bytes(size, method)
    casts = 2 * trained if method.precision == 2 else 0  # autocast's copies of the weights that train
    rows = size.vocabulary and min(tokens, chunk_rows(size.vocabulary, torch.device(method.device)))
    head = size.vocabulary * (8 * rows + (0 if method.lora else 8 * size.width))  # logits, and the head's gradient
    gathered = 0.0
    if shards > 1:  # the embeddings, the head and two layers are whole at a time
        gathered = method.precision * 2 * (size.vocabulary * size.width + size.parameters / size.layers)
    return (weights + (4 + method.optimiser) * trained + casts) / shards + gathered + kept + head


def activation_bytes(size: Size, method: Method) -> float:
    """Return what a token needs from its forward to the end of its backward."""
    kept = size.passing * _KEPT[method.precision]
    if method.checkpointing:  # each layer's input, and one layer with its gradients
        return size.layers * size.width * (method.precision if method.lora else 4) + 2 * kept / size.layers
    return kept


def state_bytes(optimiser: str, weight_bytes: int = 4, *, momentum: bool = False) -> int:
    """Return the bytes that the optimiser of this name keeps for one weight. An unknown one is taken for Adam."""
    name = optimiser.lower()
    if "8bit" in name or "bnb" in name:
        return 2
    if "sgd" in name or "adafactor" in name:
        return weight_bytes if momentum else 0
    return weight_bytes if "lion" in name else 2 * weight_bytes


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator raises the dedicated type; MPS, cuBLAS and the CPU say it in words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
