"""What is known of a model without its weights: its configuration and tokenizer."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer

from snugpack.errors import SnugpackError, nearest
from snugpack.models.adapter_files import embedding_tensors, head_fields, trained_tokens
from snugpack.models.source import base_name, explained, given_name, hub_options
from snugpack.settings.model import Model
from snugpack.settings.yaml_values import QUOTES_ADVICE


def load_config(settings: Model, **changes: Any) -> Any:
    """The configuration, with ``model.config.*`` and ``changes`` applied. An adapter has its base's, with its head."""
    with explained(settings):
        changes = head_fields(Path(given_name(settings))) | changes if settings.is_adapter else changes
        config = AutoConfig.from_pretrained(base_name(settings), **hub_options(settings), **changes)
    for name in settings.config:
        if not hasattr(config, name):
            hint = nearest(name, config.to_dict())
            raise SnugpackError(f"model.config.{name} is not a field of {type(config).__name__}.{hint}")
    if not settings.config:
        return config
    dtype = settings.config.get("dtype", "float32")
    if str(dtype).removeprefix("torch.") not in ("float32", "bfloat16", "float16", "float64"):
        raise SnugpackError(f"model.config.dtype={dtype} must be float32, bfloat16 or float16.")
    fields = config.to_dict()
    if "num_hidden_layers" in settings.config and fields.get("layer_types"):
        fields["layer_types"] = fields["layer_types"][: settings.config["num_hidden_layers"]]
    if settings.config.keys() & {"hidden_size", "num_attention_heads"}:
        fields.pop("head_dim", None)  # it is derived anew, unless given
    with explained(settings):
        try:
            return type(config).from_dict({**fields, **settings.config})
        except StrictDataclassError as error:
            raise SnugpackError(f"model.config: {error.__cause__ or error}. {QUOTES_ADVICE}") from None


def load_vocabulary(settings: Model, config: Any) -> int:
    """The rows of the embeddings, with those that an adapter added to its base's."""
    size = config.get_text_config().vocab_size
    if not settings.is_adapter:
        return size
    folder = Path(given_name(settings))
    with explained(settings):
        sizes = embedding_tensors(folder).values()
    return max(sizes, default=max([size, *(token + 1 for token in trained_tokens(folder))]))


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
    folders = [Path(given_name(settings)), Path(base_name(settings))]
    files = [folder / name for folder in folders for name in ("tokenizer_config.json", "tokenizer.json")]
    return not all(folder.is_dir() for folder in folders) or any(file.exists() for file in files)


def length_limit(config: Any, tokenizer: Any = None) -> int | None:
    """The most tokens that the model takes, if it says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is None and tokenizer is not None and tokenizer.model_max_length < 1 << 30:
        return tokenizer.model_max_length
    return limit
