"""Put a saved adapter on its base model."""

import math
import re
import warnings
from pathlib import Path
from textwrap import shorten
from typing import Any

from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)
from transformers.utils import GENERATION_CONFIG_NAME

from snugpack.attach.model import embedding_rows
from snugpack.errors import SnugpackError
from snugpack.models.adapter_files import ADAPTER_WEIGHTS, PREFIX, adapted_shapes, adapter_task
from snugpack.models.config import load_vocabulary
from snugpack.models.embeddings import grow
from snugpack.models.lora import TIED_WARNING, exclusion
from snugpack.models.multimodal import in_towers, is_multimodal, language_model, text_only_class, towers
from snugpack.models.precision import widen_trained_weights
from snugpack.models.source import base_name, explained, given_name
from snugpack.notices import say_once
from snugpack.private.conversions import Conversions
from snugpack.settings.model import Model

_CLASSES = {
    "CAUSAL_LM": AutoModelForCausalLM,
    "SEQ_CLS": AutoModelForSequenceClassification,
    "MASKED_LM": AutoModelForMaskedLM,
}
_ADAPTER_PART = re.compile(r"\.((lora_|base_layer\.|token_adapter\.).*|\w+)$")  # what follows a layer's name
_APPLY = ("merge", "with_base", "dropout")  # the keys of model.lora that an adapter which goes on can take
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}


def adapter_class(settings: Model) -> Any:
    """The auto class of the model that the adapter was trained on."""
    task = adapter_task(Path(given_name(settings)))
    if task not in _CLASSES:
        raise SnugpackError(f"{settings.name} is an adapter for {task}, which snugpack does not load.")
    return _CLASSES[task]


def check_class(settings: Model, auto: Any) -> None:
    """Under another head, the new head would stay random and never be saved."""
    own = adapter_class(settings)
    if own is not auto:
        raise SnugpackError(
            f"{settings.name} is an adapter for {own.__name__}, and this task needs {auto.__name__}. "
            "Set the task that trained it; or run snugpack merge on it, and name the result."
        )


def is_text_only_adapter(folder: Path, config: Any) -> bool:
    """Whether it was trained on the text-only class of a multimodal checkpoint, whose layers have other names."""
    names = adapted_shapes(folder) if text_only_class(config) else {}
    return any(name.startswith(("model.layers.", "model.embed_tokens.")) for name in names)


