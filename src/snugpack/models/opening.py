"""A text model's configuration and tokenizer, checked against the recipe. No weights are loaded."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING

from snugpack.data.tokens import ExampleTokenizer
from snugpack.errors import SnugpackError
from snugpack.models.chat import choose_template, stop_ids
from snugpack.models.config import has_tokenizer, length_limit, load_config, load_tokenizer, load_vocabulary
from snugpack.models.processor import picture_processor
from snugpack.notices import say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe

_USUAL_AREA = 128 * 128  # below that of any tower


@dataclass(frozen=True)
class Opened:
    config: Any
    tokenizing: ExampleTokenizer
    data: Data  # the recipe's, with the model's limit filled in


def open_model(recipe: Recipe, *, causal: bool = True) -> Opened:
    settings, data = recipe.model, recipe.data
    config = load_config(settings)
    _check_kind(recipe, config, causal)
    tokenizer = load_tokenizer(settings) if has_tokenizer(settings) else None
    data = replace(data, max_length=_max_length(data, config, tokenizer, causal))
    vocabulary = load_vocabulary(settings, config)
    templated = data.chat_template is not None or bool(data.template_args)
    if not causal or tokenizer is None:
        if templated:
            raise SnugpackError("data.chat_template and data.template_args are for a language model with a tokenizer.")
        return Opened(config, ExampleTokenizer(tokenizer, vocabulary, data), data)
    choose_template(tokenizer, settings, data.chat_template)
    if templated and data.chat is None:
        data = replace(data, chat=True)
    stops, processor = stop_ids(settings, config), picture_processor(settings, config)
    data.check_area(_USUAL_AREA if processor else 0)
    vocabulary = max(vocabulary, len(tokenizer))  # the embeddings grow to hold added tokens
    return Opened(config, ExampleTokenizer(tokenizer, vocabulary, data, stops=stops, processor=processor), data)


def _check_kind(recipe: Recipe, config: Any, causal: bool) -> None:
    two_sided = getattr(config, "is_encoder_decoder", False)
    may_be_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING or recipe.model.trust_remote_code
    if not causal and (two_sided or not may_be_encoder):
        raise SnugpackError(
            f"task={recipe.task} trains an encoder, such as distilbert/distilbert-base-uncased. "
            f"{recipe.model.name} is not one."
        )
    if two_sided:
        raise SnugpackError(f"{recipe.model.name} is an encoder-decoder, which snugpack does not train.")


def _max_length(data: Data, config: Any, tokenizer: Any, causal: bool) -> int | None:
    limit = length_limit(config, tokenizer)
    # RoBERTa and its kin, whose padding token is 1, keep two of their positions for themselves.
    if limit and not causal and getattr(config, "pad_token_id", None) == 1:
        limit -= 0 if tokenizer is not None and tokenizer.model_max_length == limit else 2
    if limit and data.max_length and data.max_length > limit:
        over = f"data.max_length={data.max_length} is over the {limit:,} tokens that the model was made for."
        if not causal or not getattr(config.get_text_config(), "rope_parameters", None):  # a table simply ends
            raise SnugpackError(over)
        say_once(over)
    return data.max_length or limit
