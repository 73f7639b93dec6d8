"""What is known of a model without its weights: its configuration and tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from snugpack.errors import SnugpackError, nearest
from snugpack.models.source import ADAPTER_CONFIG, base_name, explained, given_name, hub_options
from snugpack.settings.model import Model


def load_config(settings: Model, **changes: Any) -> Any:
    """The configuration, with ``model.config.*`` and ``changes`` applied. For an adapter it is the base model's."""
    with explained(settings):
        config = AutoConfig.from_pretrained(base_name(settings), **hub_options(settings), **changes)
    for name in settings.config:
        if not hasattr(config, name):
            hint = nearest(name, config.to_dict())
            raise SnugpackError(f"model.config.{name} is not a field of {type(config).__name__}.{hint}")
    if not settings.config:
        return config
    fields = config.to_dict()
    if "num_hidden_layers" in settings.config and fields.get("layer_types"):
        fields["layer_types"] = fields["layer_types"][: settings.config["num_hidden_layers"]]
    if settings.config.keys() & {"hidden_size", "num_attention_heads"}:
        fields.pop("head_dim", None)  # it is derived anew, unless given
    with explained(settings):
        return type(config).from_dict({**fields, **settings.config})


def load_tokenizer(settings: Model) -> Any:
    with explained(settings):
        own = Path(given_name(settings), "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(
            given_name(settings) if own else base_name(settings), **hub_options(settings)
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SnugpackError(f"model.name={settings.name} has no tokenizer files. Save a tokenizer into that folder.")
    return tokenizer


def has_tokenizer(settings: Model) -> bool:
    """False only for a local folder without one, which is enough for data that is already tokenised."""
    folder = Path(given_name(settings))
    files = ("tokenizer_config.json", "tokenizer.json", ADAPTER_CONFIG)
    return not folder.is_dir() or any((folder / name).exists() for name in files)


def length_limit(config: Any, tokenizer: Any = None) -> int | None:
    """The most tokens that the model takes, if it says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is None and tokenizer is not None and tokenizer.model_max_length < 1 << 30:
        return tokenizer.model_max_length
    return limit