def load_adapter(model: Any, settings: Model, *, trainable: bool) -> Any:
    from peft import PeftConfig

    folder = Path(given_name(settings))
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise SnugpackError(f"{settings.name} has no {ADAPTER_WEIGHTS}. Adapters are not read from pickles.")
    size = load_vocabulary(settings, model.config)
    if size < embedding_rows(model):
        model.resize_token_embeddings(size)  # it was trained without the base's spare rows
    grow(model, size)
    with explained(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", TIED_WARNING)
        if model.can_generate() and (folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        _check_depth(model, settings)
        config = PeftConfig.from_pretrained(str(folder))
        if trainable and settings.lora.dropout is not None:
            config.lora_dropout = settings.lora.dropout
        if is_multimodal(model.config) and is_text_only_adapter(folder, model.config):
            return _load_renamed(model, folder, config, trainable)
        options = _follow_renaming(model, folder, config)
        warnings.filterwarnings("error", "(?s).*Found missing adapter keys")
        try:
            return _load(model, folder, config, trainable, **options)
        except (RuntimeError, KeyError, UserWarning) as error:
            if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                raise
            reason = shorten(str(error), 300)
            raise SnugpackError(f"{settings.name} does not fit its base, {base_name(settings)}: {reason}") from None


def report_unused_keys(settings: Model, adapted: Any) -> None:
    """An adapter that goes on keeps its shape. A key that says what it already has is no mistake."""
    config, unused = adapted.active_peft_config, []
    for name, value in settings.lora.given().items():
        own = getattr(config, _PEFT_NAMES.get(name, name), None)
        if isinstance(value, list) and isinstance(own, list | set):
            value, own = ({layer.rpartition(".")[2] for layer in layers} for layers in (value, own))
        if name not in _APPLY and value not in (own, []):
            shown = ",".join(sorted(own)) if isinstance(own, set) else str(own).lower()
            unused.append(f"model.lora.{name}" if own is None else f"model.lora.{name} (it has {shown})")
    if settings.init == "random":
        unused.append("model.init")
    if unused:
        say_once(
            f"{settings.name} is an adapter, which goes on as it is, so these cannot apply: {', '.join(unused)}. "
            "For a new LoRA, run snugpack merge on it, and name the result."
        )


def _check_depth(model: Any, settings: Model) -> None:
    """PEFT would drop the adapter's last layers in silence."""
    depths = {name: len(layers) for name, layers in model.named_modules() if isinstance(layers, nn.ModuleList)}
    for name in adapted_shapes(Path(given_name(settings))):
        place = re.match(r"(.+?)\.(\d+)\.", name)
        if place and int(place[2]) >= depths.get(place[1], math.inf):
            raise SnugpackError(
                f"{settings.name} does not fit its base, {base_name(settings)}, which has no {place[1]}.{place[2]}."
                + " Remove model.config.*." * bool(settings.config)
            )


def _load(model: Any, folder: Path, config: Any, trainable: bool, **options: Any) -> Any:
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, config=config, **options)
    if trainable and widen_trained_weights(adapted):  # the first reading rounded them
        adapted.load_adapter(str(folder), adapted.active_adapter, is_trainable=True, **options)
    return adapted


def _follow_renaming(model: Any, folder: Path, config: Any) -> dict[str, Any]:
    """Fit ``config`` to layers that transformers has renamed since, and return PEFT's options for loading them.

    Experts that have been fused since are left to PEFT, which converts their tensors too.
    """
    from peft.utils.other import get_pattern_key

    layers, conversions = dict(model.named_modules()), Conversions(model)
    holders = {name: _ADAPTER_PART.sub("", name) for name in adapted_shapes(folder)}
    new = {old: conversions.renamed(f"{old}.weight").removesuffix(".weight") for old in holders.values()}
    new = {old: old if old in layers else name for old, name in new.items()}
    moved = {old: name for old, name in new.items() if name != old}
    if not moved or getattr(config, "target_parameters", None) or not all(name in layers for name in new.values()):
        return {}
    if config.peft_type == "LORA":
        config.target_modules = {new[old] for name, old in holders.items() if ".lora_" in name}
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        for field in "rank_pattern", "alpha_pattern":
            patterns = getattr(config, field)
            values = {name: patterns.get(get_pattern_key(list(patterns), old)) for old, name in new.items()}
            setattr(config, field, {name: value for name, value in values.items() if value is not None})
    if config.modules_to_save:
        today = (conversions.renamed(f"{name}.weight").removesuffix(".weight") for name in config.modules_to_save)
        config.modules_to_save = [
            name if name in layers else old for name, old in zip(today, config.modules_to_save, strict=True)
        ]
    return {"key_mapping": {f"^{re.escape(old)}\\.": f"{name}." for old, name in moved.items()}}


def _load_renamed(model: Any, folder: Path, config: Any, trainable: bool) -> Any:
    """``model.layers.0`` becomes ``model.language_model.layers.0``, say. PEFT alone would skip it in silence."""
    from peft import get_peft_model_state_dict

    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    mapping = {r"^model\.": f"{language_model(model)}.", r"^lm_head\b": head}

    def renamed(name: str) -> str:
        return next((re.sub(old, new, name) for old, new in mapping.items() if re.match(old, name)), name)

    for field in "target_modules", "target_parameters", "exclude_modules", "modules_to_save":
        names = getattr(config, field, None)
        if isinstance(names, list | set):
            setattr(config, field, type(names)(map(renamed, names)))
    for field in "trainable_token_indices", "rank_pattern", "alpha_pattern":
        values = getattr(config, field, None)
        if isinstance(values, dict):
            setattr(config, field, {renamed(name): value for name, value in values.items()})
    own = config.exclude_modules or []
    outside = [name for name in towers(model) if not in_towers(name, [language_model(model)])]
    config.exclude_modules = f"{own}|{exclusion(outside)}" if isinstance(own, str) else exclusion(outside, own)
    adapted = _load(model, folder, config, trainable, key_mapping=mapping)
    places = {*get_peft_model_state_dict(adapted, save_embedding_layers=False), *adapted.state_dict()}
    lost = [name for name in adapted_shapes(folder) if PREFIX + renamed(name) not in places]
    if lost:
        raise SnugpackError(
            f"{folder}: {type(model).__name__} has no place for the adapter's {lost[0]}. "
            f"Merge the adapter into {text_only_class(model.config).__name__} with PEFT, and name the result."
        )
    return adapted
