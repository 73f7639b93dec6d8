"""What a model's configuration says of its rotary positions."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def scales_by_length(config: Any) -> bool:
    return any(own.get("rope_type") in ("dynamic", "longrope") for own in _settings(config))


def unscaled_length(config: Any) -> int:
    """Return the length up to which no scaling applies."""
    holders = [*_settings(config), vars(config.get_text_config())]
    names = ("original_max_position_embeddings", "max_position_embeddings")
    return min((holder[name] for holder in holders for name in names if holder.get(name)), default=1 << 30)


def has_only_rotary_positions(model: PreTrainedModel) -> bool:
    """Half precision would hide a small table of positions from a trial, so such tables are looked for."""
    tables = {module for module in model.modules() if isinstance(module, nn.Embedding)}
    return bool(_settings(model.config)) and tables <= set(model.get_input_embeddings().modules())


def _settings(config: Any) -> list[dict[str, Any]]:
    """Return the rotary settings of each kind of layer."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [own for own in settings.values() if isinstance(own, dict)]
