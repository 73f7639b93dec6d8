"""Load a model's weights, to train or to run."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.models.adapters import check_class, load_adapter
from snugpack.models.config import load_config
from snugpack.models.multimodal import is_multimodal
from snugpack.models.precision import compute_dtype, quantisation
from snugpack.models.resuming import began_text_only
from snugpack.models.source import base_name, explained, hub_options
from snugpack.notices import say_once
from snugpack.settings.model import Model


def load_for_inference(settings: Model, device: str | torch.device | None = None, **loading: Any) -> Any:
    """The device is the GPU, if there is one. A quantised model has already been placed."""
    model = load_base(settings, **loading).eval()
    return model if settings.quantize else model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def load_base(
    settings: Model, args: TrainingArguments | None = None, *, auto: Any = AutoModelForCausalLM, **changes: Any
) -> Any:
    """The model to train under ``args``, or without them to run, with ``changes`` to its configuration.

    A saved adapter comes back on its base model, ready to go on.
    """
    if settings.is_adapter:
        check_class(settings, auto)
    if settings.quantize and (_is_random(settings) or (args is not None and not settings.uses_lora)):
        raise SnugpackError("model.quantize=4bit trains a LoRA on pretrained weights. Set model.lora.rank, such as 16.")
    # Weights that train stay in float32, so that small updates are not rounded away.
    dtype = compute_dtype(args) if settings.uses_lora or args is None else torch.float32
    model = load_weights(settings, load_config(settings, **changes), auto, dtype, args)
    return load_adapter(model, settings, trainable=args is not None) if settings.is_adapter else model


def load_weights(settings: Model, config: Any, auto: Any, dtype: Any, args: TrainingArguments | None = None) -> Any:
    """The base model, without any adapter. A multimodal one has its towers."""
    if auto is AutoModelForCausalLM and is_multimodal(config):
        if began_text_only(config, args):
            say_once("The checkpoint holds the language model without its towers, so the run goes on and saves it so.")
        else:
            auto = AutoModelForMultimodalLM
    with explained(settings):
        if _is_random(settings):
            return auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        options = {**hub_options(settings), **quantisation(settings, dtype)}
        return auto.from_pretrained(base_name(settings), config=config, dtype=dtype, use_safetensors=True, **options)


def _is_random(settings: Model) -> bool:
    return settings.init == "random" and not settings.is_adapter  # an adapter fits only the weights that it names
