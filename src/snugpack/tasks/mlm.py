"""``task=mlm``: learn to fill in masked tokens."""

from typing import Any

import numpy as np
from transformers import AutoModelForMaskedLM, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.losses.masked import MaskedLm
from snugpack.objective import TokenObjective
from snugpack.plan.masking import Masking
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets, encoder_stores, open_encoder, with_held_out
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import token_preview
from snugpack.tasks.token_job import token_job


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    return token_preview(recipe, args, *_load(recipe, args))


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    return token_job(recipe, args, *_load(recipe, args), auto=AutoModelForMaskedLM)


def _load(recipe: Recipe, args: TrainingArguments) -> tuple[Datasets, TokenObjective]:
    _, tokenizer, data = open_encoder(recipe)
    stock, ids = tokenizer.stock, np.arange(tokenizer.vocabulary)
    if getattr(stock, "mask_token_id", None) is None:
        raise SnugpackError(f"task=mlm needs a tokenizer with a mask token, and {recipe.model.name} has none.")
    ordinary = (ids < len(stock)) & ~np.isin(ids, stock.all_special_ids)
    masking = Masking(
        probability=recipe.mlm.probability, mask_id=stock.mask_token_id, ordinary=ordinary, seed=args.seed
    )
    sets = with_held_out(recipe, args, stock, encoder_stores(data, tokenizer, labelled=False))
    return sets, TokenObjective(MaskedLm(masking), recipe.packing)
