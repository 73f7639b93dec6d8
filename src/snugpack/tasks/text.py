"""The tokenizer and data of a text task."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainingArguments

from snugpack import models
from snugpack.data.chat import ensure_template
from snugpack.data.encode import Encoder
from snugpack.data.text import Stream, hold_out, load_store, open_reading
from snugpack.errors import SnugpackError, say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.trainer.feed import order_seed

PROMPT_STYLE = "snugpack_prompt"
"""The entry of a saved ``tokenizer_config.json`` that tells ``snugpack generate`` how prompts were trained."""


@dataclass(frozen=True)
class Text:
    tokenizer: Any
    train: Any  # a Store, or a Stream
    eval: Any
    facts: dict[str, Any]


def text_settings(recipe: Recipe) -> tuple[Any, Encoder, Data]:
    """The tokenizer, its encoder, and ``data.*`` with the model's limit filled in."""
    config = models.load_config(recipe.model)
    if getattr(config, "is_encoder_decoder", False):
        raise SnugpackError(f"{recipe.model.name} is an encoder-decoder, which snugpack does not train.")
    tokenizer = models.load_tokenizer(recipe.model) if models.has_tokenizer(recipe.model) else None
    limit, data = models.length_limit(config, tokenizer), recipe.data
    if limit and data.max_length and data.max_length > limit:
        over = f"data.max_length={data.max_length} is over the {limit:,} tokens that the model was made for."
        if not getattr(config.get_text_config(), "rope_parameters", None):  # a table of positions simply ends
            raise SnugpackError(over)
        say_once(over)
    encoder = Encoder(tokenizer, config.get_text_config().vocab_size)
    return tokenizer, encoder, replace(data, max_length=data.max_length or limit)


def load_text(recipe: Recipe, args: TrainingArguments, *, pairs: bool = False) -> Text:
    """Read, check and tokenise the data. No weights are loaded."""
    if not recipe.data.train:
        raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
    tokenizer, encoder, data = text_settings(recipe)
    reading = open_reading(data, encoder, pairs=pairs)
    held = load_store(open_reading(data, encoder, split="eval", pairs=pairs)) if data.eval else None
    train: Any
    if data.streaming:
        if args.max_steps < 1 or data.eval_share:
            raise SnugpackError("A stream has no known length: set training.max_steps, and data.eval to evaluate.")
        train, facts = Stream(reading), reading.facts()
    else:
        train = load_store(reading)
        facts = train.facts
        if not train.totals()["supervised_tokens"]:
            raise SnugpackError(f"{data.train} has no supervised token, so there is nothing to learn.")
        if data.eval_share:
            train, held = hold_out(train, data.eval_share, order_seed(args))
    if facts["chat"]:
        ensure_template(tokenizer)  # rows from the cache have not done so
    if tokenizer is not None:
        tokenizer.init_kwargs[PROMPT_STYLE] = {"format": 1, "chat": facts["chat"]}
    return Text(tokenizer, train, held, facts)
