"""Load a model's weights, to train or to run."""

import os
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    TrainingArguments,
)

from snugpack.attach.hub_kernels import goes_without_kernels
from snugpack.attach.trial import never_repack
from snugpack.errors import SnugpackError
from snugpack.models.adapters import check_class, load_adapter
from snugpack.models.config import load_config
from snugpack.models.multimodal import is_multimodal
from snugpack.models.precision import compute_dtype, inference_dtype, quantisation
from snugpack.models.resuming import began_text_only
from snugpack.models.source import base_name, explained, hub_options
from snugpack.notices import say_once
from snugpack.settings.model import Model

_CPU = torch.device("cpu")


def load_for_inference(settings: Model, device: str | torch.device | None = None, **loading: Any) -> Any:
    """In the device's best precision. That is the GPU, if there is one. A quantised model is placed as it loads."""
    own_card = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    place = torch.device(device or (own_card if torch.cuda.is_available() else "cpu"))
    model = load_base(settings, device=place, **loading).eval()
    return model if settings.quantize else model.to(place)


def load_base(
    settings: Model,
    args: TrainingArguments | None = None,
    *,
    device: torch.device = _CPU,
    auto: Any = AutoModelForCausalLM,
    **changes: Any,
) -> Any:
    """The model to train under ``args``, or without them to run on ``device``, with ``changes`` to its configuration.

    A saved adapter comes back on its base model, ready to go on.
    """
    if settings.is_adapter:
        check_class(settings, auto)
    if settings.quantize and (_is_random(settings) or (args is not None and not settings.uses_lora)):
        raise SnugpackError("model.quantize=4bit trains a LoRA on pretrained weights. Set model.lora.rank, such as 16.")
    if args is None:
        dtype = inference_dtype(device)
    else:  # weights that train stay in float32, so that small updates are not rounded away
        device, dtype = args.device, compute_dtype(args) if settings.uses_lora else torch.float32
    model = load_weights(settings, load_config(settings, **changes), auto, dtype, args, device)
    never_repack(model)  # that form has no gradient, computes in bfloat16, and fails on narrow layers
    return load_adapter(model, settings, trainable=args is not None) if settings.is_adapter else model


def load_weights(
    settings: Model,
    config: Any,
    auto: Any,
    dtype: Any,
    args: TrainingArguments | None = None,
    device: torch.device = _CPU,
) -> Any:
    """The base model, without any adapter. A multimodal one has its towers."""
    if _is_random(settings):
        return empty_model(settings, config, auto, dtype, args)
    auto = _with_towers(auto, config, args)
    with explained(settings):
        options = {**hub_options(settings), **quantisation(settings, dtype, device, args)}
        options |= {"config": config, "dtype": dtype, "use_safetensors": True, "output_loading_info": True}
        options["ignore_mismatched_sizes"] = True  # they are refused below, by name
        try:
            model, report = auto.from_pretrained(base_name(settings), **options)
        except Exception as error:
            if not goes_without_kernels(error):  # a model that loads straight onto a card fetches them here
                raise
            model, report = auto.from_pretrained(base_name(settings), use_kernels=False, **options)
    _check_loaded(model, report, settings, auto, training=args is not None)
    return model


def empty_model(settings: Model, config: Any, auto: Any, dtype: Any, args: TrainingArguments | None = None) -> Any:
    """The base model, with random weights."""
    with explained(settings):
        auto = _with_towers(auto, config, args)
        return auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)


def _with_towers(auto: Any, config: Any, args: TrainingArguments | None) -> Any:
    if auto is not AutoModelForCausalLM or not is_multimodal(config):
        return auto
    if began_text_only(config, args):
        say_once("The checkpoint holds the language model without its towers, so the run goes on and saves it so.")
        return auto
    return AutoModelForMultimodalLM


def _check_loaded(model: Any, report: dict[str, Any], settings: Model, auto: Any, *, training: bool) -> None:
    """transformers fills what a checkpoint lacks at random. That is right only for a head that is about to train."""
    if report["mismatched_keys"]:
        name, stored, needed = min(report["mismatched_keys"])
        remedy = " Remove model.config.*, or set model.init=random." if settings.config else ""
        raise SnugpackError(
            f"{base_name(settings)} stores {name} as {list(stored)}, and the model needs {list(needed)}.{remedy}"
        )
    weights = dict(model.named_parameters(remove_duplicate=False))
    missing = sorted(name for name in report["missing_keys"] if name in weights)
    is_classifier = auto is AutoModelForSequenceClassification
    if (is_classifier and settings.is_adapter) or (training and (is_classifier or not settings.uses_lora)):
        body = f"{model.base_model_prefix}."
        missing = [name for name in missing if name.startswith(body) and not name.startswith(f"{body}pooler.")]
    if training and settings.config and not settings.is_adapter:  # the user has added layers, and those are saved
        return
    if missing:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise SnugpackError(
            f"{base_name(settings)} lacks weights that {type(model).__name__} needs: {missing[0]}{more}. "
            "They would be random. Name a model that was saved whole, and for this task."
        )


def _is_random(settings: Model) -> bool:
    return settings.init == "random" and not settings.is_adapter  # an adapter fits only the weights that it names
