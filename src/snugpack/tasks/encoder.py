"""What ``task=mlm`` and ``task=classify`` have in common."""

from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, TrainingArguments

from snugpack import models
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.encoder_store import Passages, load_passages
from snugpack.data.rows import find_source
from snugpack.data.text import hold_out
from snugpack.errors import SnugpackError
from snugpack.objectives.encoder import EncoderObjective
from snugpack.settings.recipe import Recipe
from snugpack.tasks.text import Text
from snugpack.trainer.feed import order_seed


def open_encoder(recipe: Recipe) -> tuple[Any, Any]:
    """The model's configuration and tokenizer."""
    if not recipe.data.train:
        raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
    if recipe.data.streaming:
        raise SnugpackError(f"task={recipe.task} does not stream; it maps its tokens from disk. Remove data.streaming.")
    config = models.load_config(recipe.model)
    known = type(config) in MODEL_FOR_MASKED_LM_MAPPING or recipe.model.trust_remote_code
    if not known or getattr(config, "is_encoder_decoder", False):
        raise SnugpackError(
            f"task={recipe.task} trains an encoder, such as distilbert/distilbert-base-uncased. "
            f"{recipe.model.name} is not one."
        )
    return config, models.load_tokenizer(recipe.model) if models.has_tokenizer(recipe.model) else None


def read_passages(recipe: Recipe, config: Any, tokenizer: Any, *, labelled: bool) -> list[Passages]:
    """The samples of ``data.train``, and of ``data.eval`` if there is one."""
    data, limit = recipe.data, _length_limit(config, tokenizer)
    if limit and data.max_length and data.max_length > limit:
        raise SnugpackError(f"data.max_length={data.max_length} is over the {limit:,} tokens that the model takes.")
    data = replace(data, max_length=data.max_length or limit)
    named = {"train": data.train, "eval": data.eval}
    sources = [find_source(name, split=split, config_name=data.config_name) for split, name in named.items() if name]
    return [load_passages(EncoderReading(source, data, tokenizer, config.vocab_size, labelled)) for source in sources]


def as_text(recipe: Recipe, args: TrainingArguments, tokenizer: Any, sets: list[Passages]) -> Text:
    share = recipe.data.eval_share
    train, *held = hold_out(sets[0], share, order_seed(args)) if share else sets
    return Text(tokenizer, train, held[0] if held else None, train.facts)


def check_budget(text: Text, objective: EncoderObjective, args: TrainingArguments) -> None:
    for rows in filter(None, (text.train, text.eval)):
        objective.extent(rows, args.device.type).check(objective.packing.budget, objective.unit)


def _length_limit(config: Any, tokenizer: Any) -> int | None:
    """RoBERTa and its kin, whose padding token is 1, keep two of their positions for themselves."""
    limit = models.length_limit(config, tokenizer)
    if limit is None or getattr(config, "pad_token_id", None) != 1:
        return limit
    return limit if tokenizer is not None and tokenizer.model_max_length == limit else limit - 2
