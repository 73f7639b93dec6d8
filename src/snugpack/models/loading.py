"""Load a model's weights, to train or to run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, TrainingArguments

from snugpack.attach.trial import never_repack
from snugpack.errors import SnugpackError
from snugpack.models.adapters import load_adapter
from snugpack.models.config import load_config
from snugpack.models.lora import add_lora
from snugpack.models.multimodal import in_towers, is_multimodal, towers
from snugpack.models.precision import compute_dtype, quantisation
from snugpack.models.resuming import began_text_only, began_with_towers
from snugpack.models.saving import save_whole
from snugpack.models.source import base_name, explained, hub_options, is_adapter
from snugpack.notices import say_once
from snugpack.settings.model import Model


def load_for_training(
    settings: Model,
    args: TrainingArguments,
    *,
    adapt: Callable[[Any], dict[str, Any]] = lambda base: {},
    **loading: Any,
) -> Any:
    """The model with its adapter, if any. ``adapt`` may change the base first, and returns options for the LoRA."""
    base = load_base(settings, args, **loading)
    options = adapt(base)
    _keep_unnamed_base(base, settings, args)
    return save_whole(add_lora(base, settings.lora, adapt_towers=began_with_towers(base, args), **options), settings)


def load_for_inference(settings: Model, device: str | torch.device | None = None) -> Any:
    """The device is the GPU, if there is one. A quantised model has already been placed."""
    model = load_base(settings).eval()
    return model if settings.quantize else model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def load_base(
    settings: Model, args: TrainingArguments | None = None, *, auto: Any = AutoModelForCausalLM, **changes: Any
) -> Any:
    """The model to train under ``args``, or without them to run, with ``changes`` to its configuration.

    A saved adapter comes back on its base model, ready to go on. A multimodal model has its towers, frozen.
    """
    config, adapter = load_config(settings, **changes), is_adapter(settings)
    frozen = adapter or settings.lora.rank > 0
    if settings.quantize and (settings.init == "random" or (args is not None and not frozen)):
        raise SnugpackError("model.quantize=4bit trains a LoRA on pretrained weights. Set model.lora.rank, such as 16.")
    if auto is AutoModelForCausalLM and is_multimodal(config):
        if began_text_only(config, args):
            say_once("The checkpoint holds the language model without its towers, so the run goes on and saves it so.")
        else:
            auto = AutoModelForMultimodalLM
    # Weights that train stay in float32, so that small updates are not rounded away.
    dtype = compute_dtype(args) if frozen or args is None else torch.float32
    with explained(settings):
        if settings.init == "random":
            model = auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        else:
            options = {**hub_options(settings), **quantisation(settings, dtype)}
            model = auto.from_pretrained(
                base_name(settings), config=config, dtype=dtype, use_safetensors=True, **options
            )
    if args is not None:
        never_repack(model)
        if not began_with_towers(model, args):
            _freeze_towers(model)
    return load_adapter(model, settings, trainable=args is not None) if adapter else model


def merged_model(settings: Model, adapter: Path, *, auto: Any = AutoModelForCausalLM, **changes: Any) -> Any:
    """A saved adapter merged into full-precision weights on the CPU, whatever precision it was trained against."""
    saved = Model(
        name=str(adapter),
        cache_dir=settings.cache_dir,
        trust_remote_code=settings.trust_remote_code,
    )
    merged = load_base(saved, auto=auto, **changes).float().merge_and_unload()
    return save_whole(merged, saved)


def _freeze_towers(model: Any) -> None:
    if names := towers(model):
        say_once(f"Text does not reach {', '.join(names)}, which will stay frozen.")
    for name, parameter in model.named_parameters():
        if in_towers(name, names):
            parameter.requires_grad_(False)


def _keep_unnamed_base(model: Any, settings: Model, args: TrainingArguments) -> None:
    """An adapter finds its base by name, and no name leads to random or reshaped weights unless they are saved."""
    if settings.lora.rank and not is_adapter(settings) and (settings.init == "random" or settings.config):
        model.name_or_path = str(Path(args.output_dir, "base").absolute())
        save_whole(model, settings).save_pretrained(model.name_or_path, is_main_process=args.should_save)
