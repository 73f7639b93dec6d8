"""Put a saved adapter on its base model."""

import re
from pathlib import Path
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.models.config import load_tokenizer
from snugpack.models.lora import exclusion
from snugpack.models.multimodal import is_multimodal, language_model, text_only_class, towers
from snugpack.models.source import ADAPTER_WEIGHTS, given_name, tensor_names
from snugpack.settings.model import Model

_PREFIX = "base_model.model."


def adapted_names(folder: Path) -> list[str]:
    """The tensors of an adapter, without PEFT's prefix."""
    return [name.removeprefix(_PREFIX) for name in tensor_names(folder / ADAPTER_WEIGHTS)]


def is_text_only_adapter(folder: Path, config: Any) -> bool:
    """Whether it was trained on the text-only class of a multimodal checkpoint, whose layers have other names."""
    names = adapted_names(folder) if text_only_class(config) else []
    return any(name.startswith(("model.layers.", "model.embed_tokens.")) for name in names)


def load_adapter(model: Any, settings: Model, *, trainable: bool) -> Any:
    from peft import PeftModel

    folder = Path(given_name(settings))
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise SnugpackError(f"{settings.name} has no {ADAPTER_WEIGHTS}. Adapters are not read from pickles.")
    if (size := len(load_tokenizer(settings))) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
    if is_multimodal(model.config) and is_text_only_adapter(folder, model.config):
        return _load_renamed(model, folder, trainable)
    return PeftModel.from_pretrained(model, str(folder), is_trainable=trainable)


def _load_renamed(model: Any, folder: Path, trainable: bool) -> Any:
    """``model.layers.0`` becomes ``model.language_model.layers.0``, say. PEFT alone would skip it in silence."""
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict

    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    mapping = {r"^model\.": f"{language_model(model)}.", r"^lm_head\b": head}

    def renamed(name: str) -> str:
        return next((re.sub(old, new, name) for old, new in mapping.items() if re.match(old, name)), name)

    config = PeftConfig.from_pretrained(str(folder))
    for field in "target_modules", "target_parameters", "exclude_modules", "modules_to_save":
        if isinstance(names := getattr(config, field, None), list | set):
            setattr(config, field, type(names)(map(renamed, names)))
    for field in "trainable_token_indices", "rank_pattern", "alpha_pattern":
        if isinstance(values := getattr(config, field, None), dict):
            setattr(config, field, {renamed(name): value for name, value in values.items()})
    own = config.exclude_modules or []
    config.exclude_modules = (
        f"{own}|{exclusion(towers(model))}" if isinstance(own, str) else exclusion(towers(model), own)
    )
    adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, config=config, key_mapping=mapping)
    places = {*get_peft_model_state_dict(adapted, save_embedding_layers=False), *adapted.state_dict()}
    if lost := [name for name in adapted_names(folder) if _PREFIX + renamed(name) not in places]:
        raise SnugpackError(
            f"{folder}: {type(model).__name__} has no place for the adapter's {lost[0]}. "
            f"Merge the adapter into {text_only_class(model.config).__name__} with PEFT, and name the result."
        )
    return adapted
