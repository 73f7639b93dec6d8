"""Add an adapter to its base model's weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.errors import SnugpackError
from snugpack.models.adapters import adapter_class, load_adapter
from snugpack.models.config import has_tokenizer, load_config, load_tokenizer
from snugpack.models.loading import load_weights
from snugpack.models.saving import save_whole, stop_at
from snugpack.models.source import base_name
from snugpack.settings.model import Model


def save_merged(settings: Model, adapter: Path, folder: Path, ends: Sequence[int] = ()) -> dict[str, Any]:
    """Write a whole model that also stops at ``ends``, and describe it.

    The sums are made in float32 on the CPU, whatever precision the adapter was trained against, and rounded once.
    """
    settings = replace(settings, name=str(adapter), init="pretrained", quantize=None)
    check_mergeable(settings)
    base = load_weights(settings, load_config(settings), adapter_class(settings), "auto")
    dtypes = {name: tensor.dtype for name, tensor in _tensors(base)}
    model = _merged(load_adapter(base.float(), settings, trainable=False), adapter)
    for name, tensor in _tensors(model):
        tensor.data = tensor.data.to(dtypes.get(name, tensor.dtype))
    stop_at(model, ends)
    save_whole(model, settings).save_pretrained(folder)
    if has_tokenizer(settings):
        load_tokenizer(settings).save_pretrained(folder)
    return {"base": base_name(settings), "dtype": str(model.dtype).removeprefix("torch.")}


def check_mergeable(settings: Model) -> None:
    if getattr(load_config(settings), "quantization_config", None):
        raise SnugpackError(
            f"{base_name(settings)} is stored quantised, so nothing can be merged into it. Put the name of the "
            "original model in the adapter's adapter_config.json, as base_model_name_or_path, and run snugpack merge."
        )


def _merged(adapted: Any, adapter: Path) -> Any:
    """Tied layers may have different updates, which one shared matrix would add up. They stay tied if they agree."""
    if adapted.active_peft_config.is_prompt_learning:
        raise SnugpackError(f"{adapter} holds virtual tokens, which cannot be merged into weights.")
    base = adapted.get_base_model()
    configs = base.config, base.config.get_text_config()
    tied = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    _untie(base)
    for config in tied:
        config.tie_word_embeddings = False
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise SnugpackError(f"{adapter} cannot be merged: {error}") from None
    head = model.get_output_embeddings()
    if tied and (head is None or torch.equal(head.weight, model.get_input_embeddings().weight)):
        for config in tied:
            config.tie_word_embeddings = True
        model.tie_weights()
    return model


def _untie(model: nn.Module) -> None:
    seen = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone()))
            seen.add(weight)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
