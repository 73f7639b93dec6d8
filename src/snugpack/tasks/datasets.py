"""The tokenizer and the data sets of a task on tokens."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import MODEL_FOR_MASKED_LM_MAPPING, TrainingArguments

from snugpack import models
from snugpack.data.causal_reading import CausalReading
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.held_out import hold_out, note_overlap
from snugpack.data.mixing import mixed
from snugpack.data.pictures.processor import PictureProcessor
from snugpack.data.reading import Stream
from snugpack.data.store import Store
from snugpack.data.tokens import ExampleTokenizer
from snugpack.errors import SnugpackError
from snugpack.models.chat import choose_template, stop_ids
from snugpack.notices import say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.trainer.checkpoint import STATE, read_note
from snugpack.trainer.order import order_seed

PROMPT_STYLE = "snugpack_prompt"
"""The entry of a saved ``tokenizer_config.json`` that tells ``snugpack generate`` how prompts were trained."""


@dataclass(frozen=True)
class Datasets:
    tokenizer: Any
    train: Any  # a Store, or a Stream
    eval: Any  # None, a data set, or several by name
    facts: dict[str, Any]
    processor: PictureProcessor | None = None


def open_model(recipe: Recipe, *, causal: bool = True) -> tuple[Any, ExampleTokenizer, Data]:
    """The model's configuration and tokenizer, and ``data.*`` with the model's limit filled in."""
    config, data = models.load_config(recipe.model), recipe.data
    two_sided = getattr(config, "is_encoder_decoder", False)
    if not causal and (
        two_sided or not (type(config) in MODEL_FOR_MASKED_LM_MAPPING or recipe.model.trust_remote_code)
    ):
        raise SnugpackError(
            f"task={recipe.task} trains an encoder, such as distilbert/distilbert-base-uncased. "
            f"{recipe.model.name} is not one."
        )
    if two_sided:
        raise SnugpackError(f"{recipe.model.name} is an encoder-decoder, which snugpack does not train.")
    tokenizer = models.load_tokenizer(recipe.model) if models.has_tokenizer(recipe.model) else None
    limit = models.length_limit(config, tokenizer)
    # RoBERTa and its kin, whose padding token is 1, keep two of their positions for themselves.
    if limit and not causal and getattr(config, "pad_token_id", None) == 1:
        limit -= 0 if tokenizer is not None and tokenizer.model_max_length == limit else 2
    if limit and data.max_length and data.max_length > limit:
        over = f"data.max_length={data.max_length} is over the {limit:,} tokens that the model was made for."
        if not causal or not getattr(config.get_text_config(), "rope_parameters", None):  # a table simply ends
            raise SnugpackError(over)
        say_once(over)
    vocabulary, data = models.load_vocabulary(recipe.model, config), replace(data, max_length=data.max_length or limit)
    templated = data.chat_template is not None or bool(data.template_args)
    if not causal or tokenizer is None:
        if templated:
            raise SnugpackError("data.chat_template and data.template_args are for a language model with a tokenizer.")
        return config, ExampleTokenizer(tokenizer, vocabulary, data), data
    choose_template(tokenizer, recipe.model, data.chat_template)
    data = replace(data, chat=True) if templated and data.chat is None else data
    stops, processor = stop_ids(recipe.model, config), models.picture_processor(recipe.model, config)
    vocabulary = max(vocabulary, len(tokenizer))  # the embeddings grow to hold added tokens
    return config, ExampleTokenizer(tokenizer, vocabulary, data, stops=stops, processor=processor), data


def causal_datasets(recipe: Recipe, args: TrainingArguments, *, pairs: bool = False) -> Datasets:
    """Read, check and tokenise the data. No weights are loaded."""
    _require_data(recipe)
    _, tokenizer, data = open_model(recipe)
    episodes = _keeps_episodes(recipe, args)
    read = partial(CausalReading, tokenizer=tokenizer, pairs=pairs, episodes=episodes)
    reading = read(data)
    held = {name: read(own, split="eval").store() for name, own in data.eval_sets().items()}
    if data.streaming:
        if args.max_steps < 1 or data.eval_share:
            raise SnugpackError("A stream has no known length: set training.max_steps, and data.eval to evaluate.")
        sets = Datasets(tokenizer.stock, Stream(reading), held.get("", held or None), reading.facts())
    else:
        train = reading.store()
        if not train.totals()["supervised_tokens"]:
            raise SnugpackError(f"{data.name()} has no supervised token, so there is nothing to learn.")
        sets = with_held_out(recipe, args, tokenizer.stock, [train, *held.values()])
    if sets.facts["chat"] or data.template_args:
        _amend_template(tokenizer, sets)
    if data.chat_template and (foreign := tokenizer.chats.template.markers - sets.tokenizer.get_vocab().keys()):
        say_once(f"data.chat_template writes {min(foreign)}, which is no token of this model and is trained as text.")
    if not sets.facts["chat"] and (data.chat_template or data.template_args):
        say_once("These rows are not chats, so data.chat_template and data.template_args are only saved.")
    if sets.tokenizer is not None:
        sets.tokenizer.init_kwargs[PROMPT_STYLE] = {"format": 1, "chat": sets.facts["chat"]}
    return replace(sets, facts=sets.facts | {"episodes": episodes}, processor=tokenizer.processor)


def open_encoder(recipe: Recipe) -> tuple[Any, ExampleTokenizer, Data]:
    _require_data(recipe)
    if recipe.data.streaming:
        raise SnugpackError(f"task={recipe.task} does not stream; it maps its tokens from disk. Remove data.streaming.")
    return open_model(recipe, causal=False)


def encoder_stores(data: Data, tokenizer: ExampleTokenizer, *, labelled: bool) -> list[Store]:
    """The samples of ``data.train``, and of each set in ``data.eval``. Each knows its ``number`` in its file."""
    splits = [(data, "train"), *((own, "eval") for own in data.eval_sets().values())]
    stores = [EncoderReading(own, tokenizer, split, labelled=labelled).store() for own, split in splits]
    for store in stores:
        store.extras["number"] = np.arange(len(store))
    return stores


def with_held_out(recipe: Recipe, args: TrainingArguments, tokenizer: Any, stores: list[Store]) -> Datasets:
    """``stores`` are those of ``data.train`` and of each set in ``data.eval``. Weights apply after holding out."""
    data, seed = recipe.data, order_seed(args)
    train, held = stores[0], dict(zip(data.eval_sets(), stores[1:], strict=True))
    if data.eval_share:
        train, held = hold_out(train, data, seed)
    train, sources = mixed(train, data, seed)
    note_overlap(train, held, data)
    return Datasets(tokenizer, train, held.get("", held or None), train.facts | {"sources": sources})


def _keeps_episodes(recipe: Recipe, args: TrainingArguments) -> bool:
    """A run that goes on splits episodes as it began to, or its steps would hold other samples."""
    saved = Path(args.resume_from_checkpoint or args.output_dir or "")
    if not recipe.training.get("resume_from_checkpoint") or not (saved / STATE).is_file():
        return True
    return bool((read_note(saved).get("run") or {}).get("episodes"))


def _amend_template(tokenizer: ExampleTokenizer, sets: Datasets) -> None:
    """Make the template that will be saved write what is trained. A stream may yet need anything."""
    template, needs = tokenizer.chats.template, sets.facts["amendments"]
    if isinstance(sets.train, Stream):
        tokenizer.stock.chat_template = template.amended(template.possible_needs, {})
    else:
        tokenizer.stock.chat_template = template.amended(needs, sets.facts["template_args"])


def _require_data(recipe: Recipe) -> None:
    if not recipe.data.train:
        raise SnugpackError("Name the data, as in data.train=rows.jsonl.")
