"""The model that a run trains: which weights move, and which tokens it has to learn."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.attach.model import embedding_rows, stock_model
from snugpack.data.samples import Facts
from snugpack.errors import SnugpackError
from snugpack.files import replacing
from snugpack.models.adapter_files import trained_tokens
from snugpack.models.adapters import report_unused_keys
from snugpack.models.embeddings import grow, named_tokens, spelt_tokens, trainable_rows, unlearnt
from snugpack.models.loading import load_base
from snugpack.models.lora import add_lora
from snugpack.models.merging import check_mergeable
from snugpack.models.multimodal import in_towers, towers
from snugpack.models.precision import widen_trained_weights
from snugpack.models.resuming import began_with_towers
from snugpack.models.saving import save_whole, stop_at
from snugpack.models.source import BASE, given_name
from snugpack.notices import logger, say_once
from snugpack.settings.model import ADAPTER_CONFIG, Model

Adapt = Callable[[Any], dict[str, Any]]
"""May change the base model, and returns options for a LoRA on it."""


def load_for_training(
    settings: Model, args: TrainingArguments, *, adapt: Adapt = lambda base: {}, **loading: Any
) -> Any:
    """The model of ``load_trainable``, which saves all that it takes to load it elsewhere."""
    if settings.lora.merge:
        check_mergeable(settings)

    def adapt_and_keep(base: Any) -> dict[str, Any]:
        options = adapt(base)
        _keep_unnamed_base(base, settings, args)
        return options

    return save_whole(load_trainable(settings, args, adapt=adapt_and_keep, **loading), settings)


def load_trainable(
    settings: Model,
    args: TrainingArguments,
    *,
    tokenizer: Any = None,
    facts: Facts | None = None,
    adapt: Adapt = lambda base: {},
    **loading: Any,
) -> Any:
    """The model with its adapter, if any, fitted to the tokens and pictures that the data's ``facts`` name."""
    facts = facts or Facts()
    model = load_base(settings, args, **loading)
    frozen = _freeze_towers(stock_model(model), settings, args, bool(facts.pictures))
    ends = list(facts.end_tokens)
    learnt = sorted({*ends, *facts.special_tokens})
    largest = max([facts.largest_id, *learnt])
    if settings.is_adapter:
        report_unused_keys(settings, model)
        _check_tokens(model, settings, tokenizer, learnt, largest)
        adapt(model)
    else:
        named = named_tokens(settings.lora.tokens or (), tokenizer)
        new = grow(model, len(tokenizer)) if max([largest, *named]) >= embedding_rows(model) else []
        if new:
            logger.info(f"The embeddings grow by the tokenizer's {spelt_tokens(new, tokenizer)}.")
        options = adapt(model)
        if settings.lora.rank:
            tokens = {*new, *named, *_unlearnt_tokens(model, settings, args, tokenizer, learnt)}
            tokens.update(*options.get("trainable_token_indices", {}).values())
            options["trainable_token_indices"] = trainable_rows(model, settings.lora, sorted(tokens)) or None
            model = add_lora(model, settings.lora, frozen=frozen, **options)
            widen_trained_weights(model)
    stop_at(model, ends)
    return model


def _unlearnt_tokens(
    base: Any, settings: Model, args: TrainingArguments, tokenizer: Any, learnt: list[int]
) -> list[int]:
    """A resumed run keeps the rows that its checkpoint has, which its optimiser state is made for."""
    checkpoint = args.resume_from_checkpoint
    if isinstance(checkpoint, str) and Path(checkpoint, ADAPTER_CONFIG).exists():
        return trained_tokens(Path(checkpoint))
    tokens = unlearnt(base, learnt) if settings.lora.tokens is None else []
    if trainable_rows(base, settings.lora, tokens):
        logger.info(f"The base model never learnt {spelt_tokens(tokens, tokenizer)}, so those embeddings train too.")
    return tokens


def _check_tokens(adapted: Any, settings: Model, tokenizer: Any, learnt: list[int], largest: int) -> None:
    """An adapter that goes on keeps its shape, so it gets no further rows."""
    remedy = "Run snugpack merge on it, and train a new LoRA on the result."
    if largest >= embedding_rows(adapted):
        raise SnugpackError(f"{settings.name} has no embedding for {spelt_tokens([largest], tokenizer)}. {remedy}")
    own, head = trained_tokens(Path(given_name(settings))), adapted.get_output_embeddings()
    if (
        not learnt
        or settings.lora.tokens == []
        or (not own and any(weight.requires_grad for weight in head.parameters()))
    ):
        return
    lacking = unlearnt(adapted, [token for token in learnt if token not in own])
    if lacking:
        raise SnugpackError(
            f"The base never learnt {spelt_tokens(lacking, tokenizer)}, and {settings.name} cannot, so the model would "
            f"never write that. {remedy} To train on regardless, set model.lora.tokens=[]."
        )


def _freeze_towers(model: Any, settings: Model, args: TrainingArguments, pictures: bool) -> list[str]:
    """Returns the towers that do not train."""
    names = towers(model)
    if not pictures:
        if settings.train_towers:
            raise SnugpackError("model.train_towers=true has nothing to learn from: the data has no pictures.")
        names = [] if began_with_towers(model, args) else names
        if names:
            say_once(f"Text does not reach {', '.join(names)}, which will stay frozen.")
    elif settings.train_towers or (settings.train_towers is None and not settings.uses_lora):
        names = [name for name in names if "audio" in name]
    elif settings.train_towers is None and not settings.is_adapter:
        say_once(f"The LoRA leaves {', '.join(names)} frozen. Set model.train_towers=true to adapt them too.")
    if not settings.is_adapter:  # which trains the layers that it has
        for name, parameter in model.named_parameters():
            if in_towers(name, names):
                parameter.requires_grad_(False)
    return names


def _keep_unnamed_base(model: Any, settings: Model, args: TrainingArguments) -> None:
    """An adapter finds its base by name, and no name leads to random or reshaped weights unless they are saved."""
    if not settings.lora.rank or settings.is_adapter or not (settings.init == "random" or settings.config):
        return
    folder = Path(args.output_dir, BASE).absolute()
    model.name_or_path = str(folder)
    if args.should_save and not (args.resume_from_checkpoint and folder.exists()):
        with replacing(folder, locked=True) as draft:
            save_whole(model, settings).save_pretrained(draft)
